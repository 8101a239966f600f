"""Between a learner and its checkpoint."""

import logging
from dataclasses import replace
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
    setup, model, state = leader.learner.setup, leader.learner.algorithm.model, checkpoint.state
    signals = (checkpoint.signals, _signals(leader))
    trainers = (checkpoint.trainer_type, setup.settings.trainer_type)
    if trainers.count(TrainerType.POCA) == 1:
        weights = Transfer(_without_critic(state["weights"]), _without_critic(model.weights()))
        fresh = [f"the critic, since trainer_type was {checkpoint.trainer_type}"]
    else:
        weights = Transfer(state["weights"], model.weights(), *signals)
        fresh = [f"the value estimate of {name}" for name in signals[1] if name not in signals[0]]
    misfit = _other_task(leader, checkpoint, resuming)
    if misfit := misfit or _other_network(leader, checkpoint, weights):
        raise CheckpointError(
            f"Cannot {'resume' if resuming else 'initialise'} {leader.name!r} from its "
            f"checkpoint: {misfit}. Undo that change, or train from scratch under a new --run-id."
        )
    encoders = (checkpoint.network_settings.encoder, setup.settings.network_settings.encoder)
    if encoders[0] != encoders[1]:
        logger.warning(
            "The encoder of %r was %s and is now %s. The weights fit, and are used as they are.",
            leader.name,
            *(encoder or "built in" for encoder in encoders),
        )
    weights.copy()
    setup.normalizer.load({index: saved.numpy() for index, saved in state["normalizer"].items()})
    fresh += [f"the {_setting(part)} model" for part in weights.fresh_parts]
    if resuming:
        leader.version = state["version"]
        optimizer = Transfer(state["optimizer"], model.optimizer_state(), *signals)
        optimizer.copy()
        if parts := [part for part in optimizer.fresh_parts if part not in weights.fresh_parts]:
            fresh.append(f"the optimiser of {', '.join(map(_setting, parts))}")
        if not optimizer.saved:
            fresh.append("the optimiser")
        if checkpoint.is_from_ml_agents and checkpoint.trainer_type is TrainerType.SAC:
            fresh += ["the entropy coefficients", "the replay buffer"]
    if fresh:
        logger.warning("Starting fresh in %r: %s.", leader.name, "; ".join(fresh))
    if dropped := [name for name in signals[0] if name not in signals[1]]:
        logger.warning("%r no longer uses the reward signal %s.", leader.name, ", ".join(dropped))


def _signals(leader: Leader) -> tuple[str, ...]:
    return tuple(leader.learner.setup.settings.reward_signals.in_use)


def _without_critic(weights: Tensors) -> Tensors:
    return {name: w for name, w in weights.items() if name.startswith("actor.") or part_of(name)}


def _setting(part: str) -> str:
    return "behavioral_cloning" if part == "cloning" else part.removeprefix("rewards.")


def _other_task(leader: Leader, checkpoint: Checkpoint, resuming: bool) -> str:
    setup = leader.learner.setup
    sensors = checkpoint.spec.observations or setup.spec.observations
    changes = replace(checkpoint.spec, observations=sensors).changes_to(setup.spec)
    was, now = checkpoint.trainer_type, setup.settings.trainer_type
    alike = {TrainerType.PPO, TrainerType.APPO, *([] if resuming else [TrainerType.POCA])}
    if was is not now and not {was, now} <= alike:
        cure = "" if TrainerType.SAC in (was, now) else " (--initialize-from allows that)"
        changes.append(f"trainer_type was {was} and is now {now}{cure}")
    return "; ".join(changes)


def _other_network(leader: Leader, checkpoint: Checkpoint, weights: Transfer) -> str:
    setup = leader.learner.setup
    network = setup.settings.network_settings
    was, now = _shaping(checkpoint.network_settings), _shaping(network)
    if name := weights.misfit():
        return f"{_cause(name, checkpoint, was, now)} ({weights.describe(name)})"
    if was["activation"] != now["activation"]:  # no shape tells, yet the weights mean otherwise
        return f"activation was {was['activation']} and is now {now['activation']}"
    return checkpoint.normalizer_misfit(setup.spec, network)


def _cause(layer: str, checkpoint: Checkpoint, was: dict[str, Any], now: dict[str, Any]) -> str:
    if part := part_of(layer):
        others = ", use_actions or use_vail" if part == "rewards.gail" else ""
        return f"reward_signals.{_setting(part)}.network_settings{others} changed"
    changed = [key for key in was if was[key] != now[key]]
    if checkpoint.is_from_ml_agents:  # whose tensors tell some settings only where they matter
        unsure = {"normalize", "goal_conditioning_type", "vis_encode_type"}
        if ".images." in layer and any(".images." in name for name in checkpoint.state["weights"]):
            unsure.remove("vis_encode_type")
        changed = [key for key in changed if key not in unsure]
    if changed:
        return "; ".join(f"{key} was {was[key]} and is now {now[key]}" for key in changed)
    if now["encoder"] and layer.startswith("actor."):
        return f"the code of the encoder {now['encoder']} changed"
    if not layer.startswith("actor."):
        return "shared_critic changed"
    if any(".hyper." in name for name in (layer, *checkpoint.state["weights"])):
        return "the agent's sensors or goal_conditioning_type changed"
    return "the agent's sensors changed"


def _shaping(network: NetworkSettings) -> dict[str, Any]:
    keys = network.model_dump(mode="json", exclude={"deterministic", "memory"})
    return {**keys, "memory_size": network.memory.memory_size if network.memory else None}
