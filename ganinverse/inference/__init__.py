"""Methods that evaluate the likelihood: latent-space MCMC, Laplace and total variation."""
