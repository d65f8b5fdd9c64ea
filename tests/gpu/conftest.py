"""A fake GPU, so that a machine without one detects tensors on the wrong device.

Meta tensors hold no values, and samplers branch on theirs. Here every tensor is a real one on the
CPU whose storage may carry a flag. A flagged tensor reports another device, torch functions refuse
to mix it with unflagged ones as on CUDA, and each host synchronization that it causes is counted.
"""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

FAKE_DEVICE = torch.device("xpu", 0)
CPU_DEVICE = torch.device("cpu")
SYNCHRONIZING_FUNCTIONS = {
    "item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "equal",
    "nonzero", "unique", "masked_select", "linalg_cholesky", "linalg_eigh", "linalg_svd",
}  # fmt: skip
MIXED_DEVICE_FUNCTIONS = {
    "grad",
    "copy_",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
    "__set__",
}
RealGenerator = torch.Generator


def is_fake(value):
    if isinstance(value, Tensor):
        return value.layout == torch.strided and hasattr(value.untyped_storage(), "is_on_device")
    if isinstance(value, Generator):
        return value.is_on_device
    return isinstance(value, str | torch.device) and str(value).startswith(FAKE_DEVICE.type)


def mark_as_fake(value):
    for tensor in tree_leaves(value):
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            tensor.untyped_storage().is_on_device = True
    return value


class Generator(RealGenerator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.is_on_device = is_fake(device)
        return self

    @property
    def device(self):
        return FAKE_DEVICE if self.is_on_device else CPU_DEVICE


class FakeDevice(TorchFunctionMode):
    device = FAKE_DEVICE
    sync_count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        name = function.__name__
        if name == "__get__":
            return self._get_attribute(function, arguments[0])
        if name in ("to", "cpu", "as_tensor") and isinstance(arguments[0], Tensor):
            return self._move_tensor(name, *arguments, **keywords)
        if name == "_parse_to":
            return function(*arguments, **keywords)
        leaves = tree_leaves((arguments, keywords))
        tensors = [value for value in leaves if isinstance(value, Tensor)]
        is_on_device = any(map(is_fake, tensors))
        if keywords.get("device") is not None:
            is_on_device = is_fake(keywords["device"])
            keywords["device"] = CPU_DEVICE
        else:
            self._check_devices(name, tensors, is_on_device)
        if any(
            isinstance(value, RealGenerator) and is_fake(value) != is_on_device for value in leaves
        ):
            raise RuntimeError(f"{name} got a generator for another device")
        self.sync_count += is_on_device and name in {
            *SYNCHRONIZING_FUNCTIONS,
            "tensor",
            "as_tensor",
            "new_tensor",
        }
        result = function(*arguments, **keywords)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        return mark_as_fake(result) if is_on_device and not is_in_place else result

    def _check_devices(self, name, tensors, is_on_device):
        if not is_on_device:
            return
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a device's tensor to numpy")
        # As on CUDA, a scalar may stay on the host, and so may an index, which is then copied.
        host_tensors = [value for value in tensors if value.ndim and not is_fake(value)]
        if name in ("__getitem__", "__setitem__"):
            indices = tensors[1:] if name == "__getitem__" else tensors[1:-1]
            if not is_fake(tensors[0]) and any(value.ndim and is_fake(value) for value in indices):
                raise RuntimeError("indices should be on the CPU or on the indexed tensor's device")
            self.sync_count += any(value.dtype == torch.bool for value in indices)
        elif host_tensors and name not in MIXED_DEVICE_FUNCTIONS:
            raise RuntimeError(
                f"{name} got a tensor of shape {tuple(host_tensors[0].shape)} on the CPU"
            )
        self.sync_count += bool(host_tensors)

    def _get_attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        is_on_device = is_fake(tensor)
        if is_on_device and name in ("device", "is_cpu"):
            return FAKE_DEVICE if name == "device" else False
        return mark_as_fake(getter(tensor)) if is_on_device else getter(tensor)

    def _move_tensor(self, name, tensor, *arguments, **keywords):
        device_arguments = [
            value
            for value in (*arguments, *keywords.values())
            if isinstance(value, str | torch.device | Tensor)
        ]
        is_on_device = (
            is_fake(device_arguments[0]) if device_arguments else name != "cpu" and is_fake(tensor)
        )
        arguments, keywords = tree_map(
            lambda value: CPU_DEVICE if isinstance(value, str | torch.device) else value,
            (arguments, keywords),
        )
        result = tensor.to(*arguments, **keywords)
        if is_on_device != is_fake(tensor):
            result = result.clone()
            self.sync_count += not keywords.get("non_blocking")
        return mark_as_fake(result) if is_on_device else result


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(torch, "Generator", Generator)
    with FakeDevice() as mode:
        yield mode


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """A device other than the CPU: the fake one, and CUDA where there is one."""
    if request.param == "fake":
        return request.getfixturevalue("fake_gpu").device
    return torch.device("cuda", 0)
