import base64
import io
import json
import warnings
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread

import forward_models as fm
import ganinverse as gi
from ganinverse import report
from ganinverse.calibration.metrics import summarize_cases
from ganinverse.exports import write_summary
from ganinverse.geometry import Layout
from ganinverse.posterior.diagnostics import Diagnostics, PredictiveCheck
from ganinverse.posterior.draws import FieldDraws
from ganinverse.report.color_scale import ColorScale
from ganinverse.report.panels import draw_field


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def sample_test_posterior(model, noise=None, **options):
    problem = gi.InverseProblem(model, noise or gi.GaussianNoise(std=0.1))
    prior = gi.LatentPrior(
        lambda z: (
            (0.2 * z)
            .exp()
            .reshape(-1, *[1] * len(model.input_shape))
            .expand(-1, *model.input_shape)
        ),
        1,
    )
    y = problem.simulate(np.ones(model.input_shape), seed=0)
    with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
        return gi.sample_posterior(
            problem, prior, y, seed=0, **{"draws": 5, "warmup": 10, **options}
        )


@pytest.fixture(scope="module")
def posterior():
    return sample_test_posterior(
        fm.HeatConduction((6, 9), sensors=[[0.2, 0.3], [0.6, 0.5]]), draws=200, warmup=40
    )


def test_a_report_is_self_contained_and_markup_is_escaped(posterior, tmp_path):
    title = "<script>alert('é')</script> $x_{$ {{ 7 * 7 }}"
    page = ParsedReport(
        gi.write_report(posterior, tmp_path / "new" / "r.html", title=title, truth=np.ones((6, 9)))
    )
    assert "script" not in page.tags
    assert title in page.text
    assert page.text.index("The chains converged") < page.text.index("The field")
    assert "RMS error of the mean" in page.text
    assert gi.__version__ in page.text
    assert len(page.links) == 5
    for link in page.links:
        assert (
            imread(io.BytesIO(base64.b64decode(link.removeprefix("data:image/png;base64,")))).std()
            > 0
        )


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: fm.Radon((5, 7), angles_deg=[0, 90]),
        lambda: fm.Masked(fm.BackwardHeat((6, 6), diffusivity=0.1), np.eye(6)),
        lambda: fm.HeatConduction((5, 5), source=[1.0, 2.0], coefficient_shape=(1, 2)),
    ],
)
def test_a_short_run_is_reported_as_not_converged_for_each_measurement_type(make_model, tmp_path):
    result = sample_test_posterior(make_model(), gi.UnknownLevel(gi.GaussianNoise(std=0.1)))
    text = ParsedReport(gi.write_report(result, tmp_path / "r.html")).text
    assert "Not converged" in text
    assert "Noise level" in text


def test_a_failed_calibration_fails_the_verdict(posterior, tmp_path):
    rng = torch.Generator().manual_seed(0)
    truths = torch.randn(20, 3, generator=rng)
    calibration = summarize_cases(
        [(x, 0.1 * torch.randn(30, 3, generator=rng), True, True) for x in truths],
        torch.eye(3),
        truths.flip(0),
        rng,
    )
    text = ParsedReport(
        gi.write_report(posterior, tmp_path / "r.html", calibration=calibration)
    ).text
    assert text.index("do not rely") < text.index("too narrow") < text.index("The field")
    summary = json.loads(
        write_summary(posterior, tmp_path / "s.json", calibration=calibration).read_text()
    )
    assert summary["verdict"] in text
    assert (summary["converged"], summary["trusted"]) == (True, False)
    assert summary["calibration"]["coverage"] == calibration.coverage
    assert f"{summary['checks']['largest_rhat']:.3f}" in text


