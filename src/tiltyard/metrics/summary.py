"""A summary as users' own code gets it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """One behaviour's statistics over its last `summary_freq` steps."""

    behavior: str
    step: int
    statistics: Mapping[str, float]  # by their names in TensorBoard
