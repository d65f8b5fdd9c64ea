"""Estimates from other methods, which a report compares with a posterior."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ..exports.arguments import as_field, validate_comparable
from ..posterior.result import Posterior
from ..runtime.validation import Array

POSTERIOR_NAME = "This posterior"
OTHER_POSTERIOR_NAME = "The other"
MAX_ESTIMATES = 8


class Estimate(NamedTuple):
    """A field, with its std if it is a posterior's mean."""

    field: Tensor
    std: Tensor | None = None


def as_estimates(
    posterior: Posterior, beside: Mapping[str, Posterior | Array]
) -> dict[str, Estimate]:
    """Validate `beside` and prepend the estimate of `posterior`. Empty if `beside` is empty."""
    if not isinstance(beside, Mapping) or len(beside) > MAX_ESTIMATES:
        raise ValueError(
            f"beside must map up to {MAX_ESTIMATES} names to fields or posteriors, such as "
            f"{{'Total variation': field}}, but is {beside!r:.100}."
        )
    estimates = {POSTERIOR_NAME: Estimate(posterior.mean, posterior.std)} if beside else {}
    for name, other in beside.items():
        if not isinstance(name, str) or name in ("", POSTERIOR_NAME):
            raise ValueError(
                f"A name in beside must be text other than {POSTERIOR_NAME!r}, not {name!r}."
            )
        if isinstance(other, Posterior):
            validate_comparable(posterior, other, f"beside[{name!r}]")
            estimates[name] = Estimate(other.mean, other.std)
            continue
        estimates[name] = Estimate(as_field(other, posterior, f"beside[{name!r}]"))
    return estimates
