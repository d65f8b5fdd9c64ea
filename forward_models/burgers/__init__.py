"""The viscous Burgers equation."""
