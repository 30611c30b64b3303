"""Tensors in, tensors out: the operations of a decoder and of its decode tail."""

from dovetail_kernels.public import head_topk, pack_head, sample, top_p_sampling_from_probs

__all__ = ["head_topk", "pack_head", "sample", "top_p_sampling_from_probs"]
