import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import ganinverse as gi
from ganinverse.training.split import split_examples

SIDE = 24


def make_texture(shape, is_binary):
    values = gaussian_filter(np.random.default_rng(0).normal(size=shape), 1.5)
    return (values > 0).astype(np.float32) if is_binary else values.astype(np.float32)


def find_patch_corners(shape, patch_count):
    """``(axis_count, patch_count)`` corners of the patches of `gi.fields.patches` with seed 0."""
    indices = np.arange(np.prod(shape)).reshape(shape)
    corners = gi.fields.patches(patch_count, (SIDE, SIDE), image=indices, seed=0)[:, 0, 0]
    return np.array(np.unravel_index(corners.long().numpy(), shape))


def compute_offsets(corners, training, validation):
    return np.abs(corners[:, validation.numpy(), None] - corners[:, None, training.numpy()])


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_validation_patches_share_little_area_with_training_patches(is_binary, is_shuffled):
    shape = (120, 300)
    patch_count = 1500
    patches = gi.fields.patches(
        patch_count, (SIDE, SIDE), image=make_texture(shape, is_binary), seed=0
    )
    corners = find_patch_corners(shape, patch_count)
    if is_shuffled:
        order = np.random.default_rng(0).permutation(patch_count)
        rotated = [patch.rot90(index % 4) for index, patch in enumerate(patches[order])]
        patches = torch.stack(rotated)
        corners = corners[:, order]
    if is_shuffled and not is_binary:
        patches = (patches - patches.mean((1, 2), keepdim=True)) / patches.std((1, 2), keepdim=True)
    training, validation = split_examples(patches)
    areas = (1 - compute_offsets(corners, training, validation) / SIDE).clip(min=0).prod(0)
    assert len(validation) == 150 and len(training) > 0.6 * patch_count
    assert areas.max() < 0.5 and np.median(areas.max(1)) < 0.15


def test_validation_patches_of_a_volume_are_far_from_adjacent_slices():
    shape = (200, 60, 60)
    patch_count = 2000
    patches = gi.fields.patches(patch_count, (SIDE, SIDE), image=make_texture(shape, True), seed=0)
    training, validation = split_examples(patches)
    offsets = compute_offsets(find_patch_corners(shape, patch_count), training, validation)
    assert offsets[0].min() >= 3 and len(training) > 0.7 * patch_count


def test_shifted_and_flipped_copies_stay_on_one_side():
    textures = torch.from_numpy(make_texture((300, 16, 16), is_binary=False))
    originals = torch.nn.functional.pad(textures, (4, 4, 4, 4))
    copies = torch.cat([originals, originals.roll((2, -3), (1, 2)), originals.flip(2)])
    training, validation = split_examples(copies)
    assert not torch.isin(validation % 300, training % 300).any()
    assert len(validation) == 90 and len(training) == 810


@pytest.mark.parametrize(
    "examples",
    [
        gi.fields.rectangles(3000, seed=0),
        gi.fields.inclusions(3000, (32, 32), radius=0.2, conductivity=5, seed=0),
    ],
    ids=["rectangles", "equal discs"],
)
def test_independent_examples_that_coincide_are_all_used(examples):
    training, validation = split_examples(examples)
    assert (len(training), len(validation)) == (2700, 300)
    assert (validation.diff() == 1).sum() == 290  # Ten runs, as for examples without copies.


def test_the_validation_set_covers_every_class_of_a_sorted_list():
    labels = torch.arange(1000) // 100
    noise = torch.randn(1000, 50, generator=torch.Generator().manual_seed(0))
    training, validation = split_examples(noise + labels[:, None] / 10)
    assert labels[validation].unique().tolist() == list(range(10))
    assert not set(training.tolist()) & set(validation.tolist())


def test_no_validation_slice_is_correlated_with_a_training_slice():
    noise = torch.randn(1007, 200, generator=torch.Generator().manual_seed(0))
    training, validation = split_examples(noise.unfold(0, 8, 1).mean(2))
    assert (training[:, None] - validation).abs().min() >= 4
    assert len(training) > 700
