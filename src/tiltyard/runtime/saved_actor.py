"""A checkpoint's actor, with no learner and no game."""

from dataclasses import replace
from pathlib import Path

import torch

from tiltyard.checkpoints.checkpoint import Checkpoint, read_checkpoint
from tiltyard.checkpoints.transfer import Transfer
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.maths.normalizer import Normalizer
from tiltyard.networks.limits import require_trainable
from tiltyard.networks.network import Actor
from tiltyard.settings.hyperparameters import TrainerType


def load_actor(path: Path) -> tuple[Actor, Normalizer]:
    """On the CPU. The actor has the `spec` and the `settings` that it was trained with."""
    checkpoint = read_checkpoint(path)
    if checkpoint.is_from_ml_agents:
        checkpoint = _described(checkpoint, path)
    actor = _blank_actor(checkpoint)
    _transfer(checkpoint, actor).copy()
    normalizer = Normalizer(actor.spec.observations, actor.settings.normalize)
    normalizer.load({i: state.numpy() for i, state in checkpoint.state["normalizer"].items()})
    return actor, normalizer


def _described(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    from tiltyard.checkpoints.ml_agents.description import configured_network, likely_sensors

    for sensors in likely_sensors(checkpoint, path):
        guess = replace(checkpoint, spec=replace(checkpoint.spec, observations=sensors))
        if _fits(guess):
            return replace(guess, network_settings=configured_network(checkpoint, path))
    raise CheckpointError(
        f"{path} does not record the shapes of its agent's sensors, and no ONNX model beside it "
        "has sensors that fit it. Put any model of this agent, even an untrained one, into that "
        "folder. Or let the game tell them: `tiltyard train --resume` writes a model when it stops."
    )


def _fits(checkpoint: Checkpoint) -> bool:
    spec, settings = checkpoint.spec, checkpoint.network_settings
    try:
        require_trainable("", spec, settings)
    except SettingsError:
        return False
    weights = _transfer(checkpoint, _blank_actor(checkpoint))
    return not (weights.misfit() or checkpoint.normalizer_misfit(spec, settings))


def _blank_actor(checkpoint: Checkpoint) -> Actor:
    squashed = checkpoint.trainer_type is TrainerType.SAC
    return Actor(checkpoint.spec, checkpoint.network_settings, torch.Generator(), squashed)


def _transfer(checkpoint: Checkpoint, actor: Actor) -> Transfer:
    saved = {n: w for n, w in checkpoint.state["weights"].items() if n.startswith("actor.")}
    return Transfer(saved, dict(actor.named_parameters("actor")))
