"""Sensitivity maps: the derivative of a sampled pixel with respect to each reading."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..geometry import FieldSpec
from ..runtime.chunking import split_chunks
from ..runtime.rng import make_rng
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import Array, validate_integer
from .sampler import AmortizedSampler


@suspend_caller_modes()
def locality(
    sampler: AmortizedSampler,
    y: Array,
    pixels: Sequence[Sequence[int]],
    *,
    latents: int = 10,
    seed: int | None = None,
) -> Tensor:
    """The mean of |d field[pixel] / d y| over measurements and latents, in physical units.

    Args:
        y: One measurement or several; about 100 give a smooth map.
        pixels: Indices into a field, such as ``[(row, column), ...]``.
        latents: The number of draws for each measurement.

    Returns:
        ``(len(pixels), *output_shape)``. `plot_locality` plots it.
    """
    measurements, _ = sampler.as_measurements(y)
    pixel_indices = _validate_pixels(pixels, sampler.field_spec)
    row_indices = torch.arange(len(measurements)).repeat(validate_integer(latents, "latents"))
    rng = make_rng(seed, "locality", sampler.device)
    conditioner = sampler.conditioner
    totals = torch.zeros(len(pixel_indices), *sampler.output_shape, dtype=measurements.dtype)
    values_per_row = 4 * (sampler.field_spec.value_count + measurements[0].numel())
    for chunk in split_chunks(row_indices, values_per_row):
        with torch.enable_grad():
            readings = measurements[chunk].to(sampler.device).requires_grad_()
            standardized = conditioner.generate_fields(
                sampler.generator, conditioner(readings), 1, rng
            )
            field_sum = conditioner.scaling.restore_units(standardized[:, 0]).sum(0)
            for index, pixel in enumerate(pixel_indices):
                (gradient,) = torch.autograd.grad(field_sum[pixel], readings, retain_graph=True)
                totals[index] += gradient.nan_to_num(0.0).abs().sum(0).cpu()
    return totals / len(row_indices)


def _validate_pixels(
    pixels: Sequence[Sequence[int]], field_spec: FieldSpec
) -> list[tuple[int, ...]]:
    """One index tuple for each pixel. A vector's entries may be given as plain integers."""
    shape = field_spec.shape
    indices = torch.as_tensor(pixels)
    if indices.ndim == 1 and not field_spec.is_grid:
        indices = indices[:, None]
    if (
        indices.shape[1:] != (len(shape),)
        or indices.is_floating_point()
        or ((indices < 0) | (indices >= torch.tensor(shape))).any()
    ):
        raise ValueError(
            f"pixels must be a list of indices into a field of shape {shape}, such as "
            f"[{tuple(side // 2 for side in shape)}], but is {pixels!r:.80}."
        )
    return [tuple(index) for index in indices.tolist()]
