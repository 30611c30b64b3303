"""What trainers have asked of a model, and how each of its replicas follows that."""