def test_a_failed_write_preserves_the_existing_file(posterior, tmp_path):
    path = tmp_path / "r.html"
    path.write_text("old")
    with pytest.raises(ValueError, match=r"\(6, 9\).*\(9, 6\)"):
        gi.write_report(posterior, path, truth=np.ones((9, 6)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("origin", "y"), [("lower", 0.0), ("upper", 2.0)])
def test_row_zero_is_drawn_at_the_layout_origin(origin, y):
    layout = replace(Layout(), origin=origin, extent=(0.0, 3.0, 0.0, 2.0))
    field = torch.zeros(3, 4)
    axes = Figure().add_subplot()
    field[0, 3] = 1
    draw_field(axes, field, "", ColorScale(0, 1), layout)
    position = dict(zip("xy", axes.transData.transform((3.0, y)), strict=True))
    assert axes.images[0].get_cursor_data(type("Event", (), position)) == 1


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
@pytest.mark.parametrize("shape", [(3,), (4, 5)])
def test_two_posteriors_for_one_measurement_are_compared(shape, tmp_path):
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=1.0))
    y = np.ones(shape)
    first, similar, shifted = (
        gi.laplace_posterior(problem, gi.GaussianPrior(np.full(shape, mean), 0.01), y, seed=0)
        for mean in (1.0, 1.05, 1.5)
    )
    for second, expects_warning in ((similar, False), (shifted, True)):
        text = ParsedReport(gi.write_report(first, tmp_path / "r.html", compare=second)).text
        assert "Beside another posterior" in text
        assert ("means differ by more" in text) == expects_warning
    with pytest.raises(ValueError, match="same measurement"):
        gi.write_report(
            first, tmp_path / "r.html", compare=replace(similar, measurement=2 * similar.mean)
        )


@pytest.mark.parametrize("shape", [(6,), (4, 5)])
def test_comparison_estimates_are_plotted_and_scored_with_verbatim_names(shape, tmp_path):
    problem = gi.InverseProblem(lambda x: x, gi.GaussianNoise(std=0.1))
    posterior = gi.laplace_posterior(
        problem, gi.GaussianPrior(np.zeros(shape), 1.0), np.ones(shape)
    )
    name = "_<script>$x_{$"
    path = tmp_path / "report.html"
    beside = {name: np.full(shape, 3.25), "Again": posterior}
    page = ParsedReport(gi.write_report(posterior, path, truth=np.ones(shape), beside=beside))
    assert "script" not in page.tags
    assert "2.25" in page.text[page.text.index(name) : page.text.index("Again")]
    assert len(page.links) == 5
    assert "RMS distance" in ParsedReport(gi.write_report(posterior, path, beside=beside)).text
    for invalid_beside in (
        [posterior],
        {"Small": np.ones(2)},
        {"This posterior": posterior},
        {"NaN": posterior.mean * np.nan},
    ):
        with pytest.raises(ValueError, match="beside"):
            gi.write_report(posterior, path, beside=invalid_beside)


def build_synthetic_posterior(shape, layout, measurement, *, make_chunks=None):
    fields = torch.randn(20, *shape, generator=torch.Generator().manual_seed(0))
    draws = FieldDraws(make_chunks, 0) if make_chunks else FieldDraws(lambda: iter([fields]))
    predictive_check = PredictiveCheck(measurement.nan_to_num(0.5), 0 * measurement, 1.0, True, ())
    return gi.Posterior(draws, measurement, Diagnostics(fit=predictive_check), layout)


def test_a_report_replaces_only_a_report_unless_overwrite_is_true(tmp_path):
    result = build_synthetic_posterior((3,), Layout(), torch.ones(2))
    path = tmp_path / "r.html"
    path.write_text("<!DOCTYPE html><p>Unrelated page on ganinverse")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        gi.write_report(result, path)
    assert "Unrelated" in path.read_text()
    gi.write_report(result, path, overwrite=True)
    assert "Second" in gi.write_report(result, path, title="Second").read_text()
    # The start of a report from an earlier release.
    path.write_text("<!DOCTYPE html>\n<style>\n#verdict.passed { border-color: #1b7837; }")
    assert "Third" in gi.write_report(result, path, title="Third").read_text()


