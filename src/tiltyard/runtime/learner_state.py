"""Between a learner and its checkpoint."""

import logging
from typing import Any

import torch

from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.checkpoints.transfer import Tensors, Transfer, part_of
from tiltyard.errors import CheckpointError
from tiltyard.runtime.leader import Leader
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.settings.network import NetworkSettings

logger = logging.getLogger(__name__)


def checkpoint_of(leader: Leader, step: int, lessons: dict[str, int]) -> Checkpoint:
    setup, model = leader.learner.setup, leader.learner.algorithm.model
    state = {
        "weights": model.weights(),
        "optimizer": model.optimizer_state(),
        "normalizer": {i: torch.from_numpy(s) for i, s in setup.normalizer.state().items()},
        "version": leader.version,
    }
    trainer, network = setup.settings.trainer_type, setup.settings.network_settings
    return Checkpoint(step, setup.spec, trainer, network, lessons, state, _signals(leader))


def restore(leader: Leader, checkpoint: Checkpoint, resuming: bool) -> None:
    """Take the weights and normalisers, and on a resume the optimisers too."""
    model, state = leader.learner.algorithm.model, checkpoint.state
    trainer = leader.learner.setup.settings.trainer_type
    signals = (checkpoint.signals, _signals(leader))
    saved, live = state["weights"], model.weights()
    keeps_critic = (checkpoint.trainer_type is TrainerType.POCA) == (trainer is TrainerType.POCA)
    if not keeps_critic:
        saved, live = _without_critic(saved), _without_critic(live)
    transfers = [Transfer(saved, live, *signals)]
    if misfit := _other_task(leader, checkpoint, resuming) or _other_network(
        leader, checkpoint, transfers[0]
    ):
        raise CheckpointError(
            f"Cannot {'resume' if resuming else 'initialise'} {leader.name!r} from its "
            f"checkpoint: {misfit}. Undo that change, or train from scratch under a new --run-id."
        )
    if resuming:
        transfers.append(Transfer(state["optimizer"], model.optimizer_state(), *signals))
        leader.version = state["version"]
    for transfer in transfers:
        transfer.copy()
    leader.learner.setup.normalizer.load({i: s.numpy() for i, s in state["normalizer"].items()})

    fresh = [f"the value estimate of {name}" for name in signals[1] if name not in signals[0]]
    if not keeps_critic:
        fresh = [f"the critic, since trainer_type was {checkpoint.trainer_type}"]
    fresh += [_in_words(part) for transfer in transfers for part in transfer.fresh_parts]
    dropped = [_in_words(part) for transfer in transfers for part in transfer.dropped_parts]
    for fate, parts in (("Starting fresh", fresh), ("No longer used", dropped)):
        if parts:
            logger.warning("%s in %r: %s.", fate, leader.name, "; ".join(dict.fromkeys(parts)))


def _signals(leader: Leader) -> tuple[str, ...]:
    return tuple(leader.learner.setup.settings.reward_signals.in_use)


def _without_critic(weights: Tensors) -> Tensors:
    return {name: w for name, w in weights.items() if name.startswith("actor.") or part_of(name)}


def _in_words(part: str) -> str:
    if part == "cloning":
        return "the optimiser of behavioral_cloning"
    return f"the {part.removeprefix('rewards.')} model"


def _other_task(leader: Leader, checkpoint: Checkpoint, resuming: bool) -> str:
    setup = leader.learner.setup
    changes = checkpoint.spec.changes_to(setup.spec)
    was, now = checkpoint.trainer_type, setup.settings.trainer_type
    alike = {TrainerType.PPO, TrainerType.APPO, *([] if resuming else [TrainerType.POCA])}
    if was is not now and not {was, now} <= alike:
        cure = "" if TrainerType.SAC in (was, now) else " (--initialize-from allows that)"
        changes.append(f"trainer_type was {was} and is now {now}{cure}")
    return "; ".join(changes)


def _other_network(leader: Leader, checkpoint: Checkpoint, weights: Transfer) -> str:
    was = _shaping(checkpoint.network_settings)
    now = _shaping(leader.learner.setup.settings.network_settings)
    changed = [key for key in was if was[key] != now[key]]
    causes = "; ".join(f"{key} was {was[key]} and is now {now[key]}" for key in changed)
    if name := weights.misfit():
        if part := part_of(name):
            causes = f"the settings of {part.replace('rewards', 'reward_signals')} changed"
        return f"{causes or 'shared_critic changed'} ({weights.describe(name)})"
    # These two change no shape, yet the weights would mean something else.
    return causes if {"normalize", "activation"} & set(changed) else ""


def _shaping(network: NetworkSettings) -> dict[str, Any]:
    keys = network.model_dump(mode="json", exclude={"deterministic", "memory"})
    return {**keys, "memory_size": network.memory.memory_size if network.memory else None}
