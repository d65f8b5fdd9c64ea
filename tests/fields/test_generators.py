from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data, measure

from ganinverse import fields
from ganinverse.fields import microstructure

IMAGE = np.random.default_rng(0).random((90, 70))
GENERATORS = [
    fields.inclusions,
    fields.rectangles,
    fields.cahn_hilliard,
    fields.shepp_logan,
    fields.gaussian_random_fields,
    partial(fields.gaussian_random_fields, smoothness=1.5),
    partial(fields.patches, image=IMAGE),
]


@pytest.mark.parametrize("generate", GENERATORS)
@pytest.mark.parametrize("shape", [(28, 28), (17, 40), (2, 3)])
def test_shape_dtype_and_seeding(generate, shape):
    state = torch.get_rng_state()
    batch = generate(3, shape, seed=1)
    assert batch.shape == (3, *shape)
    assert batch.dtype == torch.float32
    assert batch.isfinite().all()
    assert generate(0, shape, seed=1).shape == (0, *shape)
    assert torch.equal(batch, generate(3, shape, seed=1))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("generate", GENERATORS)
def test_fields_differ_within_and_between_calls(generate):
    batches = [generate(4, (28, 28), seed=seed) for seed in (0, 1, None, None)]
    assert len(torch.stack(batches).unique(dim=0)) == 4
    assert len(batches[0].unique(dim=0)) == 4


@pytest.mark.parametrize("generate", GENERATORS)
@pytest.mark.parametrize(
    "overrides",
    [{"n": -1}, {"n": 2.5}, {"n": 10**9}, {"shape": 8}, {"shape": (8, 0)}, {"seed": -1}],
)
def test_invalid_sizes_and_seeds_are_refused(generate, overrides):
    with pytest.raises(ValueError, match=rf"\b{next(iter(overrides))}(=| must)"):
        generate(**{"n": 2, "shape": (8, 8), **overrides})


