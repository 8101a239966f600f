"""The figures of one run, from the files that it left."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltyard.checkpoints import layout
from tiltyard.metrics import timers


@dataclass(frozen=True)
class Figures:
    """The names are those of the CSV and the JSON. `seconds` is without the start and the save."""

    steps_per_second: float
    steps: int
    seconds: float
    wall_seconds: float
    environment_seconds: float
    environment_count: int
    acting_seconds: float
    acting_count: int
    update_seconds: float
    update_count: int
    gradient_steps: int
    peak_megabytes: float


@dataclass(frozen=True)
class Usage:
    """What was seen of a process from outside."""

    wall_seconds: float
    peak_megabytes: float


Timer = tuple[float, int]  # seconds, count


def our_figures(run: Path, seconds: float, usage: Usage) -> Figures:
    tree = _read(run / layout.TIMERS)
    names = (timers.ENVIRONMENT, timers.ACTING, timers.UPDATE, timers.GRADIENT_STEP)
    return _figures(run, seconds, usage, [_sum(tree, name) for name in names])


def peer_figures(run: Path, usage: Usage) -> Figures:
    tree = _read(run / layout.TIMERS)
    seconds, _ = _sum(tree, "TrainerController.advance")
    acting = _sum(tree, "TorchPolicy.evaluate")
    environment = _sum(tree, "env_step")[0] - acting[0], _sum(tree, "UnityEnvironment.step")[1]
    updates, gradient_steps = _sum(tree, "_update_policy"), _sum(tree, "Optimizer.update")
    return _figures(run, seconds, usage, [environment, acting, updates, gradient_steps])


def _figures(run: Path, seconds: float, usage: Usage, parts: list[Timer]) -> Figures:
    sections = _read(run / layout.STATUS).values()
    steps = sum(
        each["final_checkpoint"]["steps"] for each in sections if "final_checkpoint" in each
    )
    if not (steps and seconds):
        raise ValueError(f"it counted {steps} steps in {seconds:g} s")
    environment, acting, updates, (_, gradient_steps) = parts
    return Figures(
        steps / seconds,
        steps,
        seconds,
        usage.wall_seconds,
        *environment,
        *acting,
        *updates,
        gradient_steps,
        usage.peak_megabytes,
    )


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _sum(tree: Any, ending: str) -> Timer:
    nodes = list(_outermost(tree, ending))
    return sum(node["total"] for node in nodes), sum(node["count"] for node in nodes)


def _outermost(node: Any, ending: str) -> Iterator[Any]:
    for name, child in node.get("children", {}).items():
        if name.endswith(ending):
            yield child
        else:
            yield from _outermost(child, ending)
