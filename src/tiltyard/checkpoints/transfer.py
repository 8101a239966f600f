"""Saved tensors into live ones by name, and so a checkpoint's actor with no learner or game."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tiltyard.checkpoints.checkpoint import Checkpoint
from tiltyard.checkpoints.loading import read_checkpoint
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.kernels.normalizer import Normalizer
from tiltyard.networks.limits import require_trainable
from tiltyard.networks.network import Actor
from tiltyard.plugins import is_entry_point
from tiltyard.settings.network import ENCODER_GROUP

Tensors = Mapping[str, Tensor]

# The head of any network beside the actor. Each signal has an equal share of its rows.
_VALUE_HEAD = re.compile(r"((mean|square)\.)?(?!actor\.)\w+\.head\.(weight|bias)")
_OPTIONAL_PART = re.compile(r"rewards\.\w+|cloning")


@dataclass(frozen=True)
class Transfer:
    """An optional part, such as a reward model, counts only if both sides have it."""

    saved: Tensors
    live: Tensors
    saved_signals: Sequence[str] = ()
    live_signals: Sequence[str] = ()

    @property
    def fresh_parts(self) -> list[str]:
        return sorted(_parts(self.live) - _parts(self.saved))

    def misfit(self) -> str | None:
        """The name of the first tensor that only one side has, or that has two shapes."""
        for name in self._names():
            old = _shape(self.saved, name, self.saved_signals)
            if old != _shape(self.live, name, self.live_signals):
                return name
        return None

    def describe(self, name: str) -> str:
        sides = (self.saved, self.live)
        old, new = (list(side[name].shape) if name in side else "absent" for side in sides)
        return f"{name} was {old} and is now {new}"

    def copy(self) -> None:
        """What the saved side lacks stays as it is."""
        for name in self._names():
            if name not in self.saved or name not in self.live:
                continue
            saved, live = self.saved[name], self.live[name].detach()
            if not _VALUE_HEAD.fullmatch(name):
                live.copy_(saved)
                continue
            rows = dict(zip(self.saved_signals, saved.chunk(len(self.saved_signals)), strict=True))
            for signal, place in zip(
                self.live_signals, live.chunk(len(self.live_signals)), strict=True
            ):
                if signal in rows:
                    place.copy_(rows[signal])

    def _names(self) -> list[str]:
        one_sided = _parts(self.live) ^ _parts(self.saved)
        return [name for name in {**self.live, **self.saved} if part_of(name) not in one_sided]


def part_of(name: str) -> str | None:
    """The optional part that a tensor belongs to."""
    found = _OPTIONAL_PART.match(name)
    return found[0] if found else None


def _parts(tensors: Tensors) -> set[str]:
    return {part for name in tensors if (part := part_of(name))}


def _shape(tensors: Tensors, name: str, signals: Sequence[str]) -> list[float] | None:
    if name not in tensors:
        return None
    shape: list[float] = list(tensors[name].shape)
    if shape and _VALUE_HEAD.fullmatch(name):
        shape[0] /= len(signals)
    return shape


def load_actor(path: Path, encoders: Sequence[str] = ()) -> tuple[Actor, Normalizer]:
    """On the CPU. The actor has the `spec` and the `settings` that it was trained with.

    `encoders` are those that the user has named, and so trusts.
    """
    checkpoint = _with_trusted_encoder(read_checkpoint(path), path, encoders)
    if checkpoint.is_from_ml_agents:
        checkpoint = with_sensors(checkpoint, path)
    return actor_of(checkpoint, str(path))


def actor_of(checkpoint: Checkpoint, source: str) -> tuple[Actor, Normalizer]:
    actor = _blank_actor(checkpoint)
    weights = _transfer(checkpoint, actor)
    if actor.settings.encoder and (name := weights.misfit()):
        raise CheckpointError(
            f"{source} does not fit the encoder {actor.settings.encoder}: "
            f"{weights.describe(name)}. Use the encoder's code as it was in training."
        )
    weights.copy()
    normalizer = Normalizer(actor.spec.observations, actor.settings.normalize)
    normalizer.load({i: state.numpy() for i, state in checkpoint.state["normalizer"].items()})
    return actor, normalizer


def _with_trusted_encoder(checkpoint: Checkpoint, path: Path, named: Sequence[str]) -> Checkpoint:
    """A name in a file must not run code. A lone named encoder may stand in for one that moved."""
    network = checkpoint.network_settings
    saved = network.encoder
    if saved is None or saved in named or is_entry_point(saved, ENCODER_GROUP):
        return checkpoint
    if len(named) == 1:
        return replace(checkpoint, network_settings=network.replace(encoder=named[0]))
    cure = (
        f"If you trust that code, add --encoder {saved}"
        if ":" in saved
        else f"Install the package that has this entry point of {ENCODER_GROUP}, or name the "
        "code with --encoder MODULE:NAME"
    )
    raise CheckpointError(
        f"{path} needs the encoder {saved}, and a checkpoint may not run code by itself. {cure}."
    )


def with_sensors(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """One of mlagents-learn does not record them, so they come from the files beside it."""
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
    squashed = checkpoint.trainer.squashed
    return Actor(checkpoint.spec, checkpoint.network_settings, torch.Generator(), squashed)


def _transfer(checkpoint: Checkpoint, actor: Actor) -> Transfer:
    saved = {n: w for n, w in checkpoint.state["weights"].items() if n.startswith("actor.")}
    live = dict(actor.named_parameters("actor")) | dict(actor.named_buffers("actor"))
    return Transfer(saved, live)
