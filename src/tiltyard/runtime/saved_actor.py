"""A checkpoint's actor, with no learner and no game."""

from pathlib import Path

import torch

from tiltyard.checkpoints.checkpoint import read_checkpoint
from tiltyard.maths.normalizer import Normalizer
from tiltyard.networks.network import Actor
from tiltyard.settings.hyperparameters import TrainerType


def load_actor(path: Path) -> tuple[Actor, Normalizer]:
    """On the CPU. The actor has the `spec` and the `settings` that it was trained with."""
    checkpoint = read_checkpoint(path)
    spec, settings, state = checkpoint.spec, checkpoint.network_settings, checkpoint.state
    actor = Actor(spec, settings, torch.Generator(), checkpoint.trainer_type is TrainerType.SAC)
    actor.load_state_dict({name: state["weights"][f"actor.{name}"] for name in actor.state_dict()})
    normalizer = Normalizer(spec.observations, settings.normalize)
    normalizer.load({index: saved.numpy() for index, saved in state["normalizer"].items()})
    return actor, normalizer
