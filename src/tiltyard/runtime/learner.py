"""The role that learns: it turns its share of one behaviour's rollouts into weights."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from tiltyard.algorithms.algorithm import Algorithm, Setup
from tiltyard.algorithms.appo import APPO
from tiltyard.algorithms.poca import POCA
from tiltyard.algorithms.ppo import PPO
from tiltyard.algorithms.sac import SAC
from tiltyard.backends.compute import Compute, Placement
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.peers import Peers
from tiltyard.experience.rollout import Rollout
from tiltyard.maths.normalizer import Normalizer
from tiltyard.metrics import timers
from tiltyard.metrics.statistics import Statistics
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import APPOSettings, POCASettings, SACSettings
from tiltyard.specs import BehaviorSpec

_SECONDS_BETWEEN_VOTES = 0.25


@dataclass(frozen=True)
class Blueprint:
    """What all the learners of a behaviour are built from."""

    name: str
    spec: BehaviorSpec
    settings: BehaviorSettings
    placement: Placement
    seed: int
    first_step: int
    demonstrations: Mapping[str, Rollout] = field(default_factory=dict)  # by demo_path


@dataclass(frozen=True)
class Seat:
    """One learner process's place in the run."""

    peers: Peers
    lanes: Lanes
    local_rank: int = 0


class Learner:
    def __init__(
        self, blueprint: Blueprint, seat: Seat, statistics: Statistics, clock: timers.Timers
    ) -> None:
        self.blueprint = blueprint
        seeds = [blueprint.seed, blueprint.first_step, *blueprint.name.encode()]
        self.setup = Setup(
            blueprint.spec,
            blueprint.settings,
            Compute(blueprint.placement, seat.lanes, seat.local_rank),
            Normalizer(blueprint.spec.observations, blueprint.settings.network_settings.normalize),
            statistics,
            seat.peers,
            random=np.random.default_rng(seeds),
            own_random=np.random.default_rng([*seeds, 1 + seat.peers.rank]),
            first_step=blueprint.first_step,
            demonstrations=blueprint.demonstrations,
        )
        self.algorithm = _algorithm(self.setup)
        self._timers = clock
        self._steps_until_vote = 1

    def update(self, step: int, carry_on: Callable[[], bool]) -> int:
        """Run one update, for as long as the first learner's `carry_on` allows.

        Returns the number of gradient steps.
        """
        started = perf_counter()
        gradient_steps = self.algorithm.update(step)
        next(gradient_steps)
        prepared = latest = perf_counter()
        count = 0
        for _ in gradient_steps:
            count += 1
            latest = perf_counter()
            self._steps_until_vote -= 1
            if self._steps_until_vote <= 0 and not self._vote(
                carry_on, (latest - prepared) / count
            ):
                break
        self._timers.add(timers.GRADIENT_STEP, latest - prepared, count)
        self._timers.add(timers.UPDATE, perf_counter() - started)
        return count

    def fingerprint(self) -> str:
        """Equal in all learners of a behaviour."""
        digest = hashlib.blake2b()
        for flat in self.algorithm.model.flats():
            digest.update(flat.cpu().numpy().tobytes())
        for state in self.setup.normalizer.state().values():
            digest.update(state.tobytes())
        return digest.hexdigest()

    def _vote(self, carry_on: Callable[[], bool], step_seconds: float) -> bool:
        """All must leave an update at the same step, and asking at every one would be slow."""
        peers, steps = self.setup.peers, 0
        if peers.rank == 0 and carry_on():
            steps = 1 + int(_SECONDS_BETWEEN_VOTES / step_seconds)
        self._steps_until_vote = int(peers.total(np.array([steps]))[0])
        return self._steps_until_vote > 0


def _algorithm(setup: Setup) -> Algorithm:
    hyper = setup.settings.hyperparameters
    if isinstance(hyper, SACSettings):
        return SAC(setup, hyper)
    if isinstance(hyper, POCASettings):
        return POCA(setup)
    return (APPO if isinstance(hyper, APPOSettings) else PPO)(setup, hyper)
