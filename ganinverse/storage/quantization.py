"""How far each large matrix of a trained prior or sampler is rounded in a compact file.

Matrices are known by their names in the file, which are part of the format.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .rounding import QuantizedMatrix
from .serialization import ChunkedTensor

#: RMS changes, relative to a matrix's entries. The first is about that of bfloat16.
FINE = 0.002
COARSE = 0.05
COARSEST = 0.1
#: What rounding may change of the network's input, which has unit size.
INPUT_CHANGE = 0.01
#: What rounding may leave of a model's error in the whitened residual, along each direction.
LEAK = 0.1
#: The variance that rounding may add to a factor, as a share of the independent variance.
ADDED_VARIANCE = 0.03
#: A factor keeps as many leading rows as have this many values.
FACTOR_VALUES = 3 * 2**19
#: Smaller matrices are kept as they are, and so are those that would need a finer rounding.
SMALL = 4096
FINEST = 1e-5
#: The tensor by which a file knows the user's own code again.
PROBE = "probe"
_FLOAT_DTYPES = {
    "float64": torch.float64, "float32": torch.float32,
    "float16": torch.float16, "bfloat16": torch.bfloat16,
}  # fmt: skip
KINDS = ("TrainedPrior", "DiffusionPrior", "AmortizedSampler")
NETWORK_PREFIXES = ("generator.", "denoiser.network.")


class Quantizer:
    """Replaces the large matrices among `tensors` by the parts of their `QuantizedMatrix` forms.

    Attributes:
        index: For each replaced tensor, what `restore_tensor` needs.
    """

    def __init__(self, kind: str, tensors: dict[str, Tensor | ChunkedTensor]) -> None:
        if kind not in KINDS:
            raise ValueError(
                f"Only a trained prior or an amortized sampler has a compact form, not a {kind}. "
                "Leave out compact."
            )
        self.tensors = tensors
        self.index = dict[str, Any]()
        for name in [name for name in tensors if name.startswith(NETWORK_PREFIXES)]:
            self._quantize_tensor(name, FINE)
        # Ranks along any fixed directions are a valid check, so these need little precision.
        self._quantize_tensor("example_directions", COARSEST, transposed=True)
        self._quantize_factor("baseline")
        if kind == "TrainedPrior":
            self._quantize_factor("error")
            self._quantize_components()
        elif kind == "AmortizedSampler":
            self._quantize_estimator()
            self._quantize_tensor("novelty.known", FINE)
            self._quantize_model_error()

    def _get_tensor(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        assert isinstance(tensor, Tensor)
        return tensor.cpu()

    def _quantize_tensor(self, name: str, error: float, *, transposed: bool = False) -> None:
        values = self._get_tensor(name)
        if values.ndim < 2 or values.numel() < SMALL or error < FINEST:
            return
        quantized = QuantizedMatrix.from_matrix(
            values.T if transposed else values.flatten(1), error
        )
        parts = {part: f"{name}.{part}" for part in QuantizedMatrix._fields}
        self.tensors.update(zip(parts.values(), quantized, strict=True))
        self.index[name] = parts | {
            "shape": list(values.shape),
            "dtype": str(values.dtype).removeprefix("torch."),
            "transposed": transposed,
        }
        del self.tensors[name]

    def _quantize_factor(self, owner: str) -> None:
        """A covariance F'F + diag(std^2). What is dropped of F goes to the diagonal."""
        names = f"{owner}.factor", f"{owner}.independent_std"
        factor, std = map(self._get_tensor, names)
        if not len(std):
            self._quantize_tensor(names[0], FINE)
            return
        rank = max(FACTOR_VALUES // len(std), 16)
        std = (std.square() + factor[rank:].square().sum(0)).sqrt()
        # Rows of zeros compress to nothing, and keep the index of each latent.
        factor = torch.cat([factor[:rank], torch.zeros_like(factor[rank:])])
        self.tensors.update(zip(names, (factor, std), strict=True))
        ratio = float((std.square() / factor.square().sum(0)).nanmedian().nan_to_num(0.0))
        self._quantize_tensor(names[0], min(max((ADDED_VARIANCE * ratio) ** 0.5, FINE), COARSEST))

    def _quantize_components(self) -> None:
        """The span's directions are the broad error's rows at unit length, and are stored once."""
        name = "span.directions"
        source = "error.broad"
        directions = self._get_tensor(name)
        broad = self._get_tensor(source)
        self._quantize_tensor(source, COARSE)
        is_same = broad.shape == directions.shape and normalize(broad).allclose(
            directions, atol=1e-5
        )
        if not (is_same and source in self.index):
            self._quantize_tensor(name, COARSE)
            return
        rows = self._get_tensor(f"{source}.rows") / broad.norm(dim=1).clamp(min=1e-12)
        self.tensors[f"{name}.rows"] = rows
        self.index[name] = self.index[source] | {"rows": f"{name}.rows"}
        del self.tensors[name]

    def _quantize_model_error(self) -> None:
        """The low-rank part of a sampler's noise, if it has one. The network never sees it."""
        noise = "problem.noise"
        # A probe holds a draw of the noise, which must come out the same after loading.
        if f"{noise}.directions" in self.tensors and PROBE not in self.tensors:
            # Whitening leaves as much of a direction as rounding has changed.
            stretch = max(self._get_tensor(f"{noise}.stretch").tolist(), default=1.0)
            self._quantize_tensor(f"{noise}.directions", min(COARSE, LEAK / stretch))

    def _quantize_estimator(self) -> None:
        """The network was trained on this basis, so the clearer the signal, the finer it is kept.

        A change of the basis leaks the whole signal into each component and into the remainder.
        """
        prefix = "conditioner.lift"
        whitener = self._get_tensor(f"{prefix}.whitener")
        readings = len(self._get_tensor(f"{prefix}.basis"))
        gain = whitener.norm(dim=1).max()
        if len(whitener) < readings:
            gain = gain.maximum((-self._get_tensor(f"{prefix}.remainder_range")[0]).exp())
        signal = (1 + whitener.diagonal().pow(-2).sum() / readings).sqrt()
        self._quantize_tensor(
            f"{prefix}.basis", INPUT_CHANGE / float(gain * signal), transposed=True
        )
        self._quantize_tensor(
            f"{prefix}.weights", INPUT_CHANGE * float(self._get_tensor("conditioner.error").min())
        )


def restore_tensor(entry: dict[str, Any], tensor: Callable[[str], Tensor]) -> Tensor:
    """The tensor that an entry of `Quantizer.index` stands for."""
    quantized = QuantizedMatrix(*(tensor(entry[part]) for part in QuantizedMatrix._fields))
    if any(part.ndim != 1 for part in quantized) or (
        len(quantized.rows) * len(quantized.columns) != math.prod(entry["shape"])
    ):
        raise ValueError(f"A rounded matrix does not have its declared shape {entry['shape']}.")
    matrix = quantized.to_matrix().T if entry["transposed"] else quantized.to_matrix()
    return matrix.reshape(entry["shape"]).to(_FLOAT_DTYPES[entry["dtype"]]).contiguous()
