"""The Gaussian and log-Gaussian priors, which are also the baseline of a trained model."""

from typing import Literal

import torch
from torch import Tensor, nn

from ..geometry import FieldSpec
from ..linalg.low_rank import LowRankCovariance
from ..linalg.pca import compute_principal_directions
from ..runtime.chunking import subsample_evenly
from ..runtime.validation import (
    Array,
    as_covariance,
    as_examples,
    as_finite,
    find_first_index,
    validate_choice,
)
from ..storage.schema import register_type
from .base import Prior

Transform = Literal["log"] | None
#: The baseline of a field with at most this many entries has a dense covariance.
MAX_DENSE_BASELINE_SIZE = 1024
#: The maximum rank of the low-rank term of a larger field's baseline.
MAX_BASELINE_RANK = 256


@register_type(
    "GaussianPrior", "transform _lowest_example shape latent_dim mean factor independent_std"
)
class GaussianPrior(Prior):
    """x ~ N(mean, covariance), or log x ~ N(mean, covariance) with ``transform="log"``.

    Args:
        mean: Has the field's shape. With the log transform it is the mean of the logarithm.
        covariance: ``(d, d)`` over the d entries in row-major order, and may be singular. Or the
            variances of independent entries: one number, or an array of the field's shape.
    """

    mean: Tensor
    factor: Tensor
    independent_std: Tensor

    def __init__(self, mean: Array, covariance: Array, *, transform: Transform = None) -> None:
        mean = as_finite(mean, "mean")
        covariance = as_finite(covariance, "covariance")
        entry_count = mean.numel()
        if mean.ndim == 0 or entry_count == 0:
            raise ValueError("mean must have the field's shape, such as numpy.zeros((H, W)).")
        if covariance.shape in ((), mean.shape):
            if (covariance < 0).any() or not covariance.any():
                raise ValueError("The variances must not be negative, nor all zero.")
            factor = mean.new_zeros(0, entry_count)
            std = covariance.sqrt().expand_as(mean).flatten()
        elif covariance.shape == (entry_count, entry_count):
            factor = _factorize_covariance(as_covariance(covariance), covariance.dtype)
            std = mean.new_zeros(0)
        else:
            raise ValueError(
                f"For a mean of shape {tuple(mean.shape)}, covariance must have shape "
                f"{(entry_count, entry_count)}, or the mean's shape for variances, but has "
                f"{tuple(covariance.shape)}."
            )
        dtype = torch.promote_types(mean.dtype, covariance.dtype) if covariance.ndim else mean.dtype
        self._initialize_module(mean.to(dtype), LowRankCovariance(factor, std), transform)

    @classmethod
    def fit(cls, fields: Array, *, transform: Transform = None) -> GaussianPrior:
        """The mean and covariance of ``(n, *shape)`` example fields, or of their logarithms.

        With too few examples to span the space, the sample covariance would rule out every new
        field. The variance that each example has outside the span of the others is therefore
        added to the diagonal. It is zero where the examples do span the space.
        """
        examples = as_examples(fields, minimum=3)
        if transform == "log" and (is_invalid := examples <= 0).any():
            index = find_first_index(is_invalid)
            raise ValueError(
                f"transform='log' needs positive fields, but the value at {index} is "
                f"{examples[index]:g}."
            )
        rows = examples.flatten(1).double()
        rows = rows.log() if transform == "log" else rows
        is_varying = rows.amax(0) > rows.amin(0)
        mean = torch.where(is_varying, rows.mean(0), rows[0])
        covariance = LowRankCovariance.from_samples(rows - mean, rows.std(0) * is_varying)
        prior = cls.__new__(cls)
        mean = mean.reshape(examples.shape[1:]).to(examples.dtype)
        prior._initialize_module(mean, covariance, transform, float(examples.min()))
        return prior

    @classmethod
    def fit_baseline(cls, examples: Tensor, rng: torch.Generator) -> GaussianPrior:
        """The baseline of a model trained on `examples`: `fit`, in bounded time and memory.

        Positive fields that vary more than twofold are fitted in the logarithm. Above
        `MAX_DENSE_BASELINE_SIZE` entries, the covariance is the leading principal components plus
        a diagonal.
        """
        field_spec = FieldSpec.from_batch(examples)
        min_value = float(examples.min())
        # A vector's entries may differ in their units, so each has its own range.
        columns = examples.reshape(-1, 1) if field_spec.is_grid else examples
        use_log = min_value > 0 and bool((columns.amax(0) > 2 * columns.amin(0)).any())
        transform: Transform = "log" if use_log else None
        examples = subsample_evenly(examples, min(8192, 64 + 2**23 // field_spec.value_count)).cpu()
        if field_spec.value_count <= MAX_DENSE_BASELINE_SIZE:
            return cls.fit(examples, transform=transform)
        rows = (examples.log() if use_log else examples).flatten(1)
        mean = torch.where(rows.amax(0) > rows.amin(0), rows.mean(0), rows[0])
        rows = rows - mean
        fit_rows = rows[torch.arange(len(rows)) % 4 > 0]
        rank = min(MAX_BASELINE_RANK, len(fit_rows) // 2)
        directions = compute_principal_directions(fit_rows, rank, rng) * rows.any(0)[:, None]
        covariance = LowRankCovariance.from_directions(
            directions, validation_rows=rows[::4], component_std=(rows @ directions).std(0)
        )
        prior = cls.__new__(cls)
        prior._initialize_module(mean.reshape(field_spec.shape), covariance, transform, min_value)
        return prior

    def _initialize_module(
        self,
        mean: Tensor,
        covariance: LowRankCovariance,
        transform: Transform,
        lowest_example: float | None = None,
    ) -> None:
        nn.Module.__init__(self)
        validate_choice(transform, "transform", (None, "log"))
        self.transform = transform
        self._lowest_example = lowest_example
        self.shape = tuple(mean.shape)
        self.latent_dim = covariance.latent_dim
        self.register_buffer("mean", mean.clone())
        self.register_buffer("factor", covariance.factor.to(mean.dtype).contiguous())
        self.register_buffer("independent_std", covariance.independent_std.to(mean.dtype).clone())

    def decode(self, latent: Tensor) -> Tensor:
        covariance = LowRankCovariance(self.factor, self.independent_std)
        values = covariance.transform_latents(latent.to(self.mean.dtype), self.mean.flatten())
        return (values.exp() if self.transform == "log" else values).reshape(-1, *self.shape)

    @property
    def is_gaussian(self) -> bool:
        return self.transform is None

    @property
    def lowest_example(self) -> float | None:
        return self._lowest_example

    def describe(self) -> str:
        return super().describe() + (", in the logarithm" if self.transform == "log" else "")


def _factorize_covariance(covariance: Tensor, input_dtype: torch.dtype) -> Tensor:
    """F with F'F = covariance, with one row for each direction that has variance."""
    # In correlations, an entry with small units is not mistaken for rounding error.
    std = covariance.diagonal().sqrt()
    divisor = torch.where(std > 0, std, 1.0)
    variances, directions = torch.linalg.eigh(covariance / torch.outer(divisor, divisor))
    rounding_error = torch.finfo(input_dtype).eps * variances[-1]
    if variances[0] < -max(100 * rounding_error, 1e-7 * variances[-1]) or variances[-1] <= 0:
        raise ValueError(
            "covariance must be positive semi-definite and not zero, but its correlation matrix "
            f"has the eigenvalue {variances[0]:.3g}."
        )
    is_nonzero = variances > 1e-14 * variances[-1]
    return (directions[:, is_nonzero] * variances[is_nonzero].sqrt()).T.flip(0) * std
