"""A behaviour's weights and normalisers as arrays by name, for users' own code."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

from tiltyard.errors import SettingsError
from tiltyard.runtime.learner import Learner
from tiltyard.specs import Array


def read_weights(learner: Learner) -> dict[str, Array]:
    return {name: view.cpu().numpy().copy() for name, view in _views(learner).items()}


def checked_weights(learner: Learner, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
    views, arrays = (
        _views(learner),
        {name: np.array(each, np.float64) for name, each in given.items()},
    )
    for name, array in arrays.items():
        if name not in views:
            fault = "is not among its weights"
        elif array.shape != views[name].shape:
            fault = f"has shape {array.shape}, but must have {tuple(views[name].shape)}"
        elif not np.isfinite(array).all():
            fault = "holds NaN or infinity"
        else:
            continue
        raise SettingsError(
            f"Cannot set the weights of {learner.blueprint.name!r}: {name!r} {fault}. Give what "
            "get_weights() returns for the same sensors, actions and network_settings."
        )
    return arrays


def write_weights(learner: Learner, arrays: Mapping[str, Array]) -> None:
    views = _views(learner)
    for name, array in arrays.items():
        views[name].copy_(torch.from_numpy(array).to(views[name].dtype))
    for moments in learner.setup.normalizer.moments.values():
        moments.refresh()


def _views(learner: Learner) -> dict[str, torch.Tensor]:
    return learner.algorithm.model.weights() | {
        f"normalizer.{index}": torch.from_numpy(moments.state)
        for index, moments in learner.setup.normalizer.moments.items()
    }
