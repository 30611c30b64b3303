"""The GPU back end: Triton kernels, cuBLAS for float layers, and CUDA graphs.

No kernel uses an atomic, and no program waits for another. With `TRITON_INTERPRET=1` they all run
on CPU tensors. Integer arguments that vary from step to step are not specialised on, so nothing is
compiled after start-up.
"""
