"""The modules of examples/htc2022.py. Lengths are in mm and angles in degrees."""
