"""The CUDA back end: CuPy arrays, cuBLASLt, cuDNN, and the kernels in `kernels/`."""
