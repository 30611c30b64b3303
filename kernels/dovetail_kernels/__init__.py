"""Kernels for a decoder's layers and for sampling. They work on tensors, not on requests."""

from dovetail_kernels.public import head_topk, pack_head, sample, top_p_sampling_from_probs

__all__ = ["head_topk", "pack_head", "sample", "top_p_sampling_from_probs"]
