"""The learners that share each gradient step. All of them make the same calls in the same order."""

from typing import Protocol

from torch import Tensor

from tiltyard.specs import Array


class Peers(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def total(self, numbers: Array) -> Array:
        """The sum over all learners."""

    def combine(self, gradient: Tensor, share: float) -> None:
        """Replace it by the sum of every learner's gradient times its share of the rows."""


class Alone:
    rank = 0
    size = 1

    def total(self, numbers: Array) -> Array:
        return numbers

    def combine(self, gradient: Tensor, share: float) -> None:
        """The gradient is whole already."""
