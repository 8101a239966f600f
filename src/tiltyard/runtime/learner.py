"""The role that learns. The chief shares out rollouts, and the workers obey its commands."""

import hashlib
import logging
import pkgutil
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from time import perf_counter
from typing import Any, Protocol

import numpy as np
import torch

from tiltyard.algorithms.algorithm import Algorithm, Peers, Setup
from tiltyard.errors import TrainingError
from tiltyard.experience.buffer import unpack
from tiltyard.experience.rollout import Rollout, sensor_field
from tiltyard.fused.conv_net import layout_of
from tiltyard.kernels.normalizer import Normalizer
from tiltyard.kernels.threads import ThreadPool
from tiltyard.metrics import tags, timers
from tiltyard.metrics.statistics import Statistics
from tiltyard.metrics.timers import Timers
from tiltyard.networks.body import is_dense
from tiltyard.networks.devices import learner_device
from tiltyard.networks.model import Model, span_of
from tiltyard.runtime.machine import CpuMeter
from tiltyard.runtime.policy import PolicyPlan, Weights
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.specs import Array, BehaviorSpec

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_VOTES = 0.25
_MOST_SKIPPED_IN_A_ROW = 30
_MOST_UNSENT_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Placement:
    """Where one behaviour's networks run. It holds for the whole run, and for every learner."""

    fuses_actor: bool  # whether the fused back end may take it, if it is on the CPU
    fuses_update: bool
    learning: str = "cpu"
    acting: str = "cpu"

    @property
    def learns_fused(self) -> bool:
        return self.fuses_update and self.learning == "cpu"

    @property
    def acts_fused(self) -> bool:
        return self.fuses_actor and self.acting == "cpu"

    def __str__(self) -> str:
        learning, acting = ("fused" if f else "torch" for f in (self.learns_fused, self.acts_fused))
        return f"learns on {self.learning} ({learning}) and acts on {self.acting} ({acting})"

    def policy_plan(self, model: Model) -> PolicyPlan:
        actor = model.actor
        has_layout = self.acts_fused and is_dense(actor.spec.observations, actor.settings)
        return PolicyPlan(
            actor.spec,
            actor.settings,
            actor.squashed,
            size=span_of(actor).stop,
            log_sigma=span_of(actor.log_sigma),
            layout=layout_of(actor) if has_layout else None,
            device=self.acting,
            is_fused=self.acts_fused,
        )


@dataclass(frozen=True)
class LearnerPlan:
    """What all the learners of a behaviour are built from."""

    name: str
    spec: BehaviorSpec
    settings: BehaviorSettings
    placement: Placement
    seed: int
    first_step: int
    demonstrations: Mapping[str, Rollout] = field(default_factory=dict)  # by demo_path
    warm_steps: int = 0
    threads: int | None = None  # if it is to take fewer than its process has


@dataclass(frozen=True)
class RankContext:
    """One learner process's place in the run."""

    peers: Peers
    thread_pool: ThreadPool
    local_rank: int = 0


