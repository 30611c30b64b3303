"""A layer's other operations: attention, rotary embeddings, norms and activations."""
