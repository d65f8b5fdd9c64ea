"""The multifrontal solver, in torch and Triton."""
