"""The CPU back end: Numba kernels on explicit vectors, run by a thread pool.

The order of every reduction depends on the model's shape and on a token's position, and never on
the batch, the chunk or the thread count. So a row's result is the same, to the bit, in any step.
"""
