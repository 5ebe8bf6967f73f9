"""Apple GPUs, through MLX's arrays and kernels of our own."""
