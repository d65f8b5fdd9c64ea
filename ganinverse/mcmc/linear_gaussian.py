"""The exact posterior of z ~ N(0, I) given b = J z + N(0, I), where J is known by its products.

The precision is H = I + J'J. For standard normal u and v, H^-1 (J'b + u + J'v) is a posterior draw
(randomize-then-optimize). Nothing here limits the rank of J.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..runtime.chunking import get_chunk_size, map_rows, split_chunks
from ..runtime.rng import sample_normal_like

#: Pairs of prior draws on which linearity is tested.
LINEARITY_PROBES = 32
#: An output's tolerated RMS error in that test: a fraction of its RMS, plus some noise stds.
LINEARITY_RELATIVE_TOLERANCE = 1e-3
LINEARITY_ABSOLUTE_TOLERANCE = 1e-2
#: The most float64 entries of a stored Jacobian. Its factorization needs up to twice as many more.
MAX_JACOBIAN_VALUES = 200_000_000
#: Ranks at which a sketch of J's range is tried, while they are at most 1 / 8 of J's shorter side.
SKETCH_RANKS = (256, 1024, 4096)
#: The Frobenius norm of what a sketch may omit of J, which bounds the error in posterior stds.
SKETCH_TOLERANCE = 0.05
#: Rounding in a Gram matrix with a larger trace is no longer negligible beside the identity.
MAX_GRAM_TRACE = 1e13
GRAM_BLOCK_ROWS = 512
#: Bounds a draw's error along every direction, in posterior stds, since H >= I.
RESIDUAL_TOLERANCE = 0.05
MAX_CG_ITERATIONS = 20_000


class IllConditionedError(ArithmeticError):
    """The posterior cannot be computed to the tolerances in float64."""


@dataclass(frozen=True)
class LinearOperator:
    """J, given by a differentiable linear function from ``(n, d)`` to ``(n, m)``.

    Attributes:
        origin: ``(d,)`` float64 zeros on the device.
        output_dim: m.
        row_size: The values that `function` holds for each row, which limits its batches.
    """

    function: Callable[[Tensor], Tensor]
    origin: Tensor
    output_dim: int
    row_size: int

    @property
    def input_dim(self) -> int:
        return len(self.origin)

    def is_linear(self, rng: torch.Generator) -> bool:
        """Whether f(a) + f(b) = sqrt(2) f((a + b) / sqrt(2)) for draws a and b of the prior."""
        draws = self.sample_inputs(2 * LINEARITY_PROBES, rng)
        draws = torch.cat([draws, torch.add(*draws.chunk(2)) / math.sqrt(2)])
        first, second, mixed = map_rows(self.function, draws, self.row_size).chunk(3)
        errors = first + second - math.sqrt(2) * mixed
        error_rms, output_rms = (values.square().mean(0).sqrt() for values in (errors, mixed))
        excess = error_rms - LINEARITY_RELATIVE_TOLERANCE * output_rms
        return bool((excess <= LINEARITY_ABSOLUTE_TOLERANCE).all())

    def apply(self, rows: Tensor) -> Tensor:
        """``rows @ J'``.

        Each row is evaluated at the prior's typical norm, since a model's offset would round away
        the response to a small one, and with its sign reversed, so that comparing the result with
        ``function(rows)`` tests linearity.
        """
        result = rows.new_empty(len(rows), self.output_dim)
        for chunk, output in self._split_chunks(rows, result):
            scale = -chunk.norm(dim=1, keepdim=True).clamp(min=1e-150) / math.sqrt(self.input_dim)
            torch.mul(self.function(chunk / scale), scale, out=output)
        return result

    def apply_adjoint(self, rows: Tensor) -> Tensor:
        """``rows @ J``."""
        result = rows.new_empty(len(rows), self.input_dim)
        for chunk, output in self._split_chunks(rows, result):
            with torch.enable_grad():
                leaf = torch.zeros_like(output, requires_grad=True)
                (gradient,) = torch.autograd.grad(self.function(leaf), leaf, chunk)
            output.copy_(gradient)
        return result

    def sample_inputs(self, row_count: int, rng: torch.Generator) -> Tensor:
        return sample_normal_like(self.origin.expand(row_count, -1), rng)

    def _split_chunks(self, rows: Tensor, result: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(
            split_chunks(rows, self.row_size), split_chunks(result, self.row_size), strict=True
        )


class LinearGaussianSolver(Protocol):
    """What does not depend on b, so that all measurements share it.

    Attributes:
        log_determinant: log det H, if it is known.
    """

    log_determinant: float | None

    def apply(self, rows: Tensor) -> Tensor:
        """``rows @ J'``, for the J that the solver uses."""

    def solve_mean(self, data: Tensor) -> Tensor:
        """``(d,)`` H^-1 J'b, for ``(m,)`` b."""

    def sample_deviations(self, draw_count: int, rng: torch.Generator) -> Tensor:
        """``(draw_count, d)`` independent draws from N(0, H^-1)."""


def create_solver(operator: LinearOperator, rng: torch.Generator) -> LinearGaussianSolver:
    """A direct solver if J or a sketch of it fits in memory, or else an iterative one."""
    range_basis = _estimate_range(operator, rng)
    if range_basis is None and operator.input_dim * operator.output_dim > MAX_JACOBIAN_VALUES:
        return ConjugateGradientSolver(operator)
    return CholeskySolver(operator, range_basis)


