"""Norms, activations and pooling."""
