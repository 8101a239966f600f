"""How well a behaviour is playing just now."""

from collections import deque
from statistics import fmean

from tiltyard.specs import Array

_WINDOW = 100  # episodes
_ENOUGH_TO_JUDGE = 20


class Form:
    def __init__(self) -> None:
        self._own: deque[float] = deque(maxlen=_WINDOW)
        self._total: deque[float] = deque(maxlen=_WINDOW)  # with the group's rewards

    def add(self, episodes: Array) -> None:
        own = episodes["episode_reward"]
        self._own.extend(own.tolist())
        self._total.extend((own + episodes["episode_group_reward"]).tolist())

    def clear(self) -> None:
        self._own.clear()
        self._total.clear()

    @property
    def mean_reward(self) -> float | None:
        return fmean(self._own) if self._own else None

    @property
    def score(self) -> float | None:
        """None while a few lucky episodes could pass for the best model."""
        return fmean(self._total) if len(self._total) >= _ENOUGH_TO_JUDGE else None

    def has_reached(self, reward: float) -> bool:
        return len(self._total) == _WINDOW and fmean(self._total) >= reward