def _estimate_range(operator: LinearOperator, rng: torch.Generator) -> Tensor | None:
    """``(k, m)`` orthonormal rows that span the range of J, if few do, as for a diffusion."""
    short_side, long_side = sorted((operator.input_dim, operator.output_dim))
    images = operator.origin.new_zeros(0, operator.output_dim)
    for rank in SKETCH_RANKS:
        if 8 * rank > short_side or rank * long_side > MAX_JACOBIAN_VALUES:
            break
        probes = operator.sample_inputs(rank - len(images), rng)
        images = torch.cat([images, operator.apply(probes)])
        basis, triangle = torch.linalg.qr(images.T)
        # Each diagonal entry is the norm of what the earlier images leave of a fresh one.
        if triangle.diagonal()[-8:].abs().max() < SKETCH_TOLERANCE:
            return basis.T
    return None


class CholeskySolver:
    """Stores J, and factors the smaller of I + J J' and I + J'J.

    Args:
        range_basis: ``(k, m)``. J and b are then replaced by their components along these rows.
    """

    def __init__(self, operator: LinearOperator, range_basis: Tensor | None) -> None:
        self.operator = operator
        self.range_basis = range_basis
        self.is_data_space = range_basis is not None or operator.output_dim <= operator.input_dim
        side = min(operator.input_dim, operator.output_dim)
        rows = range_basis
        if rows is None:
            rows = torch.eye(side, dtype=torch.float64, device=operator.origin.device)
        wide = operator.apply_adjoint(rows) if self.is_data_space else operator.apply(rows)
        self.jacobian = wide if self.is_data_space else wide.T
        del rows
        # The factorization reads only the lower triangle, which halves the cost of the product.
        gram = wide.new_zeros(len(wide), len(wide))
        for start in range(0, len(wide), GRAM_BLOCK_ROWS):
            stop = start + GRAM_BLOCK_ROWS
            gram[start:stop, :stop] = wide[start:stop] @ wide[:stop].T
        if not gram.trace() < MAX_GRAM_TRACE:
            raise IllConditionedError(f"The trace of J'J is {float(gram.trace()):.3g}.")
        gram.diagonal().add_(1)
        self.factor = torch.linalg.cholesky(gram)
        self.log_determinant: float | None = 2 * float(self.factor.diagonal().log().sum())

    def apply(self, rows: Tensor) -> Tensor:
        images = rows @ self.jacobian.T
        return images if self.range_basis is None else images @ self.range_basis

    def solve_mean(self, data: Tensor) -> Tensor:
        data = data if self.range_basis is None else self.range_basis @ data
        if self.is_data_space:
            return self._solve_gram(data[None])[0] @ self.jacobian
        return self._solve_gram(data[None] @ self.jacobian)[0]

    def sample_deviations(self, draw_count: int, rng: torch.Generator) -> Tensor:
        prior_draws = self.operator.sample_inputs(draw_count, rng)
        if not self.is_data_space:
            return torch.linalg.solve_triangular(self.factor, prior_draws, upper=False, left=False)
        simulated = prior_draws @ self.jacobian.T
        weights = self._solve_gram(simulated + sample_normal_like(simulated, rng))
        return prior_draws.addmm_(weights, self.jacobian, alpha=-1)

    def _solve_gram(self, rows: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.factor, rows.T, upper=False)
        return torch.linalg.solve_triangular(self.factor.T, half, upper=True).T


class ConjugateGradientSolver:
    """Solves with H once for each draw, and stores no matrix."""

    log_determinant: float | None = None

    def __init__(self, operator: LinearOperator) -> None:
        self.operator = operator
        self._deviations = operator.origin.new_zeros(0, operator.input_dim)

    def apply(self, rows: Tensor) -> Tensor:
        return self.operator.apply(rows)

    def solve_mean(self, data: Tensor) -> Tensor:
        return self._solve_precision(self.operator.apply_adjoint(data[None]))[0]

    def sample_deviations(self, draw_count: int, rng: torch.Generator) -> Tensor:
        """Each costs a solve, so later calls reuse the draws of earlier ones."""
        operator = self.operator
        batches = [self._deviations]
        chunk_rows = get_chunk_size(operator.input_dim, operator.origin.device)
        for start in range(len(self._deviations), draw_count, chunk_rows):
            prior_draws = operator.sample_inputs(min(chunk_rows, draw_count - start), rng)
            noise = sample_normal_like(prior_draws[:, :1].expand(-1, operator.output_dim), rng)
            batches.append(self._solve_precision(prior_draws + operator.apply_adjoint(noise)))
        self._deviations = torch.cat(batches)
        return self._deviations[:draw_count]

    def _solve_precision(self, right_sides: Tensor) -> Tensor:
        """``right_sides @ H^-1``."""
        solutions = torch.zeros_like(right_sides)
        residuals = directions = right_sides
        squared_norms = residuals.square().sum(1, keepdim=True)
        for _ in range(MAX_CG_ITERATIONS):
            is_active = squared_norms > RESIDUAL_TOLERANCE**2
            if not is_active.any():
                break
            products = directions + self.operator.apply_adjoint(self.operator.apply(directions))
            curvatures = (directions * products).sum(1, keepdim=True)
            step_sizes = torch.where(is_active, squared_norms / curvatures, 0.0)
            solutions = solutions.addcmul(step_sizes, directions)
            residuals = residuals.addcmul(step_sizes, products, value=-1)
            previous_norms, squared_norms = squared_norms, residuals.square().sum(1, keepdim=True)
            momenta = torch.where(is_active, squared_norms / previous_norms, 0.0)
            directions = residuals.addcmul(momenta, directions)
        if not (squared_norms <= RESIDUAL_TOLERANCE**2).all():
            raise IllConditionedError("Conjugate gradients did not converge.")
        return solutions
