"""Saved tensors into live ones, by name, when reward signals or cloning may have changed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

Tensors = Mapping[str, Tensor]

# Each signal has an equal share of these rows.
_VALUE_HEAD = re.compile(r"((mean|square)\.)?(critic|target|q1|q2)\.head\.(weight|bias)")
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

    @property
    def dropped_parts(self) -> list[str]:
        return sorted(_parts(self.saved) - _parts(self.live))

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
