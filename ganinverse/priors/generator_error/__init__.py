"""The error of a trained generator on real fields."""
