"""The channel for the game's statistics."""

from collections.abc import Mapping

from tiltyard.specs import Aggregation as StatsAggregationMethod
from tiltyard.unity.side_channels import StatsSideChannel

__all__ = ["EnvironmentStats", "StatList", "StatsAggregationMethod", "StatsSideChannel"]

StatList = list[tuple[float, StatsAggregationMethod]]
EnvironmentStats = Mapping[str, StatList]