def test_a_report_regenerates_independent_draws_only_for_their_interval(tmp_path):
    calls = []

    def make_chunks():
        calls.append(1)
        yield torch.arange(60.0).reshape(20, 3)

    result = build_synthetic_posterior((3,), Layout(), torch.ones(2), make_chunks=make_chunks)
    calls.clear()
    replace(result, draws=FieldDraws(make_chunks, 0)).interval()
    expected_call_count = len(calls) - 1
    calls.clear()
    gi.write_report(result, tmp_path / "r.html")
    assert len(calls) == expected_call_count


def test_missing_readings_are_counted_and_marked_at_their_sensors(tmp_path):
    sensors = torch.tensor([[0.25, 0.5], [0.75, 0.125], [0.5, 0.5]])
    layout = Layout(extent=(0.0, 1.0, 0.0, 1.0), sensors=sensors)
    result = build_synthetic_posterior((4, 4), layout, torch.tensor([1.0, torch.nan, 2.0]))
    assert (
        "Missing readings: 1 of 3"
        in ParsedReport(gi.write_report(result, tmp_path / "r.html")).text
    )
    measured, predicted, residual = report.plot_measurement(result).axes
    for axes in (measured, residual, report.plot_posterior(result).axes[0]):
        present, missing = (collection.get_offsets().tolist() for collection in axes.collections)
        assert (present, missing) == ([[0.25, 0.5], [0.5, 0.5]], [[0.75, 0.125]])
    assert len(predicted.collections[0].get_offsets()) == 3
    assert measured.collections[0].get_clim() == predicted.collections[0].get_clim() == (0.5, 2)


def test_field_panels_share_color_limits_that_span_their_values(posterior):
    figure = report.plot_posterior(posterior, truth=np.full((6, 9), 3.0), level=0.5)
    color_limits = {axes.get_title(): axes.images[0].get_clim() for axes in figure.axes}
    shared_titles = ("Truth", "Posterior mean", "MAP", "50% interval, lower", "50% interval, upper")
    assert {color_limits[title] for title in shared_titles} == {
        (float(posterior.interval(0.5)[0].min()), 3.0)
    }
    assert color_limits["Posterior std"] == (0, float(posterior.std.max()))


@pytest.mark.parametrize("shape", [(3,), (40,), (4, 5)])
def test_labels_are_not_parsed_as_mathtext(shape):
    # As mathtext, each of these would fail to parse.
    labels = {"field": "k $x_{$", "measurement": r"T $\oops$", "length": "$^$"}
    sensors = torch.eye(2) if len(shape) == 2 else None
    result = build_synthetic_posterior(
        shape, Layout(extent=(0.0, 1.0, 0.0, 1.0), sensors=sensors), torch.ones(2)
    )
    for figure, key in (
        (report.plot_posterior(result, labels=labels), "field"),
        (report.plot_draws(result, labels=labels), "field"),
        (report.plot_comparison(result, result, labels=labels), "field"),
        (report.plot_measurement(result, labels=labels), "measurement"),
    ):
        figure.draw_without_rendering()
        texts = [
            text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))
        ]
        assert labels[key] in texts
    assert ("x, $^$" in texts) == (sensors is not None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda posterior: report.plot_posterior([posterior]), "one Posterior, not a list"),
        (lambda posterior: report.plot_posterior(posterior, level=90), "between 0 and 1"),
        (
            lambda posterior: report.plot_posterior(posterior, labels={"feild": "k"}),
            "'field'.*not 'feild'",
        ),
        (lambda posterior: report.plot_measurement(posterior, labels="K"), "mapping"),
        (
            lambda posterior: report.plot_measurement(posterior, labels={"length": 1}),
            "must be text",
        ),
        (lambda posterior: report.plot_draws(posterior, draws=0), "at least 1"),
        (lambda posterior: report.plot_draws(posterior, draws=65), "at most 64"),
        (lambda posterior: report.plot_traces(posterior), "from MCMC"),
        (lambda posterior: report.plot_calibration(None), "from calibrate"),
        (lambda posterior: report.plot_comparison(posterior, posterior.mean), r"shape \(3,\)"),
        (
            lambda posterior: gi.write_report(posterior, "unused.html", notes=["y.csv"]),
            "notes must be",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(build_synthetic_posterior((3,), Layout(), torch.ones(2)))
