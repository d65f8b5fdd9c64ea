"""Draw the README's picture from the inclusions example: python docs/make_picture.py"""

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure

import ganinverse as gi

DOCS_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(DOCS_DIRECTORY.parent / "examples"))

from experiment import HELD_OUT_SEED, WEIGHTS_DIRECTORY  # noqa: E402
from inclusions import make_experiments  # noqa: E402


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--weights", type=Path, default=WEIGHTS_DIRECTORY, help="directory of the sampler"
    )
    # The first held-out field whose disc does not touch the edge.
    parser.add_argument("--case", type=int, default=1, help="held-out field, as in the example")
    parser.add_argument("--out", type=Path, default=DOCS_DIRECTORY / "images" / "inclusion.png")
    arguments = parser.parse_args(argv)
    experiment = make_experiments()["inclusions"]

    fields, readings = experiment.simulate_readings(arguments.case + 1, HELD_OUT_SEED)
    truth = fields[-1]
    y = experiment.simulate_measurements(readings, HELD_OUT_SEED)[-1]
    posterior = experiment.sample_posterior(
        gi.load(experiment.get_weights_path(arguments.weights)), y
    )

    conductivity_limits = {"vmin": truth.min(), "vmax": max(truth.max(), posterior.mean.max())}
    panels = {
        "True conductivity": (truth, conductivity_limits),
        "Measured temperature": (y, {"cmap": "inferno"}),
        "Posterior mean": (posterior.mean, conductivity_limits),
        "Posterior std": (posterior.std, {"cmap": "magma", "vmin": 0}),
    }
    figure = Figure(figsize=(10, 2.25), layout="constrained")
    for axes, (title, (values, color_options)) in zip(
        figure.subplots(1, 4), panels.items(), strict=True
    ):
        image = axes.imshow(values, origin="lower", interpolation="nearest", **color_options)
        axes.set(title=title, xticks=[], yticks=[])
        figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(
        arguments.out, dpi=160, metadata={"Software": None}, pil_kwargs={"optimize": True}
    )


if __name__ == "__main__":
    main()
