"""A forward model together with its noise."""
