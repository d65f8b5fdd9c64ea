"""One training step over all optimizers of an objective, which a GPU replays as a CUDA graph."""

import math

import torch
from torch import Tensor

from ..runtime.cuda_graphs import CudaGraphFunction
from ..runtime.distributed import get_process_group
from .objective import Objective, OptimizerConfig
from .optimizers import Muon


class Trainer:
    """Owns the optimizers of `objective`, and applies the losses that it yields.

    Attributes:
        autocast: The context in which losses are computed.
    """

    def __init__(self, objective: Objective, rng: torch.Generator, *, use_bfloat16: bool) -> None:
        self.objective = objective
        self.rng = rng
        self.autocast = torch.autocast(rng.device.type, torch.bfloat16, enabled=use_bfloat16)
        configs = objective.optimizer_configs
        self.optimizers = {name: _build_optimizer(config) for name, config in configs.items()}
        self._weights = {name: list(config.module.parameters()) for name, config in configs.items()}
        self._graph_function = CudaGraphFunction(self._run_updates, rng)

    def step(self, progress: float, learning_rate_factor: float) -> bool:
        """Return whether all losses and gradients were finite. If not, the weights are invalid.

        Args:
            progress: The fraction of the budget that is used, from which the phase is selected.
            learning_rate_factor: Multiplies the learning rate of each optimizer.
        """
        factor = torch.full((), learning_rate_factor, dtype=torch.float32, device=self.rng.device)
        (checksum,) = self._graph_function(factor, key=self.objective.select_phase(progress))
        return math.isfinite(checksum)

    def close(self) -> None:
        """Free the CUDA graphs. One that holds NCCL operations would block the ranks' exit."""
        self._graph_function.recordings.clear()

    @torch.enable_grad()
    def _run_updates(self, learning_rate_factor: Tensor) -> tuple[Tensor]:
        """Return the sum of all losses and gradient norms, with no device synchronization."""
        checksum = torch.zeros_like(learning_rate_factor)
        losses = self.objective.compute_losses(self.rng)
        while True:
            # Leaving the context drops autocast's copies of the weights, which the update changes.
            with self.autocast:
                update = next(losses, None)
            if update is None:
                return (checksum,)
            name, loss = update
            checksum += self._apply_gradients(name, loss, learning_rate_factor)

    def _apply_gradients(self, name: str, loss: Tensor, learning_rate_factor: Tensor) -> Tensor:
        """Step optimizer `name` with the ranks' mean gradient. Return loss plus gradient norms."""
        weights = self._weights[name]
        for weight in weights:
            weight.grad = None
        loss.backward(inputs=weights)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        loss = loss.detach().to(gradients[0].dtype)
        get_process_group().reduce_mean([*gradients, loss])
        gradient_norm = torch.stack(torch._foreach_norm(gradients)).sum()
        learning_rate = learning_rate_factor * self.objective.optimizer_configs[name].learning_rate
        # The fused step can always be captured, but torch requires the flag during a capture.
        is_capturing = learning_rate.is_cuda and torch.cuda.is_current_stream_capturing()
        self.optimizers[name].param_groups[0].update(lr=learning_rate, capturable=is_capturing)
        self.optimizers[name].step()
        return loss + gradient_norm


def _build_optimizer(config: OptimizerConfig) -> torch.optim.Optimizer:
    if config.use_muon:
        return Muon(config.module.parameters())
    return torch.optim.Adam(config.module.parameters(), betas=config.betas, fused=True)
