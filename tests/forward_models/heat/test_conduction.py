import copy
import gc
import multiprocessing
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import forward_models as fm
from forward_models.sparse.cpu import solver as cpu_solver
from forward_models.sparse.cpu import workspace

MIXED_BOUNDARIES = {
    "left": fm.FixedTemperature(lambda x, y: 1 + y),
    "right": fm.Convective(3.0, ambient=0.5),
    "top": fm.Flux(lambda x, y: 2 - x),
}


def sample_conductivities(*shape, contrast=10.0, seed=0):
    return torch.from_numpy(contrast ** np.random.default_rng(seed).random(shape))


def compute_value_and_gradient(model, fields):
    fields = fields.clone().requires_grad_()
    readings = model(fields)
    weights = sample_conductivities(*model.output_shape, seed=1).expand_as(readings)
    return readings.detach(), torch.autograd.grad(readings, fields, weights)[0]


def assert_close(actual, expected, tolerance=1e-11):
    expected = torch.as_tensor(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())


@pytest.fixture
def three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


def test_matches_aristoff_bangerth(reference_data):
    directory = reference_data / "aristoff_bangerth"
    sensors = np.loadtxt(directory / "sensors_xy.txt")
    model = fm.HeatConduction((33, 33), coefficient_shape=(8, 8), sensors=sensors)
    for case in range(10):
        blocks = np.loadtxt(directory / f"testing/input.{case}.txt").reshape(1, 8, 8)
        expected = np.loadtxt(directory / f"testing/output.{case}.z.txt").ravel()
        np.testing.assert_allclose(model(blocks)[0], expected, rtol=1e-9)


@pytest.mark.parametrize("boundary_kind", ["fixed", "mixed"])
def test_converges_at_second_order(boundary_kind):
    # u = sin(x) exp(y / 2) with k = 1 + x + y^2 on [0, 2] x [0, 1].
    def compute_solution(x, y):
        return np.sin(x) * np.exp(y / 2)

    def compute_conductivity(x, y):
        return 1 + x + y**2

    def compute_x_derivative(x, y):
        return np.cos(x) * np.exp(y / 2)

    boundaries = dict.fromkeys(
        ["left", "right", "bottom", "top"], fm.FixedTemperature(compute_solution)
    )
    if boundary_kind == "mixed":
        boundaries["left"] = fm.Flux(
            lambda x, y: -compute_conductivity(x, y) * compute_x_derivative(x, y)
        )
        boundaries["top"] = fm.Convective(
            4.0, lambda x, y: compute_solution(x, y) * (1 + compute_conductivity(x, y) / 8)
        )
    errors = []
    for cell_count in (8, 16, 32):
        shape = (cell_count + 1, 3 * cell_count // 2 + 1)
        x, y = np.meshgrid(np.linspace(0, 2, shape[1]), np.linspace(0, 1, shape[0]))
        source = (0.75 * compute_conductivity(x, y) - y) * compute_solution(
            x, y
        ) - compute_x_derivative(x, y)
        model = fm.HeatConduction(shape, source=source, length=(2, 1), boundaries=boundaries)
        errors.append(
            np.abs(
                model(compute_conductivity(x, y)[None])[0].numpy() - compute_solution(x, y)
            ).max()
        )
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 2, atol=0.1)


