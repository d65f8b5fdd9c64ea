import pytest
import torch

from ganinverse.geometry import FieldSpec


@pytest.mark.parametrize(
    ("shape", "expected_shape", "is_grid", "is_image"),
    [
        ((5,), (2, 5), False, False),
        ((3, 4), (2, 1, 3, 4), True, True),
        ((1, 4), (2, 1, 1, 4), True, False),
    ],
)
def test_a_shape_survives_the_channels_first_form(shape, expected_shape, is_grid, is_image):
    fields = torch.arange(2.0 * torch.Size(shape).numel()).reshape(2, *shape)
    spec = FieldSpec.from_batch(fields)
    assert (spec.shape, spec.is_grid, spec.is_image) == (shape, is_grid, is_image)
    assert spec.to_channels_first(fields).shape == expected_shape
    assert torch.equal(spec.to_user_shape(spec.to_channels_first(fields)), fields)
