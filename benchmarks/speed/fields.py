"""Example fields with their default settings, against other tools for the same distributions."""

from functools import partial

import numpy as np

from ganinverse import fields

from .trial import Run, Trial

RESOLUTION = 64


def _generate_image() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2, (2000, 2000), dtype=np.uint8)


def _build_disc_peer(field_count: int) -> Run:
    from skimage.draw import disk

    def generate_fields() -> np.ndarray:
        rng = np.random.default_rng(0)
        images = np.ones((field_count, RESOLUTION, RESOLUTION), np.float32)
        centers = rng.uniform(0, RESOLUTION - 1, (field_count, 2))
        radii = rng.uniform(0.05, 0.3, field_count)
        values = rng.uniform(2, 10, field_count)
        for image, center, radius, value in zip(images, centers, radii, values, strict=True):
            image[disk(center, radius * (RESOLUTION - 1), shape=image.shape)] = value
        return images

    return generate_fields


def _build_filter_peer(field_count: int) -> Run:
    """White noise under a Gaussian filter has the squared-exponential covariance."""
    from scipy.ndimage import gaussian_filter1d

    filter_std = 0.2 * (RESOLUTION - 1) / 2**0.5
    margin = round(3 * filter_std)
    smooth = partial(gaussian_filter1d, sigma=filter_std, radius=margin)

    def generate_fields() -> np.ndarray:
        shape = (field_count, RESOLUTION + 2 * margin, RESOLUTION + 2 * margin)
        noise = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        rows = smooth(noise, axis=2)[..., margin:-margin]
        return smooth(rows, axis=1)[:, margin:-margin] * (2 * np.pi**0.5 * filter_std)

    return generate_fields


def _build_patch_peer(field_count: int) -> Run:
    from sklearn.feature_extraction.image import extract_patches_2d

    extract_patches = partial(
        extract_patches_2d,
        _generate_image(),
        (RESOLUTION, RESOLUTION),
        max_patches=field_count,
        random_state=0,
    )
    return lambda: extract_patches().astype(np.float32)


PEERS = {
    "inclusions": {"scikit-image `disk`": _build_disc_peer},
    "gaussian_random_fields": {"SciPy `gaussian_filter`": _build_filter_peer},
    "patches": {"scikit-learn": _build_patch_peer},
}


def prepare_generator(field_count: int, *, name: str) -> Trial:
    options = (
        {"shape": (RESOLUTION, RESOLUTION), "image": _generate_image()} if name == "patches" else {}
    )
    peers = {peer: partial(build, field_count) for peer, build in PEERS.get(name, {}).items()}
    return Trial(partial(getattr(fields, name), field_count, seed=0, **options), peers)