@pytest.mark.parametrize(
    ("generate", "overrides"),
    [
        (fields.inclusions, {"radius": (0.3, 0.1)}),
        (fields.inclusions, {"discs": 1.5}),
        (fields.inclusions, {"margin": 0.6}),
        (fields.cahn_hilliard, {"stripe_width": 1e-6}),
        (fields.cahn_hilliard, {"conductivity": 5}),
        (fields.shepp_logan, {"shift": 8}),
        (fields.gaussian_random_fields, {"length": 0}),
        (fields.gaussian_random_fields, {"std": np.nan}),
        (fields.patches, {"image": "rock.png"}),
        (fields.patches, {"image": np.zeros((70, 70, 3))}),
        (fields.patches, {"image": np.zeros((64, 64))}),
        (fields.patches, {"image": np.full((70, 70), np.nan)}),
    ],
)
def test_invalid_options_are_named(generate, overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        generate(2, **overrides)


@pytest.mark.parametrize(
    "generate", [partial(fields.inclusions, discs=(1, 3)), fields.cahn_hilliard]
)
def test_a_seed_gives_the_same_nodal_fields_on_a_finer_grid(generate):
    coarse = generate(20, (33, 17), seed=0)
    fine = generate(20, (129, 65), seed=0)
    torch.testing.assert_close(fine[:, ::4, ::4], coarse, rtol=0, atol=0.01)


def test_a_seed_gives_the_same_phantoms_on_a_finer_grid():
    coarse, fine = (fields.shepp_logan(5, (side, side), seed=0) for side in (64, 256))
    assert (torch.nn.functional.avg_pool2d(fine, 4) - coarse).norm() < 0.03 * coarse.norm()


def test_inclusions_follow_their_ranges():
    options = {"radius": (0.1, 0.2), "conductivity": (3, 5), "background": 2, "margin": 0.25}
    batch = fields.inclusions(300, (101, 101), seed=0, **options)
    is_inside = (batch != 2).float()
    x = torch.linspace(0, 1, 101)
    area = is_inside.sum((1, 2))
    for values, low, high in [
        ((area / 100**2 / np.pi).sqrt(), 0.1, 0.2),
        (batch.amax((1, 2)), 3, 5),
        (is_inside.sum(1) @ x / area, 0.25, 0.75),
        (is_inside.sum(2) @ x / area, 0.25, 0.75),
    ]:
        assert values.min() == pytest.approx(low, abs=0.03 * (high - low))
        assert values.max() == pytest.approx(high, abs=0.03 * (high - low))
    multiple_discs = fields.inclusions(100, discs=(0, 2), seed=0)
    assert {len(field.unique()) - 1 for field in multiple_discs} == {0, 1, 2}


def test_rectangles_are_drawn_from_the_enumerated_list():
    enumerated = fields.all_rectangles()
    expected_fields = {field.numpy().tobytes() for field in enumerated}
    sampled_fields = {field.numpy().tobytes() for field in fields.rectangles(10_000, seed=0)}
    assert len(enumerated) == len(expected_fields) == 2401
    assert sampled_fields <= expected_fields
    assert len(sampled_fields) > 2330
    for field, (first, last) in ((enumerated[0], (5, 16)), (enumerated[-1], (11, 22))):
        expected = torch.zeros(28, 28)
        expected[first : last + 1, first : last + 1] = torch.linspace(2, 4, last - first + 1)
        torch.testing.assert_close(field, expected)


def test_the_unperturbed_phantom_is_the_standard_one():
    phantom = fields.shepp_logan(1, (400, 400), jitter=0, shift=0, rotation_deg=0)[0].numpy()
    # scikit-image's image is not antialiased, so only pixels away from an edge can be compared.
    expected = data.shepp_logan_phantom()
    is_flat = ndimage.morphological_gradient(expected, size=5) == 0
    assert is_flat.mean() > 0.85
    np.testing.assert_allclose(phantom[is_flat], expected[is_flat], atol=0.005)


def test_phantoms_have_the_stated_maximum_shift_and_rotation():
    batch = fields.shepp_logan(100, (160, 128), seed=0)
    assert 0 <= batch.min() <= batch.max() <= 1
    filled = [ndimage.binary_fill_holes(field.numpy() > 0.1) for field in batch]
    heads = [measure.regionprops(head.astype(int))[0] for head in filled]
    assert 7 < max(abs(head.centroid[1] - 63.5) for head in heads) < 8.5
    assert 17 < max(abs(np.rad2deg(head.orientation)) for head in heads) < 23


@pytest.mark.parametrize("mean", [0.0, -0.4])
def test_cahn_hilliard_conserves_mass_and_reduces_its_energy(mean):
    initial_phase = torch.from_numpy(
        mean + np.random.default_rng(0).uniform(-0.5, 0.5, (3, 48, 80))
    )
    trajectory = torch.stack(
        [initial_phase, *islice(microstructure.integrate_cahn_hilliard(initial_phase), 60)]
    ).numpy()
    ky, kx = (2 * np.pi * np.fft.fftfreq(side, microstructure.GRID_SPACING) for side in (48, 80))
    gradient_energy = (ky[:, None] ** 2 + kx**2) * np.abs(
        np.fft.fft2(trajectory, norm="ortho")
    ) ** 2
    energy = ((trajectory**2 - 1) ** 2 / 4 + gradient_energy / 2).mean((2, 3))
    assert np.ptp(trajectory.mean((2, 3)), axis=0).max() < 1e-13
    assert (np.diff(energy, axis=0) < 0).all()
    assert (energy[-1] < 0.8 * (mean**2 - 1) ** 2 / 4).all()


@pytest.mark.parametrize("width", [0.1, 0.05])
def test_microstructures_have_two_equal_phases_of_the_stated_width(width):
    batch = fields.cahn_hilliard(8, (128, 128), stripe_width=width, seed=0)
    assert 1 <= batch.min() < 1.5 < 99.5 < batch.max() <= 100
    assert ((batch < 11) | (batch > 90)).float().mean() > 0.85
    assert (batch > 50.5).float().mean() == pytest.approx(0.5, abs=0.01)
    # A line at a random angle crosses stripes of width w at the rate 2 / (pi w).
    crossings = (batch > 50.5).diff(dim=2).sum(2).float().mean()
    assert 2 / (np.pi * crossings) == pytest.approx(width, rel=0.1)


@pytest.mark.parametrize(
    ("smoothness", "correlation"),
    [
        (None, lambda r: np.exp(-(r**2) / 2)),
        (0.5, lambda r: np.exp(-r)),
        (1.5, lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
    ],
)
def test_gaussian_fields_have_the_stated_covariance(smoothness, correlation):
    batch = fields.gaussian_random_fields(
        20_000, (5, 7), length=0.5, smoothness=smoothness, mean=3, std=2, seed=0
    )
    nodes = (np.linspace(0, 1, 7) + 1j * np.linspace(0, 1, 5)[:, None]).ravel()
    expected = correlation(np.abs(nodes - nodes[:, None]) / 0.5)
    np.testing.assert_allclose(batch.flatten(1).T.cov() / 4, expected, atol=0.04)
    np.testing.assert_allclose(batch.mean(0), 3, atol=0.06)


@pytest.mark.parametrize("image_shape", [(200, 300), (60, 70, 50)])
def test_patches_are_distinct_windows_in_spatial_order(image_shape):
    image = np.arange(np.prod(image_shape)).reshape(image_shape)
    batch = fields.patches(1000, (6, 9), image=image, seed=0).long().numpy()
    corners = np.array(np.unravel_index(batch[:, 0, 0], image_shape)).T
    assert (
        batch - batch[:, :1, :1] == image_shape[-1] * np.arange(6)[:, None] + np.arange(9)
    ).all()
    assert len(np.unique(corners, axis=0)) == 1000
    distance = np.linalg.norm(corners[:, None] - corners, axis=2)
    assert distance.diagonal(1).mean() < 0.2 * distance.mean()
    first, second = np.nonzero(distance < 3)
    assert np.abs(first - second).max() < 250  # Two layers of the path through the volume.


def test_patches_scale_by_the_whole_image():
    image = np.array([[0, 255, 255], [255, 255, 255]], dtype=np.uint8)
    batch = fields.patches(2, (2, 2), image=image, values=(10, 1), seed=0)
    assert batch.flatten().tolist() == [10, 1, 1, 1, 1, 1, 1, 1]
