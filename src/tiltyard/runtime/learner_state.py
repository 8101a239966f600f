"""Between a learner and its checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.errors import CheckpointError
from tiltyard.runtime.leader import Leader
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.settings.network import NetworkSettings


def checkpoint_of(leader: Leader, step: int, lessons: dict[str, int]) -> Checkpoint:
    setup, model = leader.learner.setup, leader.learner.algorithm.model
    state = {
        "weights": model.weights(),
        "optimizer": model.optimizer_state(),
        "normalizer": {i: torch.from_numpy(s) for i, s in setup.normalizer.state().items()},
        "version": leader.version,
    }
    settings = setup.settings
    return Checkpoint(
        step, setup.spec, settings.trainer_type, settings.network_settings, lessons, state
    )


def restore(leader: Leader, checkpoint: Checkpoint, resuming: bool) -> None:
    """Take the weights and normalisers, and on a resume the optimiser too."""
    model, state = leader.learner.algorithm.model, checkpoint.state
    if misfit := _misfit(leader, checkpoint):
        raise CheckpointError(
            f"Cannot {'resume' if resuming else 'initialise'} {leader.name!r} from its "
            f"checkpoint: {misfit}. Undo that change, or train from scratch under a new --run-id."
        )
    _copy(state["weights"], model.weights())
    leader.learner.setup.normalizer.load({i: s.numpy() for i, s in state["normalizer"].items()})
    if resuming:
        _copy(state["optimizer"], model.optimizer_state())
        leader.version = state["version"]


def _copy(saved: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> None:
    for name, view in live.items():
        view.copy_(saved[name])


def _misfit(leader: Leader, checkpoint: Checkpoint) -> str | None:
    settings = leader.learner.setup.settings
    changes = checkpoint.spec.changes_to(leader.learner.setup.spec)
    trainers = {checkpoint.trainer_type, settings.trainer_type}
    if len(trainers) > 1 and trainers != {TrainerType.PPO, TrainerType.APPO}:
        changes.append(
            f"trainer_type was {checkpoint.trainer_type} and is now {settings.trainer_type}"
        )
    if changes:
        return "; ".join(changes)

    was, now = _shaping(checkpoint.network_settings), _shaping(settings.network_settings)
    changed = [key for key in was if was[key] != now[key]]
    changes = [f"{key} was {was[key]} and is now {now[key]}" for key in changed]
    saved, live = checkpoint.state["weights"], leader.learner.algorithm.model.weights()
    for name in {**live, **saved}:
        old, new = (list(side[name].shape) if name in side else "absent" for side in (saved, live))
        if old != new:
            causes = "; ".join(changes) or "shared_critic or reward_signals changed"
            return f"{causes} ({name} was {old} and is now {new})"
    # These two change no shape, yet the weights would mean something else.
    return "; ".join(changes) if {"normalize", "activation"} & set(changed) else None


def _shaping(network: NetworkSettings) -> dict[str, Any]:
    keys = network.model_dump(mode="json", exclude={"deterministic", "memory"})
    return {**keys, "memory_size": network.memory.memory_size if network.memory else None}
