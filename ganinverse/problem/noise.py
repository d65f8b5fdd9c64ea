"""Noise models: the distribution of a measurement given the forward model's prediction."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from ..linalg.low_rank import LowRankCovariance, decompose_factor, scale_subspace
from ..runtime.devices import get_cached_copy
from ..runtime.rng import sample_normal_like, sample_seed
from ..runtime.validation import (
    Array,
    as_covariance,
    as_finite,
    find_first_index,
    validate_positive,
)
from ..storage.schema import register_type

#: A direction in which a model's error has at most this std, in units of the noise, is dropped. It
#: adds at most 1% to the variance there, and would cost time in every likelihood evaluation.
MIN_MODEL_ERROR_STD = 0.1
#: The fewest errors of which a quarter gives one principal direction.
MIN_MODEL_ERROR_COUNT = 4


class Noise:
    """The likelihood p(y | prediction). Methods take float64 batches, ``(n, *output_shape)``."""

    #: If False, as for discrete readings, `normal_scores` of a true model may have a std below 1.
    exact_scores = True

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise ValueError if the model's output `shape` is incompatible with this noise."""

    def check_measurement(self, measurement: Tensor) -> None:
        """Raise ValueError if `measurement` has values outside the support of this noise."""

    def of_readings(self, kept: Tensor) -> Noise:
        """The marginal noise of the readings at the row-major indices `kept`."""
        raise ValueError(
            f"The measurement has missing readings, but {type(self).__name__} does not say what "
            "the noise of the others is. Give it an of_readings method."
        )

    def expected(self, prediction: Tensor) -> Tensor:
        """The mean of the measurement, or its center of symmetry."""
        return prediction

    def linearise(self, measurement: Tensor) -> Tensor:
        """An approximate inverse of `expected`, finite wherever `measurement` is."""
        return measurement

    def sample(self, prediction: Tensor, rng: torch.Generator) -> Tensor:
        """One measurement for each prediction."""
        raise NotImplementedError

    def perturb_measurements(self, measurements: Tensor, rng: torch.Generator) -> Tensor:
        """Each of the `measurements` plus new noise."""
        centers = self.linearise(measurements)
        # `linearise` is inexact for counts, so only the noise is taken from the samples.
        return measurements + self.sample(centers, rng) - self.expected(centers)

    def log_likelihood(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        """The normalised log density, ``(n,)``."""
        raise NotImplementedError

    def normal_scores(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        """The residual, transformed to be about independent N(0, 1) if `prediction` is true."""
        raise NotImplementedError


class AdditiveNoise(Noise):
    """y = prediction + S e, with independent entries of e and a diagonal or triangular S."""

    def __init__(self, scale: Tensor, *, correlated: bool = False) -> None:
        self.scale = scale
        self.correlated = correlated

    def check(self, shape: tuple[int, ...]) -> None:
        reading_count = math.prod(shape)
        expected_shape = (reading_count, reading_count) if self.correlated else shape
        if self.scale.ndim and tuple(self.scale.shape) != expected_shape:
            raise ValueError(
                f"The model's output has shape {shape}, so the noise's "
                f"{'covariance' if self.correlated else 'level, unless it is one number,'} must "
                f"have shape {expected_shape}, but it has shape {tuple(self.scale.shape)}."
            )

    def of_readings(self, kept: Tensor) -> AdditiveNoise:
        selected_noise = copy.copy(self)
        if self.correlated:
            selected_noise.scale = torch.linalg.cholesky(self.scale[kept] @ self.scale[kept].T)
        elif self.scale.ndim:
            selected_noise.scale = self.scale.flatten()[kept]
        return selected_noise

    def sample(self, prediction: Tensor, rng: torch.Generator) -> Tensor:
        return prediction + self._apply_scale(self._sample_unscaled(prediction, rng))

    def log_likelihood(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        unscaled = self._whiten_residual(measurement - prediction).flatten(1)
        scales = self.scale.diagonal() if self.correlated else self.scale
        return self._compute_unscaled_log_density(unscaled) - unscaled.shape[1] * float(
            scales.log().mean()
        )

    def normal_scores(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        return self._whiten_residual(measurement - prediction)

    def _apply_scale(self, unscaled: Tensor) -> Tensor:
        scale = get_cached_copy(self.scale, unscaled)
        return (
            (unscaled.flatten(1) @ scale.T).view_as(unscaled)
            if self.correlated
            else unscaled * scale
        )

    def _whiten_residual(self, residual: Tensor) -> Tensor:
        scale = get_cached_copy(self.scale, residual)
        if not self.correlated:
            return residual / scale
        rows = torch.linalg.solve_triangular(scale.T, residual.flatten(1), upper=True, left=False)
        return rows.reshape(residual.shape)

    def _sample_unscaled(self, reference_tensor: Tensor, rng: torch.Generator) -> Tensor:
        raise NotImplementedError

    def _compute_unscaled_log_density(self, unscaled: Tensor) -> Tensor:
        raise NotImplementedError

    def _describe_scale(self, name: str) -> str:
        if self.correlated:
            return f"covariance=<{len(self.scale)} x {len(self.scale)}>"
        low, high = map(float, self.scale.aminmax())
        return f"{name}={low:.6g}" if low == high else f"{name}=<{low:.3g} to {high:.3g}>"


@register_type("GaussianNoise", "scale correlated")
class GaussianNoise(AdditiveNoise):
    """y = prediction + N(0, covariance).

    Args:
        std: One number, or one for each reading, in the measurement's units.
        covariance: Instead of `std`, an ``(m, m)`` matrix over the readings in row-major order.
    """

    def __init__(self, std: Array = None, *, covariance: Array = None) -> None:
        if (std is None) == (covariance is None):
            raise ValueError(
                "Give GaussianNoise either std or covariance. If you do not know the level, wrap "
                "a guess: UnknownLevel(GaussianNoise(std=guess))."
            )
        if covariance is None:
            super().__init__(_as_positive_tensor(std, "std"))
            return
        matrix = as_covariance(covariance)
        cholesky_factor, error_code = torch.linalg.cholesky_ex(matrix)
        if error_code:
            raise ValueError(
                "The noise covariance must be positive definite, but is not. Add each reading's "
                "own noise variance to the diagonal."
            )
        super().__init__(cholesky_factor, correlated=True)

    def add_model_error(self, errors: Array) -> GaussianNoise:
        """A new noise that also covers the measured error of the forward model in use.

        The error is modelled as a zero-mean Gaussian, so a bias counts as variance. Its covariance
        is low-rank plus diagonal. The first half of `errors` gives up to n / 4 principal
        directions. The second half gives the variances along them and outside their span, so the
        order of `errors` must be random. The result cannot be the guess of an `UnknownLevel`.

        Args:
            errors: ``(n, *output_shape)`` with n >= 4, in the measurement's units: the noise-free
                output of a more accurate model minus that of the model in use, for n fields that
                resemble the unknown one.
        """
        errors = as_finite(errors, "errors")
        if errors.ndim < 2 or len(errors) < MIN_MODEL_ERROR_COUNT or not errors.numel():
            raise ValueError(
                f"errors must have shape (n, *output_shape) with n >= {MIN_MODEL_ERROR_COUNT}, one "
                f"row for each field, but has shape {tuple(errors.shape)}."
            )
        shape = tuple(errors.shape[1:])
        self.check(shape)
        fit_rows, validation_rows = errors.flatten(1).double().chunk(2)
        directions = torch.linalg.svd(fit_rows, full_matrices=False).Vh[: len(fit_rows) // 2]
        error = LowRankCovariance.from_directions(directions.T, validation_rows)
        return self._add_measured_error(error, shape)

    def _add_measured_error(
        self, error: LowRankCovariance, shape: tuple[int, ...]
    ) -> GaussianNoise:
        return LowRankGaussianNoise.from_covariance(self, error, shape, measured_error=error)

    def _sample_unscaled(self, reference_tensor: Tensor, rng: torch.Generator) -> Tensor:
        return sample_normal_like(reference_tensor, rng)

    def _compute_unscaled_log_density(self, unscaled: Tensor) -> Tensor:
        return -0.5 * (unscaled.square().sum(1) + unscaled.shape[1] * math.log(2 * math.pi))

    def __repr__(self) -> str:
        return f"GaussianNoise({self._describe_scale('std')})"


@register_type("WidenedNoise", "scale correlated noise std directions", stretch="singular_values")
class LowRankGaussianNoise(GaussianNoise):
    """Gaussian noise plus a forward model's error a @ factor + b std, for standard normal a, b.

    The square root of the covariance is S (I + V diag(singular_values - 1) V'), as in
    `LowRankSquareRoot`, except that S, which covers `noise` and `std`, may be triangular.

    Args:
        noise: Without a model error.
        factor, std: ``(k, *output_shape)`` and ``output_shape``.
        measured_error: The part of the error that `add_model_error` fitted. It is not saved.

    Attributes:
        directions: V', ``(r, reading_count)``.
    """

    # A model's error is only approximately Gaussian.
    exact_scores = False
    transient_fields = ("measured_error",)
    measured_error: LowRankCovariance | None = None

    def __init__(
        self,
        noise: GaussianNoise,
        factor: Tensor,
        std: Tensor,
        measured_error: LowRankCovariance | None = None,
    ) -> None:
        factor = factor.to("cpu", torch.float64)
        std = std.to("cpu", torch.float64)
        if noise.correlated:
            super().__init__(covariance=noise.scale @ noise.scale.T + std.flatten().square().diag())
        else:
            super().__init__(std.hypot(noise.scale))
        self.noise = noise
        self.std = std
        self.measured_error = measured_error
        whitened_factor = super()._whiten_residual(factor).flatten(1)
        directions, singular_values = decompose_factor(whitened_factor, MIN_MODEL_ERROR_STD)
        self.directions = directions.T
        self.singular_values = singular_values

    @classmethod
    def from_covariance(
        cls,
        noise: GaussianNoise,
        error: LowRankCovariance,
        shape: tuple[int, ...],
        measured_error: LowRankCovariance | None,
    ) -> LowRankGaussianNoise:
        """For an `error` over the flattened readings of an output of this `shape`."""
        factor = error.factor.unflatten(1, shape)
        return cls(noise, factor, error.independent_std.reshape(shape), measured_error)

    def compute_error_factor(self) -> Tensor:
        """``(r, reading_count)``, the factor of the model error's low-rank term."""
        rows = (self.singular_values.square() - 1).sqrt()[:, None] * self.directions
        return self._apply_scale(rows.unflatten(1, self.std.shape)).flatten(1)

    def of_readings(self, kept: Tensor) -> LowRankGaussianNoise:
        noise = self.noise.of_readings(kept)
        assert isinstance(noise, GaussianNoise)
        error = self._compute_error().select_entries(kept)
        measured_error = self.measured_error and self.measured_error.select_entries(kept)
        return self.from_covariance(noise, error, (len(kept),), measured_error)

    def log_likelihood(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        log_determinant = float(self.singular_values.log().sum())
        return super().log_likelihood(measurement, prediction) - log_determinant

    def _compute_error(self) -> LowRankCovariance:
        return LowRankCovariance(self.compute_error_factor(), self.std.flatten())

    def _add_measured_error(
        self, error: LowRankCovariance, shape: tuple[int, ...]
    ) -> GaussianNoise:
        total_error = self._compute_error().add_covariance(error)
        if self.measured_error:
            error = self.measured_error.add_covariance(error)
        return self.from_covariance(self.noise, total_error, shape, error)

    def _whiten_residual(self, residual: Tensor) -> Tensor:
        multipliers = 1 / get_cached_copy(self.singular_values, residual)
        return self._scale_directions(super()._whiten_residual(residual), multipliers)

    def _sample_unscaled(self, reference_tensor: Tensor, rng: torch.Generator) -> Tensor:
        multipliers = get_cached_copy(self.singular_values, reference_tensor)
        return self._scale_directions(sample_normal_like(reference_tensor, rng), multipliers)

    def _scale_directions(self, values: Tensor, multipliers: Tensor) -> Tensor:
        directions = get_cached_copy(self.directions, values).T
        return scale_subspace(values.flatten(1), directions, multipliers).reshape(values.shape)

    def __repr__(self) -> str:
        return f"{self.noise!r}, with the model's own error"


def add_corrected_model_error(noise: GaussianNoise, factor: Tensor, std: Tensor) -> GaussianNoise:
    """`noise` plus a corrected model's error, as `LowRankGaussianNoise` takes it.

    `noise` may be another problem's. That problem's corrected-model error is then replaced, so that
    it does not count twice. An error from `add_model_error` is retained.
    """
    if not isinstance(noise, LowRankGaussianNoise):
        return LowRankGaussianNoise(noise, factor, std)
    error = LowRankCovariance(factor.flatten(1).double().cpu(), std.flatten().double().cpu())
    if noise.measured_error:
        error = error.add_covariance(noise.measured_error)
    return noise.from_covariance(noise.noise, error, tuple(std.shape), noise.measured_error)


@register_type("StudentTNoise", "scale correlated df")
class StudentTNoise(AdditiveNoise):
    """y = prediction + scale t, with independent Student-t entries: for readings with outliers.

    Args:
        scale: One number, or one for each reading. The std is scale sqrt(df / (df - 2)).
        df: Degrees of freedom. Fewer give heavier tails.
    """

    def __init__(self, scale: Array, *, df: float = 4.0) -> None:
        super().__init__(_as_positive_tensor(scale, "scale"))
        self.df = validate_positive(df, "df")

    def normal_scores(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        from scipy import special

        unscaled = super().normal_scores(measurement, prediction)
        tail_probability = special.stdtr(self.df, -unscaled.abs().cpu().numpy())
        return -unscaled.sign() * torch.from_numpy(special.ndtri(tail_probability)).to(unscaled)

    def _sample_unscaled(self, reference_tensor: Tensor, rng: torch.Generator) -> Tensor:
        values = np.random.default_rng(sample_seed(rng)).standard_t(self.df, reference_tensor.shape)
        return torch.from_numpy(values).to(reference_tensor)

    def _compute_unscaled_log_density(self, unscaled: Tensor) -> Tensor:
        df = self.df
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return unscaled.shape[1] * constant - (df + 1) / 2 * (unscaled.square() / df).log1p().sum(1)

    def __repr__(self) -> str:
        return f"StudentTNoise({self._describe_scale('scale')}, df={self.df:g})"


@register_type("PoissonNoise", "photons attenuation dark")
class PoissonNoise(Noise):
    """Photon counts in transmission CT: y ~ Poisson(photons exp(-attenuation prediction) + dark).

    The measurement is the raw counts, not their logarithm.

    Args:
        photons: The mean count with nothing in the beam: one number, or one for each reading.
        attenuation: Turns the model's line integrals into optical depths, such as the pixel size
            for a projector that works in pixel units.
        dark: The mean count with the source off.
    """

    exact_scores = False

    def __init__(self, photons: Array, *, attenuation: float = 1.0, dark: float = 0.0) -> None:
        self.photons = _as_positive_tensor(photons, "photons")
        self.attenuation = validate_positive(attenuation, "attenuation")
        self.dark = validate_positive(dark, "dark") if dark else 0.0

    def check(self, shape: tuple[int, ...]) -> None:
        if self.photons.ndim and tuple(self.photons.shape) != shape:
            raise ValueError(
                f"photons must be one number or have the model's output shape {shape}, but has "
                f"shape {tuple(self.photons.shape)}."
            )

    def check_measurement(self, measurement: Tensor) -> None:
        if (is_invalid := (measurement < 0) | (measurement.frac().abs() > 0)).any():
            index = find_first_index(is_invalid)
            raise ValueError(
                "PoissonNoise takes raw counts, whole numbers from 0 up, but the reading at "
                f"{index} is {measurement[index]:g}. For a sinogram that is already a logarithm, "
                "use GaussianNoise."
            )

    def of_readings(self, kept: Tensor) -> PoissonNoise:
        photons = self.photons.flatten()[kept] if self.photons.ndim else self.photons
        return PoissonNoise(photons, attenuation=self.attenuation, dark=self.dark)

    def expected(self, prediction: Tensor) -> Tensor:
        return self._compute_log_rate(prediction).exp()

    def linearise(self, measurement: Tensor) -> Tensor:
        transmitted = (measurement - self.dark).clamp(min=0) + 0.5
        return (get_cached_copy(self.photons, measurement) / transmitted).log() / self.attenuation

    def sample(self, prediction: Tensor, rng: torch.Generator) -> Tensor:
        return torch.poisson(self.expected(prediction), rng)

    def log_likelihood(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        log_rate = self._compute_log_rate(prediction)
        return (
            (measurement * log_rate - log_rate.exp() - (measurement + 1).lgamma()).flatten(1).sum(1)
        )

    def normal_scores(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        # The normal quantile of the mid-P value. Unlike (y - rate) / sqrt(rate), it does not make
        # an outlier of one photon where the rate is low.
        rate = self.expected(prediction)
        cdf_below = torch.where(measurement > 0, torch.special.gammaincc(measurement, rate), 0.0)
        mid_p_value = (cdf_below + torch.special.gammaincc(measurement + 1, rate)) / 2
        # Where the distribution function rounds to 0 or 1, the signed deviance continues the score.
        deviance = 2 * (torch.xlogy(measurement, measurement / rate) - measurement + rate)
        tail_scores = (measurement - rate).sign() * deviance.clamp(min=0).sqrt()
        is_in_tail = (mid_p_value - 0.5).abs() > 0.5 - 1e-12
        return torch.where(is_in_tail, tail_scores, torch.special.ndtri(mid_p_value))

    def _compute_log_rate(self, prediction: Tensor) -> Tensor:
        log_rate = get_cached_copy(self.photons, prediction).log() - self.attenuation * prediction
        if not self.dark:
            return log_rate
        return torch.logaddexp(log_rate, log_rate.new_full((), self.dark).log())

    def __repr__(self) -> str:
        return (
            f"PoissonNoise(photons={self.photons.mean():.6g}, "
            f"attenuation={self.attenuation:g}, dark={self.dark:g})"
        )


@register_type("UnknownLevel", "guess within")
class UnknownLevel:
    """Additive noise whose level is inferred with the field.

    The guessed noise is multiplied by a factor s, with a log-normal prior centred on 1.

    Args:
        guess: A `GaussianNoise` or `StudentTNoise`. Simulations use it as it is.
        within: The prior puts 95% of s between 1 / within and within.
    """

    def __init__(self, guess: AdditiveNoise, *, within: float = 30.0) -> None:
        if not isinstance(guess, AdditiveNoise) or isinstance(guess, LowRankGaussianNoise):
            raise ValueError(
                "guess must be a GaussianNoise or StudentTNoise without a model error, not "
                f"{guess!r}."
            )
        if not validate_positive(within, "within") > 1:
            raise ValueError(f"within must be above 1, not {within!r}.")
        self.guess = guess
        self.within = float(within)

    def of_readings(self, kept: Tensor) -> UnknownLevel:
        return UnknownLevel(self.guess.of_readings(kept), within=self.within)

    def factor(self, latent: Tensor) -> Tensor:
        """s = exp(latent log(within) / 1.96), for a standard normal `latent`."""
        return (latent * math.log(self.within) / 1.96).exp()

    def sample(self, prediction: Tensor, rng: torch.Generator) -> Tensor:
        """One measurement for each prediction, each at its own level from the prior."""
        factors = self.factor(sample_normal_like(prediction.flatten(1)[:, 0], rng))
        noise = self.guess.sample(torch.zeros_like(prediction), rng)
        return prediction + noise * factors.reshape(-1, *[1] * (prediction.ndim - 1))

    def level(self, latent: Tensor) -> Tensor:
        """s times the guess's std or scale, or their RMS if the readings differ."""
        variances = self.guess.scale.square()
        variances = variances.sum(1) if self.guess.correlated else variances
        return self.factor(latent) * float(variances.mean().sqrt())

    def __repr__(self) -> str:
        return f"UnknownLevel({self.guess!r}, within={self.within:g})"


def _as_positive_tensor(values: Array, name: str) -> Tensor:
    tensor = as_finite(values, name).double().clone()
    if tensor.numel() == 0 or not (tensor > 0).all():
        description = f"{tensor.min():g}" if tensor.numel() else "nothing"
        raise ValueError(f"{name} must be above zero, but holds {description}.")
    return tensor
