"""A posterior in the formats of other tools, whose libraries load only when they are used."""

from .inference_data import to_arviz
from .netcdf import write_netcdf
from .summary import write_summary
from .vtk import write_vtk

__all__ = ["to_arviz", "write_netcdf", "write_summary", "write_vtk"]
