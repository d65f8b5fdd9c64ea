"""Saved files and checkpoints: safetensors, with a tree of plain values in the metadata."""
