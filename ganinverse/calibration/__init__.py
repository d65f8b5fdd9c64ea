"""Simulation-based calibration on fields that training did not see."""
