import tracemalloc
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from skimage import io, transform

import forward_models as fm
from forward_models.ct import projector
from ganinverse import fields

# Density, semi-axes, center and rotation, in pixels of a 96x120 image. The phantom is asymmetric.
ELLIPSES = [(1.0, 46, 35, 4, -3, 0.3), (-0.6, 12, 20, -17, 6, -0.5), (0.8, 8, 6, 26, 14, 1.0)]
SHAPE = (96, 120)
FAN_ARGUMENTS = {
    "detectors": 230,
    "pixel_size": 0.5,
    "detector_size": 0.7,
    "source_origin": 90.0,
    "source_detector": 150.0,
}


def draw_ellipses(oversampling=4):
    height, width = SHAPE
    x = (np.arange(width * oversampling) + 0.5) / oversampling - width / 2
    y = height / 2 - (np.arange(height * oversampling)[:, None] + 0.5) / oversampling
    image = 0
    for density, a, b, x0, y0, rotation in ELLIPSES:
        z = (x - x0 + 1j * (y - y0)) * np.exp(-1j * rotation)
        image = image + density * ((z.real / a) ** 2 + (z.imag / b) ** 2 <= 1)
    return torch.from_numpy(image.reshape(height, oversampling, width, oversampling).mean((1, 3)))


def integrate_ellipses(point, direction):
    """Exact integrals of the ellipses along lines; points and directions are complex numbers."""
    total = 0
    for density, a, b, x0, y0, rotation in ELLIPSES:
        p, d = (
            z * np.exp(-1j * rotation) for z in (point - x0 - 1j * y0, direction / abs(direction))
        )
        p, d = (z.real / a + 1j * z.imag / b for z in (p, d))
        center_distance = (p * d.conj()).imag / abs(d)
        total = total + density * 2 * np.sqrt((1 - center_distance**2).clip(0)) / abs(d)
    return torch.from_numpy(total)


def build_parallel_scan(angles, offset=0.0):
    model = fm.Radon(SHAPE, angles_deg=angles, center_offset=offset)
    bins = model.output_shape[1]
    normal = np.exp(1j * np.deg2rad(angles))[:, None]
    return model, integrate_ellipses(
        normal * (np.arange(bins) - (bins - 1) / 2 - offset), 1j * normal
    )


def build_fan_scan(angles, offset=0.0):
    model = fm.FanBeam(SHAPE, angles_deg=angles, center_offset=offset, **FAN_ARGUMENTS)
    rotation = np.exp(1j * np.deg2rad(angles))[:, None]
    source = -90j * rotation
    bins = (60j + 0.7 * (np.arange(230) - 114.5 - offset)) * rotation
    return model, 0.5 * integrate_ellipses(source / 0.5, bins - source)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("build_scan", [build_parallel_scan, build_fan_scan])
@pytest.mark.parametrize("offset", [0.0, -3.3])
def test_projection_matches_the_analytic_sinogram(build_scan, offset):
    model, exact = build_scan(np.arange(-45, 400, 7.5), offset)
    assert compute_relative_error(model(draw_ellipses()[None])[0], exact) < 0.008


def test_radon_matches_scikit_image():
    # An odd size puts scikit-image's axis, at pixel size // 2, in the middle.
    image = fields.shepp_logan(1, (129, 129), shift=0.02, seed=0).double()
    angles = np.arange(0, 180, 3.0)
    expected = torch.from_numpy(transform.radon(image[0].numpy(), angles, preserve_range=True).T)
    assert (
        compute_relative_error(
            fm.Radon((129, 129), angles_deg=angles, detectors=129)(image)[0], expected
        )
        < 0.008
    )


