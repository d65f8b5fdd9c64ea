"""The job that a problem.toml describes, from its input files to its report."""
