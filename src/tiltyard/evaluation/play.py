"""Playing a game with saved models until enough episodes have ended."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from tiltyard.envs.pool import EnvPool, idle_actions
from tiltyard.errors import GameError
from tiltyard.evaluation.policy import Policy
from tiltyard.specs import Actions, Array, BehaviorKey, BehaviorSpec, EnvRestart, EnvStep, Step

logger = logging.getLogger(__name__)

PolicyFor = Callable[[BehaviorKey, BehaviorSpec], Policy]
_Replies = dict[int, dict[BehaviorKey, Actions]]  # by environment


class Tally(Protocol):
    """What is being counted."""

    @property
    def is_complete(self) -> bool: ...

    @property
    def finished(self) -> int:
        """How many that count have ended."""

    def follow(self, messages: Sequence[EnvStep]) -> None:
        """Take in the steps that arrived together."""

    def void(self, env_id: int) -> int:
        """Forget an environment's open episodes. Returns how many of them counted."""

    def shortfall(self) -> str:
        """What is still awaited, for a warning."""


class StallLimits(NamedTuple):
    """How long to go on while no episode that counts comes to an end."""

    seconds: float = 20.0  # until the first warning
    steps: int = 200_000  # of one environment, until giving up


def play(
    pool: EnvPool,
    policy_for: PolicyFor,
    tally: Tally,
    on_step: Callable[[int], None] | None = None,
    limits: StallLimits | None = None,
) -> None:
    """`on_step` gets an environment's id while that environment waits for its reply."""
    agents, watch = _Agents(policy_for), _StallWatch(tally, limits or StallLimits())
    steps: Counter[int] = Counter()
    while not tally.is_complete:
        waiting = []
        for message in pool.receive(1.0):
            if isinstance(message, EnvRestart):
                agents.forget(message.env_id)
                # A pool that was reset may still deliver one step from before.
                if (lost := tally.void(message.env_id)) and steps[message.env_id] > 1:
                    logger.warning(
                        "Environment %d stopped in the middle of %d episodes. Later ones take "
                        "their place.",
                        *(message.env_id, lost),
                    )
            else:
                waiting.append(agents.finite(message))
                steps[message.env_id] += 1
                if on_step:
                    on_step(message.env_id)
        try:
            replies = agents.decide(waiting)
            tally.follow(waiting)
        except GameError:  # a model does not fit, but the pool may serve others
            for each in waiting:
                asking = {key: step for key, step in each.steps.items() if step.decisions}
                pool.reply(each.env_id, {key: idle_actions(step) for key, step in asking.items()})
            raise
        for env_id, actions in replies.items():
            pool.reply(env_id, actions)
        if waiting and watch.gives_up(waiting):
            return


class _Request(NamedTuple):
    env_id: int
    key: BehaviorKey
    step: Step


class _Agents:
    """Decides for all agents, and keeps the memory of each."""

    def __init__(self, policy_for: PolicyFor) -> None:
        self._policy_for = policy_for
        self._memories: dict[int, dict[tuple[BehaviorKey, int], Array]] = defaultdict(dict)
        self._warned_of_nan: set[str] = set()

    def decide(self, messages: Sequence[EnvStep]) -> _Replies:
        batches: dict[Policy, list[_Request]] = defaultdict(list)
        for message in messages:
            for key, step in message.steps.items():
                policy = self._policy_for(key, step.spec)
                for agent in step.agent_ids[: step.endings].tolist():
                    self._memories[message.env_id].pop((key, agent), None)
                if step.decisions:
                    batches[policy].append(_Request(message.env_id, key, step))
        replies: _Replies = {message.env_id: {} for message in messages}
        for policy, requests in batches.items():
            for request, actions in zip(requests, self._act(policy, requests), strict=True):
                replies[request.env_id][request.key] = actions
        return replies

    def forget(self, env_id: int) -> None:
        self._memories.pop(env_id, None)

    def finite(self, message: EnvStep) -> EnvStep:
        steps = {key: self._finite(key.name, step) for key, step in message.steps.items()}
        return EnvStep(message.env_id, steps)

    def _finite(self, behavior: str, step: Step) -> Step:
        columns = (*step.observations, step.rewards, step.group_rewards)
        if all(values.dtype.kind != "f" or np.isfinite(values).all() for values in columns):
            return step
        if behavior not in self._warned_of_nan:
            self._warned_of_nan.add(behavior)
            logger.warning(
                "%r sent NaN or infinity in an observation or a reward. It is read as 0.", behavior
            )
        *observations, own, of_group = (np.nan_to_num(c, posinf=0, neginf=0) for c in columns)
        return replace(step, observations=tuple(observations), rewards=own, group_rewards=of_group)

    def _act(self, policy: Policy, requests: Sequence[_Request]) -> list[Actions]:
        """One batch for all the requests."""
        steps = [request.step for request in requests]
        observations = [
            np.concatenate([step.observations[sensor][step.endings :] for step in steps])
            for sensor in range(len(steps[0].observations))
        ]
        allowed = np.concatenate([step.allowed for step in steps])
        if policy.memory_size:
            places = [
                (self._memories[env_id], (key, agent))
                for env_id, key, step in requests
                for agent in step.agent_ids[step.endings :].tolist()
            ]
            blank = np.zeros(policy.memory_size, np.float32)
            memory = np.stack([memories.get(agent, blank) for memories, agent in places])
            actions, memory = policy.act(observations, allowed, memory)
            for (memories, agent), row in zip(places, memory, strict=True):
                memories[agent] = row
        else:
            actions, _ = policy.act(observations, allowed)
        edges = np.cumsum([step.decisions for step in steps[:-1]], dtype=int)
        return list(
            map(Actions, np.split(actions.continuous, edges), np.split(actions.discrete, edges))
        )


class _StallWatch:
    def __init__(self, tally: Tally, limits: StallLimits) -> None:
        self._tally = tally
        self._limits = limits
        self._finished = 0
        self._idle_steps: Counter[int] = Counter()
        self._idle_since = 0.0
        self._warn_after = limits.seconds

    def gives_up(self, stepped: Sequence[EnvStep]) -> bool:
        """Raises GameError if that would leave nothing to report."""
        tally, limit, now = self._tally, self._limits.steps, time.monotonic()
        if tally.finished != self._finished or not self._idle_steps:
            self._finished, self._idle_since = tally.finished, now
            self._idle_steps.clear()
        self._idle_steps.update(message.env_id for message in stepped)
        steps = max(self._idle_steps.values())
        if now - self._idle_since >= self._warn_after:
            self._warn_after *= 2
            logger.warning(
                "Still waiting, after %s steps in which no awaited episode ended (%s). "
                "Giving up at %s steps; Ctrl-C stops now.",
                *(f"{steps:,}", tally.shortfall(), f"{limit:,}"),
            )
        if steps < limit:
            return False
        stall = f"No awaited episode ended in {limit:,} steps ({tally.shortfall()})."
        if not self._finished:
            raise GameError(
                f"{stall} Give the episodes a limit: Max Step on a Unity agent, or a TimeLimit "
                "wrapper in Gymnasium."
            )
        logger.warning("%s Those that never ended are left out of the means.", stall)
        return True
