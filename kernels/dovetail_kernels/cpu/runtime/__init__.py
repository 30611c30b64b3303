"""What the CPU kernels are built on: compilation, vectors, threads and memory."""
