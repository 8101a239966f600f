"""The seam between collectors and games."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Protocol

import numpy as np

from tiltyard.settings.parameters import ParameterValue
from tiltyard.specs import ActionSpec, Array, BehaviorKey
from tiltyard.steps import Actions, EnvRestart, EnvStep, Step


class EnvPool(Protocol):
    """Environments that each advance at their own pace. One thread uses a pool.

    A pool is made with the ids of its environments, which are unique in the run, and with the
    first environment parameters. Environment i is seeded with the run's seed plus i.
    """

    def receive(self, timeout: float) -> list[EnvStep | EnvRestart]:
        """Return all that is ready, in order, or nothing after `timeout` seconds.

        Raises GameError when no environment can go on.
        """

    def reply(self, env_id: int, actions: Mapping[BehaviorKey, Actions]) -> None:
        """Release one environment without waiting for its next step.

        `actions` has an entry for each `Step` that asked for a decision.
        """

    def set_parameters(self, parameters: Mapping[str, ParameterValue]) -> None:
        """Give these to every environment with its next reply, and to any that starts later."""

    def reset(self) -> None:
        """Start all episodes afresh. Steps already received still need their replies.

        Each environment yields an `EnvRestart` before its first step of the new episodes.
        """

    def close(self) -> None:
        """End every environment within a few seconds. A second call does nothing."""


def idle_actions(step: Step) -> Actions:
    """Zeros, or where a branch's first choice is forbidden, the first that is allowed."""
    spec = step.spec.actions
    continuous = np.zeros((step.decisions, spec.continuous), np.float32)
    return Actions(continuous, first_allowed(spec, step.allowed))


def first_allowed(spec: ActionSpec, allowed: Array) -> Array:
    choices = np.zeros((len(allowed), len(spec.branches)), np.int32)
    for branch, (start, end) in enumerate(pairwise(spec.branch_edges)):
        choices[:, branch] = allowed[:, start:end].argmax(axis=1)
    return choices
