"""The passes that turn a captured program into fewer kernels."""
