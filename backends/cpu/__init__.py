"""The CPU back end: NumPy primitives, with Numba kernels and BLAS for float32."""
