"""The GPU back end: Triton kernels and CUDA graphs.

Atomics only count, and never add values, and no program waits for another. With
`TRITON_INTERPRET=1` the kernels all run on CPU tensors. Integer arguments that vary from step to
step are not specialised on, so nothing is compiled after start-up.
"""
