"""A conditional surrogate: the distribution of a system's outputs, given its inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..posterior.draws import FieldDraws
from ..runtime.chunking import get_chunk_size, map_rows
from ..runtime.messages import warn_caller
from ..runtime.rng import make_rng, resolve_seed
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import (
    Array,
    as_finite,
    as_rows,
    check_size,
    validate_integer,
    validate_probability,
)
from ..storage.archive import Saveable
from ..storage.schema import register_type
from ..training.record import TrainingRecord
from .gaussian_process import HeteroscedasticGP
from .networks import Autoencoder
from .standardizer import Standardizer
from .thresholds import LEVEL_TOLERANCE

#: For each lower fidelity, its outputs at the same inputs.
type LowFidelityOutputs = Sequence[Array]


@register_type(
    "Surrogate",
    "widths record levels networks guides",
    trend="gaussian_process",
    input_frame="input_standardizer",
    output_frame="output_standardizer",
)
class Surrogate(nn.Module, Saveable):
    """What `train_surrogate` returns: outputs = g(inputs, z), with z ~ N(0, I).

    Methods take ``(m, dx)`` inputs, or ``(m,)`` if dx is 1, and return CPU tensors. They warn of
    inputs outside the examples' range. Statistics are computed from `draws` draws for each input,
    in memory that does not grow with `draws`.

    Attributes:
        widths: The column count of the inputs, and then of each lower fidelity.
        guides: Low-fidelity surrogates, whose means are additional features.
        levels: ``(5, columns)``, the values of each input that has at most five distinct ones in
            the examples. The surrogate is untrained between them. Other entries are infinite, as
            are all entries if there are lower fidelities.
        record: The training history.
    """

    levels: Tensor

    def __init__(
        self,
        networks: Autoencoder,
        gaussian_process: HeteroscedasticGP | None,
        standardizers: tuple[Standardizer, Standardizer],
        widths: tuple[int, ...],
        guides: Sequence[Surrogate],
        levels: Tensor,
        record: TrainingRecord,
    ) -> None:
        super().__init__()
        self.networks = networks
        self.gaussian_process = gaussian_process
        self.widths = widths
        self.record = record
        self.input_standardizer, self.output_standardizer = standardizers
        self.guides = nn.ModuleList(guides)
        self.register_buffer("levels", levels)

    @property
    def latent_dim(self) -> int:
        return self.networks.sizes.latent_dim

    @property
    def output_dim(self) -> int:
        return self.networks.sizes.output_count

    def forward(self, inputs: Tensor, latent: Tensor) -> Tensor:
        """``(draws, m, dy)`` outputs for ``(draws, m, latent_dim)``; differentiable in both.

        The outputs of any lower fidelities follow the inputs as additional columns.
        """
        return self._bind_inputs(append_low_fidelity_means(inputs, self.guides))(latent).to(
            inputs.device
        )

    @suspend_caller_modes()
    def sample(
        self,
        inputs: Array,
        *,
        draws: int = 1000,
        seed: int | None = None,
        lower: LowFidelityOutputs = (),
    ) -> Tensor:
        """``(draws, m, dy)`` independent draws."""
        rows = self._prepare_inputs(inputs, lower, validate_integer(draws, "draws"))
        shape = (draws, len(rows), self.output_dim)
        check_size(shape, "The draws")
        outputs = torch.empty(shape, dtype=self.output_standardizer.low.dtype)
        for input_slice, generate_chunks in self._iterate_blocks(rows, draws, seed):
            start = 0
            for chunk in generate_chunks():
                outputs[start : start + len(chunk), input_slice] = chunk
                start += len(chunk)
        return outputs

    @suspend_caller_modes()
    def mean(
        self,
        inputs: Array,
        *,
        draws: int = 1000,
        seed: int | None = None,
        lower: LowFidelityOutputs = (),
    ) -> Tensor:
        """``(m, dy)``."""
        return torch.cat([block.mean for block in self._iterate_draws(inputs, lower, draws, seed)])

    @suspend_caller_modes()
    def variance(
        self,
        inputs: Array,
        *,
        draws: int = 1000,
        seed: int | None = None,
        lower: LowFidelityOutputs = (),
    ) -> Tensor:
        """``(m, dy)``."""
        blocks = self._iterate_draws(inputs, lower, draws, seed)
        return torch.cat([block.std**2 for block in blocks])

    @suspend_caller_modes()
    def quantiles(
        self,
        inputs: Array,
        levels: Sequence[float],
        *,
        draws: int = 1000,
        seed: int | None = None,
        lower: LowFidelityOutputs = (),
    ) -> Tensor:
        """``(len(levels), m, dy)``."""
        probabilities = tuple(
            validate_probability(level, "Each level") for level in np.ravel(levels)
        )
        blocks = self._iterate_draws(inputs, lower, draws, seed)
        return torch.cat([block.compute_quantiles(probabilities) for block in blocks], dim=1)

    @suspend_caller_modes()
    def encode(self, inputs: Array, outputs: Array, *, lower: LowFidelityOutputs = ()) -> Tensor:
        """``(m, latent_dim)``: for each pair, the approximate latent that generates it."""
        rows = self._prepare_inputs(inputs, lower)
        values = as_rows(outputs, "outputs", self.output_dim)
        if len(values) != len(rows):
            raise ValueError(f"There are {len(rows)} inputs but {len(values)} outputs.")
        is_logarithmic = self.output_standardizer.logarithmic.cpu()
        if (as_finite(values, "outputs")[:, is_logarithmic] <= 0).any():
            raise ValueError(
                "The surrogate draws positive outputs only, but outputs has values of zero or less."
            )

        def encode_rows(indices: Tensor) -> Tensor:
            features = self.input_standardizer(rows[indices])
            residuals = self.output_standardizer(values[indices])
            if self.gaussian_process is not None:
                residuals = self.gaussian_process.compute_residuals(features, residuals)
            reference_tensor = self.networks.factor
            return self.networks.encode(
                features.to(reference_tensor), residuals.to(reference_tensor)
            )

        return map_rows(encode_rows, torch.arange(len(rows)), self._values_per_draw)

    def compute_expectation(self, inputs: Tensor, pair_count: int = 16) -> Tensor:
        """``(m, dy)``: the mean over fixed antithetic pairs of latents, smooth in `inputs`."""
        latent = torch.randn(pair_count, 1, self.latent_dim, generator=make_rng(0, "expectation"))
        return self(inputs, torch.cat([latent, -latent]).expand(-1, len(inputs), -1)).mean(0)

    def __repr__(self) -> str:
        return (
            f"<Surrogate from {self.widths[0]} inputs and {len(self.widths) - 1} lower fidelities "
            f"to {self.output_dim} outputs: {self.record.describe()}>"
        )

    @property
    def _values_per_draw(self) -> int:
        return max(self.output_dim, 64)

    def _count_values_per_input(self, draw_count: int) -> int:
        """The working memory for one input. Blocks are sized for up to 16 draws at a time."""
        return self._values_per_draw * min(draw_count, 16)

    def _bind_inputs(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """A function of ``(draws, m, latent_dim)`` latents. The process is evaluated only once."""
        features = self.input_standardizer(rows)
        process = self.gaussian_process
        mean = process.predict_mean(features) if process else 0.0
        std = process.predict_std(features) if process else 1.0
        reference_tensor = self.networks.factor

        def generate_outputs(latent: Tensor) -> Tensor:
            residuals = self.networks.generate_outputs(
                features.to(reference_tensor), latent.to(reference_tensor).transpose(0, 1)
            )
            return self.output_standardizer.restore_units(mean + std * residuals.transpose(0, 1))

        return generate_outputs

    def _prepare_inputs(
        self, inputs: Array, lower: LowFidelityOutputs, draw_count: int = 1
    ) -> Tensor:
        """Validated rows: `inputs`, then the outputs in `lower`, then the means of `guides`."""
        if len(lower) != len(self.widths) - 1:
            raise ValueError(
                f"The surrogate was trained with the outputs of {len(self.widths) - 1} lower "
                f"fidelities, but lower has {len(lower)} entries. Pass a list of as many arrays."
            )
        rows = as_finite(torch.cat(as_columns(inputs, lower, self.widths), dim=1), "inputs")
        rows = map_rows(
            partial(append_low_fidelity_means, guides=self.guides),
            rows,
            self._count_values_per_input(draw_count),
        )
        self._warn_of_extrapolation(rows)
        return rows

    def _warn_of_extrapolation(self, rows: Tensor) -> None:
        standardizer = self.input_standardizer
        column_count = sum(self.widths)
        tolerances = LEVEL_TOLERANCE * (standardizer.high - standardizer.low)[:column_count]

        def is_between_levels(chunk: Tensor) -> Tensor:
            distances = (chunk[:, None, :column_count].to(self.levels) - self.levels).abs().amin(1)
            return (distances.nan_to_num(posinf=0.0) > tolerances).any(1)

        is_outside = map_rows(standardizer.is_out_of_range, rows, 512)
        is_between = map_rows(is_between_levels, rows, 512) & ~is_outside
        for mask, location in (
            (is_outside, "outside the examples' range"),
            (is_between, "between the few values that a column has in the examples"),
        ):
            if mask.any():
                warn_caller(
                    f"{int(mask.sum())} of {len(rows)} inputs lie {location}, where the mean "
                    "and the spread are extrapolated. Check their units, or train on such inputs.",
                )

    def _iterate_blocks(
        self, rows: Tensor, draw_count: int, seed: int | None
    ) -> Iterator[tuple[slice, Callable[[], Iterator[Tensor]]]]:
        """For each block of inputs, its slice and a function that repeatably yields its draws."""
        capacity = get_chunk_size(self._values_per_draw)
        seed = resolve_seed(seed)
        block_size = get_chunk_size(self._count_values_per_input(draw_count))
        reference_tensor = self.networks.factor
        for start in range(0, len(rows), block_size):

            @torch.no_grad()
            def generate_chunks(start: int = start) -> Iterator[Tensor]:
                block = rows[start : start + block_size]
                generate_outputs = self._bind_inputs(block)
                rng = make_rng(seed, f"surrogate {start}", reference_tensor.device)
                chunk_size = capacity // len(block)
                for first_draw in range(0, draw_count, chunk_size):
                    shape = min(chunk_size, draw_count - first_draw), len(block), self.latent_dim
                    yield generate_outputs(reference_tensor.new_empty(shape).normal_(generator=rng))

            yield slice(start, start + block_size), generate_chunks

    def _iterate_draws(
        self, inputs: Array, lower: LowFidelityOutputs, draws: int, seed: int | None
    ) -> Iterator[FieldDraws]:
        """The streamed draws of each block of inputs."""
        draw_count = validate_integer(draws, "draws", minimum=2)
        rows = self._prepare_inputs(inputs, lower, draw_count)
        blocks = self._iterate_blocks(rows, draw_count, seed)
        return (FieldDraws(generate_chunks) for _, generate_chunks in blocks)


def as_columns(
    inputs: Array, lower: LowFidelityOutputs, widths: Sequence[int] = ()
) -> list[Tensor]:
    """`inputs` and each entry of `lower` as an ``(n, width)`` table, all with the same n."""
    names = ["inputs", *(f"lower[{index}]" for index in range(len(lower)))]
    tables = list(starmap(as_rows, zip_longest([inputs, *lower], names, widths)))
    for name, table in zip(names, tables, strict=True):
        if len(table) != len(tables[0]):
            raise ValueError(
                f"inputs has {len(tables[0])} rows, but {name} has {len(table)}. lower is a list "
                "with one array for each lower fidelity, with its outputs at the same inputs."
            )
    return tables


def append_low_fidelity_means(rows: Tensor, guides: Iterable[Any]) -> Tensor:
    """`rows`, followed by the mean of each low-fidelity surrogate in `guides` at their inputs."""
    means = [surrogate.compute_expectation(rows[:, : surrogate.widths[0]]) for surrogate in guides]
    return torch.cat([rows, *means], dim=1)
