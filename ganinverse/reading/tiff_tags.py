"""What the tags of a TIFF page declare: missing values, packing and georeferencing."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .base import ContentError
from .images import ORIENTATION_TAG

# tifffile finds a tag by its code directly, but by its name only through a search.
MODEL_PIXEL_SCALE_TAG = 33550
MODEL_TRANSFORMATION_TAG = 34264
GDAL_METADATA_TAG = 42112
GDAL_NODATA_TAG = 42113
#: GDAL's names for a band's properties, and the equivalent CF attributes.
GDAL_ATTRIBUTES = {"nodatavalue": "_FillValue", "scale": "scale_factor", "offset": "add_offset"}
IMAGEJ_STRAIGHT_LINE = 0


def read_attributes(path: Path, page: Any) -> dict[str, Any]:
    """The page's missing value and packing, from GDAL's or ImageJ's metadata, as CF attributes."""
    attributes: dict[str, Any] = {}
    if nodata := page.tags.valueof(GDAL_NODATA_TAG):
        attributes["_FillValue"] = nodata.replace(",", ".")
    if xml := page.tags.valueof(GDAL_METADATA_TAG):
        for item in ElementTree.fromstring(xml).iter("Item"):
            if item.get("role") in GDAL_ATTRIBUTES:
                attributes[GDAL_ATTRIBUTES[item.attrib["role"]]] = item.text
    # GDAL and ArcGIS write later changes to a sidecar file, which takes precedence.
    if (sidecar := path.with_name(f"{path.name}.aux.xml")).is_file():
        for element in ElementTree.parse(sidecar).iterfind("PAMRasterBand/*"):
            if element.tag.lower() in GDAL_ATTRIBUTES:
                attributes[GDAL_ATTRIBUTES[element.tag.lower()]] = element.text
    if "cf" in (imagej := page.parent.imagej_metadata or {}):
        if imagej["cf"] != IMAGEJ_STRAIGHT_LINE:
            raise ContentError(
                f"It declares ImageJ's nonlinear calibration function cf={imagej['cf']}. Convert "
                "it to 32-bit in ImageJ, which applies the function, and save it again."
            )
        attributes |= {"add_offset": imagej["c0"], "scale_factor": imagej["c1"]}
    return attributes


def get_origin(page: Any) -> str | None:
    """The origin that a GeoTIFF's transform declares."""
    if (matrix := page.tags.valueof(MODEL_TRANSFORMATION_TAG)) is not None:
        x_per_column, x_per_row, _, _, y_per_column, y_per_row = matrix[:6]
        # The rows of a rotated or mirrored raster do not run along x.
        if x_per_row or y_per_column or x_per_column < 0:
            return None
        return "lower" if y_per_row > 0 else "upper"
    if (pixel_scale := page.tags.valueof(MODEL_PIXEL_SCALE_TAG)) is not None:
        return "upper" if pixel_scale[1] > 0 else "lower"
    return None


def get_orientation(page: Any) -> int:
    return int(page.tags.valueof(ORIENTATION_TAG, 1))


def has_display_palette(page: Any) -> bool:
    """Whether the indices of a palette image are the data, as they are in ImageJ and GDAL."""
    return page.photometric.name == "PALETTE" and bool(
        page.parent.is_imagej or page.is_geotiff or get_origin(page) or GDAL_NODATA_TAG in page.tags
    )
