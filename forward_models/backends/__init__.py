"""Infrastructure shared by the CPU and GPU kernels of all models."""
