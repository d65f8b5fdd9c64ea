"""Perturbed Shepp-Logan head phantoms."""

import numpy as np
import torch
from torch import Tensor

from ..runtime.ranges import validate_number
from .batch import generate_in_chunks, make_numpy_rng, validate_batch_shape

# Shepp and Logan's ellipses with Toft's densities of higher contrast, on [-1, 1]^2.
# Columns: density, semi-axes in x and y, centre x and y, rotation in degrees anticlockwise.
_ELLIPSES = np.array(
    [
        [1.0, 0.69, 0.92, 0.0, 0.0, 0.0],
        [-0.8, 0.6624, 0.874, 0.0, -0.0184, 0.0],
        [-0.2, 0.11, 0.31, 0.22, 0.0, -18.0],
        [-0.2, 0.16, 0.41, -0.22, 0.0, 18.0],
        [0.1, 0.21, 0.25, 0.0, 0.35, 0.0],
        [0.1, 0.046, 0.046, 0.0, 0.1, 0.0],
        [0.1, 0.046, 0.046, 0.0, -0.1, 0.0],
        [0.1, 0.046, 0.023, -0.08, -0.605, 0.0],
        [0.1, 0.023, 0.023, 0.0, -0.606, 0.0],
        [0.1, 0.023, 0.046, 0.06, -0.605, 0.0],
    ]
)
_JITTER = np.array([0.0005, 0.005, 0.005, 0.005, 0.005, 2.5])


def shepp_logan(
    n: int,
    shape: tuple[int, int] = (128, 128),
    *,
    jitter: float = 1.0,
    shift: float = 8 / 128,
    rotation_deg: float = 20.0,
    seed: int | None = None,
) -> Tensor:
    """Modified Shepp-Logan phantoms with values in [0, 1], as ``(n, H, W)``.

    Row 0 is the top, pixels are square, and the phantom's [-1, 1] spans the shorter side. A pixel
    on an edge is weighted by its approximate coverage. A seed gives the same phantoms at every
    resolution. With all three perturbations at zero, the result is the standard phantom.

    Args:
        jitter: Scales the uniform change to each ellipse. At 1 that is +-0.005 in its centre and
            semi-axes, +-2.5 degrees in its angle and +-0.0005 in its density.
        shift: The maximum translation along each axis, relative to the shorter side. Above
            0.04, the skull may extend beyond a square image.
        rotation_deg: The maximum rotation of the whole phantom, in degrees.
    """
    batch_shape = validate_batch_shape(n, shape)
    max_jitter = validate_number(jitter, "jitter", 0, 4) * _JITTER
    max_shift = 2 * validate_number(shift, "shift", 0, 0.5)
    max_rotation = np.deg2rad(validate_number(rotation_deg, "rotation_deg", 0, 180))
    rng = make_numpy_rng(seed)

    def generate_chunk(field_count: int) -> Tensor:
        uniform = rng.uniform(-1, 1, (field_count, 3 + _ELLIPSES.size))
        parameters = _ELLIPSES + max_jitter * uniform[:, 3:].reshape(field_count, *_ELLIPSES.shape)
        density, a, b, x, y, angle_deg = parameters.T
        rotation = max_rotation * uniform[:, 0]
        center = (x + 1j * y) * np.exp(1j * rotation) + max_shift * (
            uniform[:, 1] + 1j * uniform[:, 2]
        )
        angle = np.deg2rad(angle_deg) + rotation
        ellipses = np.stack([density, a, b, center.real, center.imag, angle], axis=1)
        return _render_ellipses(torch.from_numpy(ellipses).float(), batch_shape[1:])

    return generate_in_chunks(batch_shape, generate_chunk)


def _render_ellipses(ellipses: Tensor, shape: tuple[int, int]) -> Tensor:
    """Sum ``(ellipse, 6, n)`` ellipses, with the columns of `_ELLIPSES` and angles in radians."""
    pixel_size = 2 / min(shape)
    rows, columns = (torch.arange(side).to(ellipses) - (side - 1) / 2 for side in shape)
    x = pixel_size * columns
    y = -pixel_size * rows[:, None]
    fields = ellipses.new_zeros(ellipses.shape[-1], *shape)
    for density, a, b, x0, y0, angle in ellipses[..., None, None]:
        cos = angle.cos()
        sin = angle.sin()
        # The small constant keeps the distance defined at the centre.
        u = ((x - x0) * (cos / a) + (y - y0) * (sin / a)).square_().add_(1e-12)
        v = ((y - y0) * (cos / b) - (x - x0) * (sin / b)).square_()
        # To first order, the distance to the edge r = 1 is (r - 1) / |grad r|.
        r = (u + v).sqrt_()
        distance = (r - 1).mul_(r).mul_((u / a**2).addcdiv_(v, b**2).rsqrt_())
        fields.addcmul_(density, distance.mul_(-1 / pixel_size).add_(0.5).clamp_(0, 1))
    return fields.clamp_(0, 1)
