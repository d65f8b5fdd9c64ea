"""Decode missing values and packing as the CF conventions declare them in attributes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

#: Attribute names, in lower case and without separators, that declare missing values.
MISSING_VALUE_KEYS = ("fillvalue", "missingvalue", "nodata", "nodatavalue", "nodatavals")
RANGE_KEYS = ("validrange", "validmin", "validmax")
PACKING_KEYS = ("scalefactor", "addoffset")
#: Writers print the largest float32 with as few as 6 digits, as in -3.40282e+38.
MIN_ROUNDED_SENTINEL = 1e30
SENTINEL_TOLERANCE = 1e-5


def parse_attributes(attributes: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The declarations of missing values, valid range and packing, by normalized name."""
    declarations: dict[str, np.ndarray] = {}
    for name in attributes:
        key = _normalize_name(name)
        if key not in (*MISSING_VALUE_KEYS, *RANGE_KEYS, *PACKING_KEYS):
            continue
        if _is_unset(attributes[name]):
            continue
        numbers = np.ravel(attributes[name])
        try:
            numbers = numbers if numbers.dtype.kind in "biuf" else numbers.astype(float)
            if key not in MISSING_VALUE_KEYS:
                numbers = numbers.reshape(2 if key == "validrange" else 1)
        except ValueError, TypeError:
            raise ValueError(
                f"The attribute {name} is {attributes[name]!r}, but must be "
                f"{'two numbers' if key == 'validrange' else 'a number'}. Correct or delete it."
            ) from None
        if key in MISSING_VALUE_KEYS:
            numbers = np.r_[declarations.get("fillvalue", numbers[:0]), numbers]
            key = "fillvalue"
        declarations[key] = numbers
    return declarations


def _normalize_name(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def _is_unset(attribute: Any) -> bool:
    """HDF5 has no None, so writers store an empty attribute, an empty string or "None"."""
    if isinstance(attribute, str | bytes):
        return decode_text(attribute).strip().lower() in ("", "none", "null")
    # An h5py.Empty has the shape None.
    return attribute is None or getattr(attribute, "shape", ()) in (None, (0,))


def decode_values(values: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    """``values * scale_factor + add_offset``, with NaN where a value is declared missing.

    The type is unchanged if nothing is packed or missing. Missing values and the valid range refer
    to the stored values, except that a floating-point range of packed integers is unpacked.
    """
    if values.dtype.kind not in "iuf":
        return values
    declarations = parse_attributes(attributes)
    if values.dtype.kind == "i" and decode_text(attributes.get("_Unsigned")).lower() == "true":
        values = values.view(values.dtype.str.replace("i", "u"))
        for key in declarations.keys() - PACKING_KEYS:
            if declarations[key].dtype.kind == "i":
                declarations[key] = declarations[key].astype(values.dtype)
    if not declarations:
        return values
    scale = declarations.get("scalefactor", [1])[0]
    offset = declarations.get("addoffset", [0])[0]
    if scale == 0 or not np.isfinite([scale, offset]).all():
        raise ValueError(
            f"scale_factor must be finite and not zero, and add_offset finite, but they are "
            f"{scale} and {offset}. Correct the attributes."
        )
    decoded = values if (scale, offset) == (1, 0) else values.astype(float) * scale + offset
    is_missing = match_sentinels(values, declarations.get("fillvalue", ()))
    for key, index, is_outside in (
        ("validrange", 0, np.less),
        ("validrange", 1, np.greater),
        ("validmin", 0, np.less),
        ("validmax", 0, np.greater),
    ):
        if key in declarations:
            bound = declarations[key][index]
            is_physical = bound.dtype.kind == "f" and values.dtype.kind != "f"
            is_missing |= is_outside(decoded if is_physical else values, bound.item())
    return mask_missing(decoded, is_missing)


def decode_derived_values(
    values: np.ndarray, attributes: Mapping[str, Any], name: str
) -> np.ndarray:
    """`decode_values` for an array that may have been rescaled since it got its attributes.

    A valid range that excludes every value is in the earlier units, and is ignored.
    """
    decoded = decode_values(values, attributes)
    if parse_attributes(attributes).keys() & PACKING_KEYS:
        return decoded
    without_range = decode_values(
        values,
        {key: attributes[key] for key in attributes if _normalize_name(key) not in RANGE_KEYS},
    )
    if decoded is values or np.isnan(decoded).all():
        return without_range
    if outside_count := np.isnan(decoded).sum() - np.isnan(without_range).sum():
        raise ValueError(
            f"{name} has {outside_count:,} values outside the valid range in its attrs, which may "
            "be missing or in other units, since xarray keeps attrs through arithmetic. Mask them "
            "with where(), or keep them with drop_attrs()."
        )
    return decoded


def match_sentinels(values: np.ndarray, sentinels: Iterable[float]) -> np.ndarray:
    """A mask of the entries that equal one of `sentinels`, compared in the type of `values`."""
    mask = np.zeros(values.shape, bool)
    for sentinel in (np.asarray(sentinel).item() for sentinel in sentinels):
        with np.errstate(over="ignore"):
            if MIN_ROUNDED_SENTINEL <= abs(sentinel) < np.inf:
                mask |= np.isclose(values, np.float64(sentinel), rtol=SENTINEL_TOLERANCE)
            else:
                mask |= values == sentinel
    return mask


def mask_missing(values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """`values` with NaN where `is_missing`, in the narrowest float type that holds them."""
    return np.where(is_missing, np.float32("nan"), values) if is_missing.any() else values


def decode_text(attribute: Any) -> str:
    """A text attribute, which libraries return as str, bytes or an array of one of them."""
    value = (
        attribute.item() if isinstance(attribute, np.ndarray) and attribute.size == 1 else attribute
    )
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""