def test_views_along_the_axes_are_sums():
    image = torch.rand(1, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    views = fm.Radon((8, 8), angles_deg=[0, 90, 180, 270], detectors=8)(image)[0]
    columns, rows = image[0].sum(0), image[0].sum(1)
    expected = torch.stack([columns, rows.flip(0), columns.flip(0), rows])
    torch.testing.assert_close(views, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("size", [32, 33])
@pytest.mark.parametrize(("detectors", "offset"), [(None, 0), (40, 0), (41, 0), (40, 2.5)])
def test_a_centered_disc_projects_onto_the_axis(size, detectors, offset):
    x = torch.arange(size).double() - (size - 1) / 2
    disc = (x**2 + x[:, None] ** 2 <= 100).double()
    angles = np.arange(0, 360, 7)
    model = fm.Radon((size, size), angles_deg=angles, detectors=detectors, center_offset=offset)
    views = model(disc[None])[0]
    bins = torch.arange(views.shape[1]).double()
    assert (views @ bins / views.sum(1) - bins.mean() - offset).abs().max() < 1e-10


@pytest.mark.parametrize("corner", [(0, 0), (0, 39), (23, 0), (23, 39)])
@pytest.mark.parametrize("offset", [0, 6.5])
@pytest.mark.parametrize("angles", [np.arange(360), [31], 31.0])
def test_a_corner_is_in_every_view(corner, offset, angles):
    image = torch.zeros(24, 40, dtype=torch.float64)
    image[corner] = 1
    views = fm.Radon((24, 40), angles_deg=angles, center_offset=offset)(image[None])[0]
    bins = torch.arange(views.shape[1]).double()
    angles_rad = np.deg2rad(np.atleast_1d(angles))
    expected_position = (corner[1] - 19.5) * np.cos(angles_rad) + (11.5 - corner[0]) * np.sin(
        angles_rad
    )
    assert views.sum(1).min() > 0.8
    np.testing.assert_allclose(
        views @ bins / views.sum(1) - bins.mean() - offset, expected_position, atol=0.3
    )


@pytest.mark.parametrize("scanner", [fm.Radon, partial(fm.FanBeam, **FAN_ARGUMENTS)])
@pytest.mark.parametrize(
    "angles",
    [
        np.linspace(0, np.pi, 30),
        np.linspace(0, 3.14, 60, endpoint=False),
        np.linspace(np.pi, -np.pi, 30),
        np.linspace(np.pi / 2, 5 * np.pi / 2, 30),
        np.linspace(0, 4 * np.pi, 30, dtype=np.float32),
        np.linspace(1, 1 + 6 * np.pi, 30, endpoint=False),
    ],
)
def test_radians_raise_unless_a_narrow_scan_is_allowed(scanner, angles):
    with pytest.raises(ValueError, match=r"radians.*rad2deg.*allow_narrow_scan=True"):
        scanner((16, 16), angles_deg=angles)
    model = scanner((16, 16), angles_deg=angles, allow_narrow_scan=True)
    np.testing.assert_allclose(model.angles_deg, angles, rtol=1e-12)


@pytest.mark.parametrize(
    "angles", [np.arange(0, 360, 5), np.linspace(-7.5, 7.5, 15), np.arange(88, 93), np.arange(23)]
)
def test_degrees_are_not_mistaken_for_radians(angles):
    np.testing.assert_allclose(fm.Radon((8, 8), angles_deg=angles).angles_deg, angles, rtol=1e-12)


def test_a_narrow_detector_warns():
    with pytest.warns(UserWarning, match="cropped"):
        fm.Radon((24, 40), angles_deg=[0, 90], detectors=24)
    with warnings.catch_warnings(action="error"):
        fm.Radon((16, 16), angles_deg=[0])
        fm.Radon((16, 16), angles_deg=np.arange(30), detectors=16)


@pytest.mark.parametrize("seed", range(20))
def test_every_ray_stays_inside_the_padded_image(seed):
    # The kernels check no bounds, so their memory safety depends on this.
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 12, 2))
    angles = np.concatenate([np.arange(0, 361, 45), rng.uniform(-400, 400, 9), [1e-13]])
    offset = rng.choice([0, 0.5, 1e-15, 3.7, 1e9])
    radius = np.hypot(*shape) / 2
    lengths = {"source_origin": radius * 1.001, "source_detector": radius * 2}
    scan_arguments = {"angles_deg": angles, "detectors": 41, "center_offset": offset}
    for model in (
        fm.Radon(shape, **scan_arguments),
        fm.FanBeam(shape, pixel_size=1, detector_size=3, **lengths, **scan_arguments),
    ):
        for group, line_size in zip(model._projector._ray_groups, shape[::-1], strict=True):
            rays = group.rays
            last_position = (
                rays["position"] + (rays["stop_line"] - 1 - rays["start_line"]) * rays["slope"]
            )
            end_pixels = (
                np.concatenate([rays["position"], last_position]) // projector.FIXED_POINT_ONE
            )
            assert ((end_pixels >= 0) & (end_pixels <= line_size)).all()
            assert ((rays["start_line"] >= 1) & (rays["stop_line"] <= group.line_count + 1)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch_size", [3, 19, 35])
def test_lanes_bands_and_threads_do_not_change_results(dtype, batch_size, monkeypatch):
    model, _ = build_fan_scan(np.arange(0, 360, 15.0))
    images = torch.rand(batch_size, *SHAPE, dtype=dtype, generator=torch.Generator().manual_seed(0))
    sinograms = torch.cat([model(image[None]) for image in images])
    expected = [
        torch.stack([operator(y) for y in sinograms]) for operator in (model.adjoint, model.fbp)
    ]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(projector, "BAND_BYTES", 1)
    torch.testing.assert_close(model(images), sinograms, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close([model.adjoint(sinograms), model.fbp(sinograms)], expected)
    products = (sinograms.double() ** 2).sum(), (images.double() * expected[0]).sum()
    torch.testing.assert_close(*products, rtol=100 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("is_fan_beam", [False, True])
def test_a_full_size_scan_needs_little_memory(is_fan_beam):
    scan_arguments = {"angles_deg": np.arange(720) / 2, "detectors": 725}
    lengths = {"pixel_size": 1, "detector_size": 2, "source_origin": 2000, "source_detector": 4000}
    fm.Radon((8, 8), angles_deg=[0, 90]).adjoint(torch.ones(2, 12))  # Compiling is not counted.
    tracemalloc.start()
    try:
        model = (
            fm.FanBeam((512, 512), **lengths, **scan_arguments)
            if is_fan_beam
            else fm.Radon((512, 512), **scan_arguments)
        )
        assert model.adjoint(model(torch.ones(1, 512, 512))).min() > 0
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


UNEVEN_ANGLES = np.concatenate([np.arange(0, 70, 0.25), np.arange(70, 180, 1.5)])
SHUFFLED_ANGLES = np.random.default_rng(0).permutation(
    np.concatenate([UNEVEN_ANGLES, UNEVEN_ANGLES[::2] + 180.1])
)


@pytest.mark.parametrize(
    ("build_scan", "angles", "offset"),
    [
        (build_parallel_scan, np.arange(180.0), 0),
        (build_parallel_scan, np.arange(0, 360.5, 1.0), 4.3),
        (build_parallel_scan, np.arange(-100, 150.0), 0),
        (build_parallel_scan, SHUFFLED_ANGLES, 0),
        (build_fan_scan, np.arange(360.0), 0),
        (build_fan_scan, np.concatenate([UNEVEN_ANGLES, np.arange(180.0, 360)]), 4.3),
        (build_fan_scan, np.arange(250.0, 490), 0),  # Half a turn plus the fan.
    ],
)
def test_fbp_recovers_the_image_from_exact_data(build_scan, angles, offset):
    model, sinogram = build_scan(angles, offset)
    image = draw_ellipses()
    result = model.fbp(sinogram)
    assert compute_relative_error(result, image) < 0.045
    assert abs(result[50:70, 65:80].mean() - 1) < 0.003
    assert abs(result[:8, :8].mean()) < 0.005


OFFSET_SCANNERS = {
    "parallel": fm.Radon,
    "fan": partial(
        fm.FanBeam, pixel_size=1, detector_size=2, source_origin=100, source_detector=200
    ),
}
FULL_TURN = np.arange(360.0)
UNEVEN_FULL_TURN = np.concatenate([np.arange(0, 140, 0.4), np.arange(140, 360, 1.3)])


@pytest.mark.parametrize("scanner", OFFSET_SCANNERS)
@pytest.mark.parametrize(
    ("angles", "offset"),
    [
        *((FULL_TURN, offset) for offset in (-26, 26, -12.3, 7.7, 31.2, -34.5, 0.4)),
        (UNEVEN_FULL_TURN, -26),
        (np.linspace(-360, 360, 361), 20),
        (np.arange(0, 360, 360 / 181), -26),
        (np.arange(270.0), 4),  # The disc fits on the shorter side, but reaches the taper.
        (np.arange(230.0), -4),
    ],
)
def test_fbp_recovers_a_disc_from_an_offset_detector(scanner, angles, offset):
    radius = np.hypot(*(np.indices((64, 64)) - 31.5))
    model = OFFSET_SCANNERS[scanner](
        (64, 64), angles_deg=angles, detectors=70, center_offset=offset
    )
    image = model.fbp(model((radius[None] <= 28).astype(float)))[0].numpy()
    assert np.abs(image[radius < 24] - 1).max() < 0.15
    assert abs(image[radius < 24].mean() - 1) < 0.01


@pytest.mark.parametrize("side", [-1, 1])
def test_fbp_recovers_an_asymmetric_image_from_an_offset_detector(side):
    for model, sinogram in (build_parallel_scan(FULL_TURN), build_fan_scan(FULL_TURN)):
        # Dropping bins from one side moves the detector's middle away from the axis.
        bin_count = sinogram.shape[1]
        dropped_count = bin_count // 2 - 12
        bins = slice(dropped_count, None) if side < 0 else slice(-dropped_count)
        arguments = model.arguments | {
            "detectors": bin_count - dropped_count,
            "center_offset": side * dropped_count / 2,
        }
        with warnings.catch_warnings(action="error"):  # A full turn covers the image.
            assert (
                compute_relative_error(
                    type(model)(**arguments).fbp(sinogram[:, bins]), draw_ellipses()
                )
                < 0.045
            )


def test_limited_angle_reconstructions_add_up_to_the_full_one():
    parts = [build_parallel_scan(np.arange(*span, 1.0)) for span in ((0, 50), (50, 180), (0, 180))]
    first, second, full = (model.fbp(sinogram) for model, sinogram in parts)
    torch.testing.assert_close(first + second, full)


def test_limited_angle_fbp_of_a_narrow_fan_is_that_of_a_parallel_beam():
    angles = np.arange(20, 110.0)
    radon, sinogram = build_parallel_scan(angles)
    lengths = {"pixel_size": 1, "detector_size": 1, "source_origin": 1e7, "source_detector": 1e7}
    fan = fm.FanBeam(SHAPE, angles_deg=angles, detectors=radon.output_shape[1], **lengths)
    assert compute_relative_error(fan.fbp(sinogram), radon.fbp(sinogram)) < 1e-3


def test_fbp_leaves_the_corners_empty_when_the_detector_is_only_as_wide_as_the_image():
    image = fields.shepp_logan(1, (64, 64), shift=0, seed=0)
    model = fm.Radon((64, 64), angles_deg=np.arange(180), detectors=64)
    assert model.fbp(model(image))[0, :5, :5].mean().abs() < 0.003


def test_fbp_windows_reduce_noise_in_order():
    model = fm.Radon((32, 32), angles_deg=np.arange(0, 180, 4))
    noise = np.random.default_rng(0).normal(size=model.output_shape)
    ramp, shepp_logan, hann = (
        model.fbp(noise, window=w).std() for w in ("ramp", "shepp-logan", "hann")
    )
    assert ramp > 1.1 * shepp_logan > 1.5 * hann
    assert model.fbp(torch.zeros(0, *model.output_shape)).shape == (0, 32, 32)
    with pytest.raises(ValueError, match="hann"):
        model.fbp(noise, window="hanning")
    with pytest.raises(ValueError, match=r"\(45, 46\).*\(46, 45\)"):
        model.fbp(noise.T)


@pytest.mark.parametrize("level", range(1, 8))
def test_fan_beam_matches_the_measured_helsinki_scans(reference_data, level):
    stem = reference_data / "htc2022" / "test" / f"htc2022_0{level}a"
    scan_data = np.load(f"{stem}_limited.npz")
    disc = torch.from_numpy(io.imread(f"{stem}_recon_fbp_seg.png") > 0).double()
    model = fm.FanBeam(
        (512, 512),
        angles_deg=scan_data["angles_deg"],
        detectors=560,
        pixel_size=0.1483223173,
        detector_size=0.2,
        source_origin=410.66,
        source_detector=553.74,
    )
    path_lengths = model(disc[None]).flatten()
    measured = torch.from_numpy(scan_data["sinogram"]).double()
    powers = torch.stack([path_lengths, path_lengths**2], dim=1)
    coefficients = torch.linalg.lstsq(powers, measured.flatten()).solution
    assert compute_relative_error(powers @ coefficients, measured.flatten()) < 0.015
    assert coefficients[0] == pytest.approx(0.045, rel=0.15)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shape": (64,)}, "two whole numbers"),
        ({"shape": (2, 5000)}, "4,096"),
        ({"angles_deg": []}, "one finite angle"),
        ({"angles_deg": [0, np.nan]}, "1 NaN"),
        ({"angles_deg": "0, 90"}, "numbers"),
        ({"angles_deg": np.arange(10**6)}, "rays"),
        ({"detectors": 0}, "detectors"),
        ({"pixel_size": -1}, "pixel_size"),
        ({"source_origin": 0.09}, "one unit"),
        ({"source_detector": 60}, "from the source"),
        ({"center_offset": np.inf}, "center_offset"),
    ],
)
def test_invalid_geometry_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        fm.FanBeam(**{"shape": SHAPE, "angles_deg": [0, 90], **FAN_ARGUMENTS, **overrides})
