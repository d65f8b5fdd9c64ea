"""Amortized inference: a conditional network that maps a measurement to posterior draws."""
