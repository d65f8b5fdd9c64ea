"""Plots of a posterior, and a self-contained HTML report that holds them."""

from .check_plots import plot_calibration, plot_locality, plot_measurement, plot_traces
from .field_plots import plot_comparison, plot_draws, plot_posterior
from .page import write_report

__all__ = [
    "plot_calibration",
    "plot_comparison",
    "plot_draws",
    "plot_locality",
    "plot_measurement",
    "plot_posterior",
    "plot_traces",
    "write_report",
]