class Learner:
    def __init__(
        self,
        plan: LearnerPlan,
        rank_context: RankContext,
        statistics: Statistics,
        clock: timers.Timers,
    ) -> None:
        self.plan = plan
        seeds = [plan.seed, plan.first_step, *plan.name.encode()]
        self.setup = Setup(
            plan.spec,
            plan.settings,
            learner_device(plan.placement.learning, rank_context.local_rank),
            ThreadPool(plan.threads) if plan.threads else rank_context.thread_pool,
            Normalizer(plan.spec.observations, plan.settings.network_settings.normalize),
            statistics,
            rank_context.peers,
            random=np.random.default_rng(seeds),
            own_random=np.random.default_rng([*seeds, 1 + rank_context.peers.rank]),
            first_step=plan.first_step,
            demonstrations=plan.demonstrations,
            warm_steps=plan.warm_steps,
        )
        trainer = plan.settings.trainer
        fused = trainer.fused_for(plan.settings.network_settings.memory is not None)
        name = fused if fused and plan.placement.learns_fused else trainer.algorithm
        self.algorithm: Algorithm = pkgutil.resolve_name(name)(self.setup)
        self._timers = clock
        self._steps_until_vote, self._voted_at = 1, 0.0

    def update(self, step: int, carry_on: Callable[[], bool]) -> int:
        """Run one update, for as long as the chief's `carry_on` allows.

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
            # Steps that are left to other threads seem to take no time, but then it is alone.
            is_late = (
                self.setup.peers.size == 1 and latest - self._voted_at > _SECONDS_BETWEEN_VOTES
            )
            is_due = self._steps_until_vote <= 0 or is_late
            if is_due and not self._vote(carry_on, (latest - prepared) / count):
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
        peers, steps, self._voted_at = self.setup.peers, 0, perf_counter()
        if peers.rank == 0 and carry_on():
            steps = 1 + int(_SECONDS_BETWEEN_VOTES / step_seconds)
        self._steps_until_vote = int(peers.all_reduce_sum(np.array([steps]))[0])
        return self._steps_until_vote > 0


class RankConnection(Protocol):
    """The line between the chief and a worker. Raises LearnerLostError."""

    def send(self, message: object) -> None: ...

    def receive(self) -> Any: ...


class Chief:
    def __init__(self, learner: Learner, workers: Sequence[RankConnection]) -> None:
        self.learner = learner
        self.name = learner.plan.name
        self.version = 0  # counts updates
        self._workers = workers
        settings = learner.setup.settings
        whole_episodes = settings.trainer.streams or settings.network_settings.memory is not None
        self._sharder = TrajectorySharder(1 + len(workers), whole_episodes)
        self._unsent: list[list[Rollout]] = [[] for _ in workers]
        self._unsent_bytes = 0
        self._skipped = self._skipped_in_a_row = self._unsettled = 0

    def start_workers(self) -> None:
        """Give the other learners this one's state, fresh or restored."""
        for worker in self._workers:
            worker.send(BuildLearner(self.learner.plan))
        self._send_state()

    def publish(self) -> None:
        """The model's weights were replaced from outside."""
        self._send_shares()
        self._send_state()
        self.learner.algorithm.drop_on_policy_data()
        self.version += 1

    def start_lesson(self) -> None:
        self._send_shares()
        self.learner.algorithm.start_lesson()
        for worker in self._workers:
            worker.send(StartLesson(self.name))

    def retune(self, settings: BehaviorSettings) -> None:
        self.learner.setup.settings = settings
        for worker in self._workers:
            worker.send(Retune(self.name, settings))

    def absorb(self, rollout: Rollout) -> None:
        setup, is_step = self.learner.setup, rollout.is_step
        for index, moments in setup.normalizer.moments.items():
            moments.update(rollout.rows[sensor_field(index)][is_step])
        setup.statistics.add(tags.LAG, self.version - rollout.rows["version"][is_step])
        self.shard(rollout)

    def shard(self, rollout: Rollout) -> None:
        self.learner.algorithm.count(rollout)
        for rank, share in self._sharder.shard(rollout).items():
            if rank:
                self._unsent[rank - 1].append(share)
                self._unsent_bytes += share.rows.nbytes
            else:
                self.learner.algorithm.absorb(share)
        if self._unsent_bytes > _MOST_UNSENT_BYTES:
            self._send_shares()

    def update(self, step: int, carry_on: Callable[[], bool]) -> None:
        self._send_shares(step)
        count = self.learner.update(step, carry_on)
        self.version += 1
        optimizer, earlier = self.learner.algorithm.optimizer, self._unsettled
        self._unsettled = optimizer.unsettled
        self._watch_gradients(optimizer.take_skipped(), earlier + count - self._unsettled)

    def weights(self, known_version: int | None) -> Weights:
        is_new = known_version != self.version
        actor = self.learner.algorithm.model.actor_weights() if is_new else None
        return Weights(self.version, actor, self.learner.setup.normalizer.state())

    def replay(self) -> Generator[Rollout]:
        """Every learner's buffer."""
        self._send_shares()
        yield from unpack(self.learner.algorithm.buffer)
        for worker in self._workers:
            worker.send(SendReplay(self.name))
            rollouts = iter(worker.receive, None)
            try:
                yield from rollouts
            except GeneratorExit:  # the disk is full, but the sender must be heard out
                deque(rollouts, maxlen=0)
                raise

    def compare_learners(self) -> None:
        if not self._workers:
            return
        self._send_shares()
        prints = {self.learner.fingerprint()}
        for worker in self._workers:
            worker.send(SendFingerprint(self.name))
            prints.add(worker.receive())
        if len(prints) == 1:
            logger.info("All learners of %r hold the same weights and normalisers.", self.name)
        else:
            logger.warning(
                "The learners of %r have drifted apart, as unlike processors can by rounding. "
                "The first one's weights were saved.",
                self.name,
            )

    def _send_state(self) -> None:
        for worker in self._workers:
            flats = [flat.cpu().numpy() for flat in self.learner.algorithm.model.flats()]
            worker.send(LoadState(self.name, flats))

    def _send_shares(self, update_step: int | None = None) -> None:
        for worker, shares in zip(self._workers, self._unsent, strict=True):
            worker.send(
                AddRollouts(self.name, shares, self.learner.setup.normalizer.state(), update_step)
            )
            shares.clear()
        self._unsent_bytes = 0

    def _watch_gradients(self, skipped: int, count: int) -> None:
        if skipped and not self._skipped:
            logger.warning(
                "A gradient of %r was not finite, so that step was skipped. Very large rewards "
                "or observations are the usual cause.",
                self.name,
            )
        self._skipped += skipped
        self._skipped_in_a_row = self._skipped_in_a_row + skipped if skipped >= count else 0
        if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise TrainingError(
                f"The last {self._skipped_in_a_row} gradients of {self.name!r} were not finite, "
                "and none was applied. Scale down the game's rewards, set `normalize: true` or "
                "lower learning_rate, then continue with --resume."
            )


