"""Sampling from logits in host memory, inline or in a pool of processes."""
