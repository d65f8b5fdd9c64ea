"""Why both routes miss the ellipses' posterior: exact inference under nearly the same prior.

    python benchmarks/ellipse_lattice.py

The enumerated ellipses have whole-pixel centres and a few discrete sizes. Each row moves some of
those parameters uniformly within one step of their lattice, and compares that prior's exact
posterior with the lattice's. It is the error of a perfect method that interpolates them.
"""

import torch
from enumerable import DRAW_COUNT, ELLIPSE_LATTICE_SHAPE, make_ellipse_problem, rasterize_ellipses
from torch import Tensor

SAMPLE_COUNT = 200_000
JITTERED_AXES = {"None": [], "Sizes": [3, 4], "Centres": [1, 2], "All": [0, 1, 2, 3, 4]}


def sample_ellipses(jittered_axes: list[int], rng: torch.Generator) -> Tensor:
    indices = torch.stack(
        [torch.randint(size, (SAMPLE_COUNT,), generator=rng) for size in ELLIPSE_LATTICE_SHAPE],
        dim=1,
    ).float()
    indices[:, jittered_axes] += torch.rand(SAMPLE_COUNT, len(jittered_axes), generator=rng) - 0.5
    return rasterize_ellipses(indices)


def main() -> None:
    case = make_ellipse_problem()
    measurements = case.simulate_measurements()
    rng = torch.Generator().manual_seed(0)
    print("| Continuous parameters | Mean error | Std error |\n|---|--:|--:|")
    for label, jittered_axes in JITTERED_AXES.items():
        fields = sample_ellipses(jittered_axes, rng)
        weights = case.compute_weights(fields, measurements)
        draws = fields[torch.multinomial(weights, DRAW_COUNT, replacement=True, generator=rng)]
        mean_error, std_error = case.compute_errors(draws, measurements)
        print(f"| {label} | {mean_error:.3f} | {std_error:.3f} |", flush=True)


if __name__ == "__main__":
    main()
