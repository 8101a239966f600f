"""What a network is given."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tiltyard.specs import Array


class Inputs(NamedTuple):
    """N rows in S sequences, which lie one after another with no padding."""

    observations: Sequence[Tensor]  # [N, *shape] for each sensor; vectors already normalised
    memory: Tensor | None = None  # [S, M] as [h | c] before each sequence; None means zeros
    lengths: Array | None = None  # [S] int64, each 1 or more; None makes every row a sequence
