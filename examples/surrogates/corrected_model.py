"""Latent-space MCMC with a coarse solver and a learned discrepancy, compared with the fine solver.

    python examples/surrogates/corrected_model.py --out DIR

A log-Gaussian conductivity is read by 100 sensors. The measurements come from the fine solver.
"""

import time

import torch
from common import make_panels, make_parser, print_table_header, print_table_row, save_figure

import forward_models as fm
import ganinverse as gi

COEFFICIENT_SHAPE = (16, 16)
COARSE_SHAPE = (9, 9)
NOISE_STD = 0.002


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--nodes", type=int, default=65, help="nodes per side of the fine mesh")
    parser.add_argument("--fields", type=int, default=20, help="held-out fields to invert")
    parser.add_argument("--minutes", type=float, default=1, help="for training")
    arguments = parser.parse_args(argv)

    sensors = torch.cartesian_prod(*[torch.linspace(0.07, 0.93, 10)] * 2)
    coarse, fine = (
        fm.HeatConduction(shape, coefficient_shape=COEFFICIENT_SHAPE, sensors=sensors)
        for shape in (COARSE_SHAPE, (arguments.nodes,) * 2)
    )
    fields = gi.fields.gaussian_random_fields(
        4000, COEFFICIENT_SHAPE, length=0.25, std=0.5, seed=0
    ).exp()
    truths = fields[: arguments.fields]
    examples = fields[arguments.fields :]
    prior = gi.GaussianPrior.fit(examples, transform="log")
    noise = gi.GaussianNoise(std=NOISE_STD)
    measurements = gi.InverseProblem(fine, noise).simulate(truths, seed=0)

    corrected = gi.train_discrepancy(
        examples, coarse=coarse, fine=fine, minutes=arguments.minutes, seed=0
    )
    coarse_error, corrected_error = corrected.rms_errors
    print(f"RMS error of the coarse model: {coarse_error:.2g}, and corrected {corrected_error:.2g}")
    print_table_header(
        "Model", "Coverage", "Spread ratio", "RMS error", "Trusted", "Seconds a field"
    )
    figure, axes = make_panels(1, 1)
    axes.set(xlabel="nominal level", ylabel="empirical coverage")
    for name, model in (("Coarse", coarse), ("Corrected", corrected), ("Fine", fine)):
        start_time = time.perf_counter()
        problem = gi.InverseProblem(model, noise)
        calibration = gi.calibrate(prior, problem, truths, measurements=measurements, seed=0)
        seconds = (time.perf_counter() - start_time) / len(truths)
        print_table_row(
            name,
            calibration.coverage,
            calibration.spread_ratio,
            calibration.rms_error,
            calibration.trusted,
            seconds,
        )
        axes.plot(calibration.levels, calibration.coverage_curve, ".-", label=name)
    axes.plot([0, 1], [0, 1], "--", color="0.5")
    axes.legend()
    save_figure(figure, arguments.out, "corrected_model.png")


if __name__ == "__main__":
    main()
