"""Conversion of a posterior to ArviZ's data format."""

from typing import Any

import numpy as np
from torch import Tensor

from ..posterior.result import Posterior
from .arguments import validate_posterior
from .dataset import build_attributes, build_field_coordinates, build_measurement_coordinates


def to_arviz(posterior: Posterior, *, field: bool = True) -> Any:
    """The draws as an xarray ``DataTree``, which ArviZ's functions take.

    The group ``posterior`` holds ``field``, ``latent`` and ``noise_level``, ``sample_stats`` holds
    ``lp``, and ``observed_data`` holds ``measurement``, each if the posterior has it. Independent
    draws make one chain.

    Args:
        field: False omits the field's draws, which are otherwise all held in memory.
    """
    validate_posterior(posterior, "to_arviz")
    try:
        import xarray
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"to_arviz needs ArviZ, but {error.name} is not installed. Run: pip install arviz"
        ) from error
    if not field and posterior.latent is None and posterior.noise_level is None:
        raise ValueError("This posterior has draws of the field only. Leave out field=False.")
    chain_count = 1 if posterior.log_density is None else len(posterior.log_density)
    sample_coords = {
        "chain": np.arange(chain_count),
        "draw": np.arange(posterior.draws.count // chain_count),
    }
    dataset_attributes = build_attributes(posterior)

    def build_draw_dataset(
        named_draws: dict[str, tuple[tuple[str, ...], Tensor | None]], coords: Any
    ) -> Any:
        variables = {
            name: ((*sample_coords, *dims), draws.numpy())
            for name, (dims, draws) in named_draws.items()
            if draws is not None
        }
        return xarray.Dataset(variables, sample_coords | coords, dataset_attributes)

    dims, coords = build_field_coordinates(posterior)
    field_draws = posterior.samples.unflatten(0, (chain_count, -1)) if field else None
    groups = {
        "posterior": build_draw_dataset(
            {
                "field": (dims, field_draws),
                "latent": (("latent_entry",), posterior.latent),
                "noise_level": ((), posterior.noise_level),
            },
            coords if field else {},
        )
    }
    if posterior.log_density is not None:
        groups["sample_stats"] = build_draw_dataset({"lp": ((), posterior.log_density)}, {})
    dims, coords = build_measurement_coordinates(posterior)
    observed_variables = {"measurement": (dims, posterior.measurement.numpy())}
    groups["observed_data"] = xarray.Dataset(observed_variables, coords)
    return xarray.DataTree.from_dict(groups)
