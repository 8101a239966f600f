"""PyTorch's Adam over the flat parameters, reading nothing back from the device."""

import torch

# The function, because making an Optimizer object imports the compiler, which takes seconds.
from torch.optim.adam import adam

from tiltyard.backends.models import Trainable
from tiltyard.kernels.adam import BETAS, EPSILON


class TorchAdam:
    def __init__(self, model: Trainable, max_norm: float | None) -> None:
        self._model = model
        self._max_norm = max_norm
        self._skipped = torch.zeros((), device=model.device)

    def step(self, learning_rate: float) -> None:
        model = self._model
        gradient = model.flat.gradient
        norm = gradient.dot(gradient).sqrt()
        unusable = norm.isfinite().logical_not().float()
        self._skipped += unusable
        if model.device.type == "mps" and unusable:  # some releases ignore found_inf there
            return
        if self._max_norm:
            gradient /= (norm / self._max_norm).clamp(min=1)
        adam(
            [model.flat.values],
            [gradient],
            [model.adam_mean],
            [model.adam_square],
            [],
            [model.adam_steps],
            fused=True,
            found_inf=unusable,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=learning_rate,
            weight_decay=0,
            eps=EPSILON,
            maximize=False,
        )

    def take_skipped(self) -> int:
        skipped = int(self._skipped)
        self._skipped.zero_()
        return skipped
