"""The diffusion prior: a denoiser, the statistics of its error, and their training."""
