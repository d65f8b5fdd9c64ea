"""Read a scan, and reject one outside the network's training distribution."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import ganinverse as gi

from .geometry import BIN_COUNT
from .outline import fit_outline

MIN_ARC = 29.0
MAX_ANGLE_STEP = 2.0
#: For each format, the names under which it may hold the sinogram and the angles.
KEYS_BY_SUFFIX = {
    ".npz": [("sinogram", "angles_deg")],
    ".mat": [
        (f"{struct}/sinogram", f"{struct}/parameters/angles")
        for struct in ("CtDataLimited", "CtDataFull")
    ],
}


@dataclass(frozen=True)
class Scan:
    """A ``(view, BIN_COUNT)`` sinogram, whose ascending `angles` are relative to `middle_angle`."""

    sinogram: Tensor
    angles: Tensor
    middle_angle: float

    @property
    def arc(self) -> float:
        return float(self.angles[-1] - self.angles[0])


def read_scan(path: Path) -> Scan:
    """Read the organisers' .mat file, or an .npz file with `sinogram` and `angles_deg`."""
    if path.suffix.lower() not in KEYS_BY_SUFFIX:
        raise ValueError(f"A scan must be a .mat or an .npz file, but {path} is neither.")
    errors = []
    for keys in KEYS_BY_SUFFIX[path.suffix.lower()]:
        try:
            sinogram, angles = (gi.read_array(path, key=key) for key in keys)
        except ValueError as error:
            errors.append(f"A scan holds {' and '.join(keys)}. {error}")
        else:
            return as_scan(sinogram, angles)
    # The command has no key option, so the reader's advice is reworded.
    raise ValueError(errors[0].replace("Pass key= with one of", "It has"))


def as_scan(sinogram: np.ndarray, angles_deg: np.ndarray) -> Scan:
    """Views may come in any order, and their angles may pass 360 or wrap around to 0."""
    angles = np.ravel(angles_deg).astype(float)
    if sinogram.shape != (len(angles), BIN_COUNT) or len(angles) < 2:
        raise ValueError(
            f"The sinogram must have a row of {BIN_COUNT} bins for each of several angles, but has "
            f"shape {sinogram.shape} for {len(angles)} angles."
        )
    if not (np.isfinite(sinogram).all() and np.isfinite(angles).all()):
        raise ValueError("The scan holds NaN or infinity. Leave out or repair those views.")
    sorted_angles = np.sort(angles % 360)
    start_angle = sorted_angles[np.diff(sorted_angles, prepend=sorted_angles[-1] - 360).argmax()]
    angles = (angles % 360 - start_angle) % 360
    order = angles.argsort()
    arc = angles.max()
    max_step = np.diff(angles[order]).max()
    if arc < MIN_ARC or max_step > MAX_ANGLE_STEP + 1e-3:
        raise ValueError(
            f"The views must span 30 degrees or more in steps of at most {MAX_ANGLE_STEP:g}, but "
            f"span {arc:.3g} with steps of up to {max_step:.3g}. Give the angles in degrees."
        )
    scan = Scan(
        torch.from_numpy(sinogram[order].astype(np.float32)),
        torch.from_numpy(angles[order] - arc / 2).float(),
        float(start_angle + arc / 2),
    )
    _check_disc(scan)
    return scan


def _check_disc(scan: Scan) -> None:
    """Raise a ValueError unless `scan` shows a 70 mm acrylic disc near the rotation axis."""
    discs, gains = fit_outline(scan.sinogram[None], scan.angles)
    offset = float(discs[0, :2].norm())
    diameter = 2 * float(discs[0, 2])
    gain = float(gains[0])
    if not (offset < 4 and 66 < diameter < 73 and 0.8 < gain < 1.25):
        description = (
            f"a disc of {diameter:.1f} mm, {offset:.1f} mm off the axis, that attenuates "
            f"{gain:.2f} times as much"
            if np.isfinite(diameter + gain)
            else "no disc"
        )
        raise ValueError(
            f"Expected an acrylic disc of 70 mm near the axis, but the scan shows {description}. "
            "The sinogram must be -log(I/I0), from the challenge's scanner."
        )
