"""Tensors in, tensors out: the operations of a decoder and of its decode tail."""
