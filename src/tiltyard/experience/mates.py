"""What each row's groupmates saw and did at the same moment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiltyard.experience.rows import whole
from tiltyard.specs import Array

NO_MATE = -1


@dataclass(frozen=True, slots=True)
class Mates:
    context: Array  # rows that are only looked at; each is held once, however many see it
    places: Array  # [N, most mates] in `context`, then NO_MATE
    rewards: Array  # [N] the sum of the mates' own rewards until the agent's next record

    def select(self, chosen: Array) -> "Mates":
        return mates_among(self.context, self.places[chosen], self.rewards[chosen])


def mates_among(rows: Array, places: Array, rewards: Array) -> Mates:
    """Copy just those of `rows` that `places` points to."""
    is_mate = places != NO_MATE
    needed, renumbered = np.unique(places[is_mate], return_inverse=True)
    places = np.full_like(places, NO_MATE)
    places[is_mate] = renumbered
    return Mates(whole(rows)[needed].view(rows.dtype), places, rewards)


def join_mates(parts: Sequence[Mates]) -> Mates:
    width = max(part.places.shape[1] for part in parts)
    offsets = np.cumsum([0, *(len(part.context) for part in parts)]).tolist()
    places = [widened(shifted(p.places, by), width) for p, by in zip(parts, offsets, strict=False)]
    context = np.concatenate([whole(part.context) for part in parts])
    rewards = np.concatenate([part.rewards for part in parts])
    return Mates(context.view(parts[0].context.dtype), np.concatenate(places), rewards)


def shifted(places: Array, by: int) -> Array:
    return np.where(places == NO_MATE, NO_MATE, places + by)


def widened(places: Array, width: int) -> Array:
    if places.shape[1] >= width:
        return places
    wider = np.full((len(places), width), NO_MATE, places.dtype)
    wider[:, : places.shape[1]] = places
    return wider
