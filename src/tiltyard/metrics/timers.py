"""Where a run's time went, and the tree of `timers.json`."""

import math
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tiltyard.version import __version__

ENVIRONMENT = "environment"
ACTING = "acting"
RECORDING = "recording"
UPDATE = "update"
GRADIENT_STEP = "gradient_step"
CHECKPOINT = "checkpoint"

_PARENTS = {GRADIENT_STEP: UPDATE}

Drained = dict[str, tuple[float, int]]  # name: (seconds, count)


class Timers:
    """Sums of durations that the caller measures. Threads may add under different names."""

    def __init__(self) -> None:
        self._figures: Drained = {}
        self._parallel: set[str] = set()
        self._gauges: dict[str, dict[str, float]] = {}
        self._start_time = time.time()
        self._started = time.perf_counter()

    def add(self, name: str, seconds: float, count: int = 1) -> None:
        total, calls = self._figures.get(name, (0.0, 0))
        self._figures[name] = (total + seconds, calls + count)

    def drain(self) -> Drained:
        """Hand over the figures since the last drain, for another process to merge."""
        drained, self._figures = self._figures, {}
        return drained

    def merge(self, drained: Mapping[str, tuple[float, int]], parallel: bool = True) -> None:
        """Add a collector's figures. The sum of parallel ones may exceed the time on the clock."""
        for name, (seconds, count) in drained.items():
            self.add(name, seconds, count)
        if parallel:
            self._parallel.update(drained)

    def set_gauge(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            return  # JSON cannot hold it
        gauge = self._gauges.setdefault(name, {"value": 0, "min": value, "max": value, "count": 0})
        gauge["value"] = value
        gauge["min"] = min(gauge["min"], value)
        gauge["max"] = max(gauge["max"], value)
        gauge["count"] += 1

    def tree(self) -> dict[str, Any]:
        """The content of `timers.json`."""
        standard = (ENVIRONMENT, ACTING, RECORDING, UPDATE, GRADIENT_STEP, CHECKPOINT)
        figures = dict.fromkeys(standard, (0.0, 0)) | self._figures
        figures["root"] = (time.perf_counter() - self._started, 1)
        return {
            "name": "root",
            "gauges": {name: dict(gauge) for name, gauge in self._gauges.items()},
            "metadata": self._metadata(),
            **self._node("root", figures),
        }

    def _node(self, name: str, figures: Drained) -> dict[str, Any]:
        children = {
            child: self._node(child, figures)
            for child in figures
            if child != "root" and _PARENTS.get(child, "root") == name
        }
        total, count = figures[name]
        own = max(total - sum(child["total"] for child in children.values()), 0.0)
        node: dict[str, Any] = {"total": float(total), "count": int(count), "self": float(own)}
        if name in self._parallel:
            node["is_parallel"] = True
        if children:
            node["children"] = children
        return node

    def _metadata(self) -> dict[str, str]:
        return {
            "timer_format_version": "0.1.0",
            "start_time_seconds": str(int(self._start_time)),
            "end_time_seconds": str(int(time.time())),
            "python_version": sys.version,
            "command_line_arguments": " ".join(sys.argv),
            "tiltyard_version": __version__,
            "pytorch_version": str(getattr(sys.modules.get("torch"), "__version__", "")),
            "numpy_version": np.__version__,
        }