@pytest.mark.parametrize("blocks", [(3, 5), (1, 1), (11, 2)])
def test_blocks_that_split_cells_are_integrated_exactly(blocks):
    # Dense Gauss quadrature on a grid that refines both the cells and the blocks.
    shape = (5, 8)
    k = sample_conductivities(*blocks).numpy()
    axis_bases = []
    for node_count, block_count in zip(shape, blocks, strict=True):
        interval_count = (node_count - 1) * block_count
        t = (
            (np.arange(interval_count)[:, None] + 0.5 + np.array([-1, 1]) / 12**0.5)
            / interval_count
        ).ravel()
        offset = t[:, None] * (node_count - 1) - np.arange(1, node_count - 1)
        hats = np.maximum(1 - np.abs(offset), 0)
        axis_bases.append(
            (hats, -np.sign(offset) * (hats > 0) * (node_count - 1), (t * block_count).astype(int))
        )
    (hats_y, slopes_y, block_y), (hats_x, slopes_x, block_x) = axis_bases
    weight = k[np.ix_(block_y, block_x)].reshape(-1, 1)
    matrix = sum(g.T @ (weight * g) for g in (np.kron(hats_y, slopes_x), np.kron(slopes_y, hats_x)))
    expected = np.linalg.solve(matrix, 10 * np.kron(hats_y, hats_x).sum(axis=0))
    actual = fm.HeatConduction(shape, coefficient_shape=blocks)(k[None])
    assert_close(actual[0, 1:-1, 1:-1].flatten(), expected)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 19), {}),
        ((17, 6), {"boundaries": MIXED_BOUNDARIES, "length": (0.5, 2.0), "source": [1.0, -3.0]}),
        ((33, 33), {"coefficient_shape": (8, 8), "sensors": [[0.13, 0.71], [0.9, 0.35]]}),
        ((3, 3), {}),
        ((2, 9), {"boundaries": fm.Convective(500.0)}),
    ],
)
def test_gradient_matches_central_differences_at_high_contrast(shape, options):
    model = fm.HeatConduction(shape, **options)
    field = sample_conductivities(1, *model.input_shape, contrast=1e4)
    gradient = compute_value_and_gradient(model, field)[1] * field
    steps = 1e-4 * torch.eye(field.numel(), dtype=torch.float64).reshape(-1, *model.input_shape)
    differences = (model(field * steps.exp()) - model(field / steps.exp())) / 2e-4
    weights = sample_conductivities(*model.output_shape, seed=1)
    assert_close(gradient.flatten(), differences.flatten(1) @ weights.flatten(), 1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own, in forward mode.
def test_second_and_forward_derivatives_raise():
    model = fm.HeatConduction((5, 6))
    field = sample_conductivities(1, 5, 6)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.functional.hessian(lambda k: model(k).sum(), field)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        model(torch.autograd.forward_ad.make_dual(field, field))


def test_backward_can_be_repeated_after_other_solves():
    model = fm.HeatConduction((9, 12))
    fields = sample_conductivities(3, 9, 12).requires_grad_()
    total = model(fields).sum()
    (first,) = torch.autograd.grad(total, fields, retain_graph=True)
    compute_value_and_gradient(model, sample_conductivities(3, 9, 12, seed=5))
    assert torch.equal(torch.autograd.grad(total, fields, create_graph=True)[0], first)


def test_gradient_is_unchanged_without_cached_factors(monkeypatch):
    model = fm.HeatConduction((9, 12))
    fields = sample_conductivities(19, 9, 12)
    expected = compute_value_and_gradient(model, fields)[1]
    leaf = fields.clone().requires_grad_()
    readings = checkpoint(model, leaf, use_reentrant=False)
    (readings * sample_conductivities(9, 12, seed=1)).sum().backward()
    assert torch.equal(leaf.grad, expected)
    monkeypatch.setattr(cpu_solver, "MAX_RETAINED_FACTOR_BYTES", 0)
    assert torch.equal(compute_value_and_gradient(model, fields)[1], expected)


def test_memory_is_bounded_and_released(monkeypatch):
    model = fm.HeatConduction((28, 28))
    fields = sample_conductivities(8000, 28, 28).requires_grad_()
    compute_value_and_gradient(model, fields[:64].detach())
    monkeypatch.setattr(workspace, "MAX_POOL_BYTES", 0)
    monkeypatch.setattr(workspace, "_free_blocks", {})
    tracemalloc.start()
    try:
        with torch.no_grad():
            model(fields)
        assert tracemalloc.get_traced_memory()[1] < 2 * fields.nbytes
        readings = model(fields[:256])
        assert tracemalloc.get_traced_memory()[0] > 10 * readings.nbytes
        readings.sum().backward()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2 * readings.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("batch_size", [0, 1, 2, 4, 5, 8, 19])
def test_every_batch_size_gives_the_same_rows(batch_size):
    model = fm.HeatConduction((21, 14), boundaries=MIXED_BOUNDARIES)
    fields = sample_conductivities(24, 21, 14)
    results = (
        compute_value_and_gradient(model, fields[:batch_size]),
        compute_value_and_gradient(model, fields),
    )
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected[:batch_size], rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("invalid_value", [0.0, -1e-3, np.nan, np.inf])
@pytest.mark.parametrize("pixel", [(0, 0), (4, 5)])
def test_only_the_invalid_row_is_nan(invalid_value, pixel):
    model = fm.HeatConduction((9, 12))
    fields = sample_conductivities(6, 9, 12)
    expected = compute_value_and_gradient(model, fields)
    fields[2][pixel] = invalid_value
    is_valid = torch.arange(6) != 2
    for actual, expected_values in zip(
        compute_value_and_gradient(model, fields), expected, strict=True
    ):
        assert actual[2].isnan().all()
        assert torch.equal(actual[is_valid], expected_values[is_valid])
    model(fields.requires_grad_())[is_valid].sum().backward()
    assert not fields.grad[2].any()


def test_a_numerically_singular_row_is_nan():
    fields = torch.ones(3, 9, 9, dtype=torch.float64)
    fields[0, 3:6, 3:6] = 1e8
    fields[1, 3:6, 3:6] = 1e17
    fields[2] = 1e-320
    readings = fm.HeatConduction((9, 9))(fields)
    assert readings[0].isfinite().all()
    assert readings[1:].isnan().all()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_accuracy_does_not_depend_on_the_units(scale):
    model = fm.HeatConduction((20, 31))
    fields = sample_conductivities(2, 20, 31)
    readings, gradient = compute_value_and_gradient(model, fields)
    scaled_readings, scaled_gradient = compute_value_and_gradient(model, scale * fields)
    assert_close(scaled_readings * scale, readings, 1e-12)
    assert_close(scaled_gradient * scale**2, gradient, 1e-12)


def test_casting_the_model_leaves_the_solve_in_float64():
    model = fm.HeatConduction((12, 9), boundaries=MIXED_BOUNDARIES)
    fields = sample_conductivities(2, 12, 9).float()
    expected = model(fields.double())
    cast = copy.deepcopy(model).float()
    assert torch.equal(cast(fields.double()), expected)
    assert torch.equal(cast(fields), expected.float())
    assert cast(fields.bfloat16()).dtype == torch.bfloat16


def test_sensors_on_the_edge_are_read_and_one_outside_is_named():
    sensors = [(0, 0), (1, 1), (1, 0.3)]
    boundaries = fm.FixedTemperature(lambda x, y: 1 + x + 2 * y)
    model = fm.HeatConduction((6, 9), sensors=sensors, boundaries=boundaries)
    assert_close(model(sample_conductivities(1, 6, 9)), np.array([[1, 4, 2.6]]))
    with pytest.raises(ValueError, match=r"number 4 of 4\), \(1.2, 0.5\)"):
        fm.HeatConduction((6, 9), sensors=[*sensors, (1.2, 0.5)])


@pytest.mark.parametrize("blocks", [None, (3, 4)])
@pytest.mark.parametrize("sensors", [None, [[0.2, 0.9], [0.7, 0.15]]])
def test_upper_origin_flips_arrays_but_not_the_physics(blocks, sensors):
    source = sample_conductivities(8, 11)
    fields = sample_conductivities(2, *(blocks or (8, 11)), seed=2)
    options = {"boundaries": MIXED_BOUNDARIES, "sensors": sensors, "coefficient_shape": blocks}
    lower = fm.HeatConduction((8, 11), source=source, **options)(fields)
    model = fm.HeatConduction((8, 11), source=source.flip(0), origin="upper", **options)
    assert_close(model(fields.flip(1)), lower if sensors else lower.flip(1))


def test_a_layered_wall_has_its_analytic_profile():
    # 50 W/m^2 crosses 0.1 m at k = 2 and 0.1 m at k = 0.5, into air at 20 with h = 10.
    boundaries = {"left": fm.Flux(50), "right": fm.Convective(10, 20)}
    model = fm.HeatConduction(
        (4, 5),
        source=0,
        coefficient_shape=(1, 2),
        length=(0.2, 3.0),
        boundaries={**boundaries, "top": fm.Flux(), "bottom": fm.Flux()},
        sensors=[[0, 1], [0.1, 2], [0.2, 3]],
    )
    assert_close(model(np.array([[[2, 0.5]]])), np.array([[37.5, 35, 25]]))


def test_load_cases_equal_separate_models():
    sources = [1.0, sample_conductivities(7, 9), lambda x, y: x * y]
    temperatures = [0.0, 2.0, -1.0]
    fields = sample_conductivities(2, 7, 9)

    def compute_readings(source, temperature):
        boundaries = {**MIXED_BOUNDARIES, "bottom": fm.FixedTemperature(temperature)}
        return fm.HeatConduction((7, 9), source=source, boundaries=boundaries)(fields)

    expected = torch.stack(list(map(compute_readings, sources, temperatures, strict=True)), dim=1)
    assert_close(compute_readings(sources, temperatures), expected)
    assert_close(compute_readings(sources[1].tolist(), 2.0), expected[:, 1])
    assert_close(compute_readings(sources[1][None], 2.0), expected[:, 1:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (10**5, 10**5)}, "at most"),
        ({"shape": (2, 9)}, "nothing to solve"),
        ({"boundaries": fm.Flux(1.0)}, "singular"),
        ({"boundaries": {"north": fm.Flux()}}, "north"),
        ({"boundaries": {"left": 1.0}}, r"FixedTemperature\(1.0\)"),
        ({"boundaries": {"left": fm.Flux([1, 2, 3])}, "source": [1, 2]}, "same number"),
        ({"source": np.ones((7, 5))}, r"\(5, 7\).*\(7, 5\)"),
        ({"source": np.ones(7)}, r"\(5, 7\).*\(7,\)"),
        ({"source": np.nan}, "finite"),
        ({"source": []}, "load cases"),
        ({"source": "hot"}, "real numbers"),
        ({"length": (1, -1)}, "above zero"),
        ({"length": (1, 2, 3)}, "two as"),
        ({"sensors": [0.5, 0.5]}, r"\(m, 2\)"),
        ({"origin": "top"}, "lower"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fm.HeatConduction(**{"shape": (5, 7), **options})


def test_invalid_boundary_values_raise():
    with pytest.raises(ValueError, match="above zero"):
        fm.Convective(0.0)
    with pytest.raises(ValueError, match="function of"):
        fm.Flux(np.ones(5))
    with pytest.raises(ValueError, match="finite"):
        fm.FixedTemperature([0.0, np.inf])


def test_concurrent_callers_share_a_model(three_threads):
    model = fm.HeatConduction((48, 48))
    batches = [sample_conductivities(24, 48, 48, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as executor:
        results = list(
            executor.map(lambda fields: compute_value_and_gradient(model, fields), batches)
        )
    torch.set_num_threads(1)
    for fields, result in zip(batches, results, strict=True):
        torch.testing.assert_close(
            result, compute_value_and_gradient(model, fields), rtol=0, atol=0
        )


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_solve(three_threads):
    model = fm.HeatConduction((48, 48))
    fields = sample_conductivities(24, 48, 48)
    expected = model(fields).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model(fields).numpy(), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