class TrajectorySharder:
    """Each trajectory goes to the learner that has had the fewest steps."""

    def __init__(self, learners: int, whole_episodes: bool) -> None:
        """`whole_episodes` keeps an episode with one learner, which can then read along it."""
        self._steps = [0] * learners
        self._whole_episodes = whole_episodes
        self._holders: dict[int, int] = {}  # by agent: who got its last trajectory

    def shard(self, rollout: Rollout) -> dict[int, Rollout]:
        """By rank, for those that get something."""
        if len(self._steps) == 1:
            return {0: rollout}
        ranks, joined = [], []
        for agent, steps, continues in rollout.trajectories[
            ["agent", "steps", "continues"]
        ].tolist():
            holder = self._holders.get(agent) if continues else None
            if holder is None or not self._whole_episodes:
                self._holders[agent] = self._steps.index(min(self._steps))
            rank = self._holders[agent]
            self._steps[rank] += steps
            ranks.append(rank)
            joined.append(rank == holder)
        trajectories: Array = rollout.trajectories.copy()
        trajectories["continues"] = joined  # another learner has no row to continue from
        marked = Rollout(rollout.rows, trajectories, rollout.mates)
        return {rank: marked.select(np.equal(ranks, rank)) for rank in sorted(set(ranks))}


@dataclass(frozen=True)
class BuildLearner:
    plan: LearnerPlan


@dataclass(frozen=True)
class LoadState:
    behavior: str
    flats: list[Array]


@dataclass(frozen=True)
class Retune:
    behavior: str
    settings: BehaviorSettings


@dataclass(frozen=True)
class StartLesson:
    behavior: str


@dataclass(frozen=True)
class AddRollouts:
    behavior: str
    rollouts: list[Rollout]
    normalizer: dict[int, Array]
    update_step: int | None  # an update follows, at this step


@dataclass(frozen=True)
class SendReplay:
    """Answered by rollouts, then None."""

    behavior: str


@dataclass(frozen=True)
class SendFingerprint:
    behavior: str


class Signal(Enum):
    PING = auto()  # answered by the node's name, its CPU use, and whether to stop
    STOP = auto()


def serve_chief(
    chief: RankConnection, rank_context: RankContext, node: str, should_stop: Callable[[], bool]
) -> None:
    """A request to stop is passed on to the chief, which saves and dismisses all."""
    learners: dict[str, Learner] = {}
    cpu = CpuMeter()
    while (command := chief.receive()) is not Signal.STOP:
        match command:
            case BuildLearner(plan):
                learners[plan.name] = Learner(plan, rank_context, Statistics(), Timers())
            case Retune(behavior, settings):
                learners[behavior].setup.settings = settings
            case StartLesson(behavior):
                learners[behavior].algorithm.start_lesson()
            case LoadState(behavior, flats):
                learner = learners[behavior]
                learner.algorithm.drop_on_policy_data()
                for ours, theirs in zip(learner.algorithm.model.flats(), flats, strict=True):
                    ours.copy_(torch.from_numpy(theirs))
            case AddRollouts(behavior, rollouts, normalizer, step):
                learner = learners[behavior]
                learner.setup.normalizer.load(normalizer)
                for rollout in rollouts:
                    learner.algorithm.absorb(rollout)
                if step is not None:
                    learner.update(step, lambda: True)
            case SendReplay(behavior):
                for rollout in unpack(learners[behavior].algorithm.buffer):
                    chief.send(rollout)
                chief.send(None)
            case SendFingerprint(behavior):
                chief.send(learners[behavior].fingerprint())
            case Signal.PING:
                chief.send((node, cpu.read(), should_stop()))
