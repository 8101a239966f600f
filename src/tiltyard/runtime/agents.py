"""All the agents of one behaviour in one collector: their decisions, and their records."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiltyard.backends.policy import Decisions, Policy
from tiltyard.experience.recorder import Recorder
from tiltyard.experience.rows import row_type, sensor_field
from tiltyard.runtime.messages import Assignment, Harvest
from tiltyard.runtime.screening import Screen, make_harmless
from tiltyard.specs import Array
from tiltyard.steps import Actions, Step


@dataclass(slots=True)
class Request:
    """One team's step from one environment, and where it stands in that environment's life."""

    step: Step
    env_id: int
    team: int
    epoch: int
    message: int


@dataclass(slots=True)
class _Answered:
    request: Request
    slots: Array
    unusable: Array | None
    share: slice  # of the batch's decisions


class Agents:
    def __init__(
        self, name: str, assignment: Assignment, collector: int, random: np.random.Generator
    ) -> None:
        plan = assignment.policy
        self.assignment = assignment
        self.policy = Policy(plan, random)
        self.recorder = Recorder(
            row_type(plan.spec, plan.network), assignment.horizon, assignment.open_limit, collector
        )
        self.quota = 1
        self.allowance = 0  # decisions that it may make before its next orders
        self.decisions = 0  # since the last harvest
        self._entropy = 0.0
        self._screen = Screen(name, 2 * assignment.open_limit)
        self._answered: list[_Answered] = []
        self._batch: Decisions | None = None
        self._memory_before: Array | None = None

    def act(self, requests: Sequence[Request]) -> list[Actions | None]:
        """Decide for all these steps in one batch. `record` must follow, once the games run."""
        self._answered, total = [], 0
        for request in requests:
            step, unusable = self._screen.inspect(request.step)
            request.step = step
            slots = self.recorder.slots_of(
                request.env_id, request.team, step.agent_ids, step.endings
            )
            share = slice(total, total + step.decisions)
            self._answered.append(_Answered(request, slots, unusable, share))
            total = share.stop
        if not total:
            self._batch = None
            return [None] * len(requests)
        batch = self._batch = self._decide()
        return [
            Actions(batch.sent[answered.share], batch.discrete[answered.share])
            if answered.request.step.decisions
            else None
            for answered in self._answered
        ]

    def record(self) -> None:
        if self._batch is not None:
            self.decisions += len(self._batch.entropy)
            self.allowance -= len(self._batch.entropy)
            self._entropy += float(self._batch.entropy.sum())
        for answered in self._answered:
            step, unusable = answered.request.step, answered.unusable
            rewards = np.empty((len(step.rewards), 2), np.float32)
            rewards[:, 0], rewards[:, 1] = step.rewards, step.group_rewards
            dropped = self.recorder.record(
                answered.slots, self._rows(answered), rewards, step.interrupted, unusable
            )
            bad = 0 if unusable is None else int(unusable.sum())
            self._screen.account(len(rewards) - bad, bad + dropped, self.recorder.agents)

    def harvest(self) -> Harvest:
        entropy = self._entropy / self.decisions if self.decisions else None
        harvest = Harvest(self.recorder.take(), entropy, self.decisions, self.recorder.agents)
        self.decisions, self._entropy = 0, 0.0
        return harvest

    def _decide(self) -> Decisions:
        steps = [answered.request.step for answered in self._answered]
        observations = [
            np.concatenate([step.observations[index][step.endings :] for step in steps])
            for index in range(len(steps[0].observations))
        ]
        allowed = np.concatenate([step.allowed for step in steps])
        if self.assignment.policy.network.memory:
            slots = np.concatenate([a.slots[a.request.step.endings :] for a in self._answered])
            self._memory_before = self.recorder.memories[slots]
            batch = self.policy.act(observations, allowed, self._memory_before)
            self.recorder.memories[slots] = batch.memory
        else:
            batch = self.policy.act(observations, allowed, None)

        spoilt = self._screen.inspect_decisions(batch)
        for answered in self._answered:
            endings = answered.request.step.endings
            if spoilt is not None:
                if answered.unusable is None:
                    answered.unusable = np.zeros(len(answered.slots), np.bool_)
                answered.unusable[endings:] |= spoilt[answered.share]
            if answered.unusable is not None:
                rows = answered.share.start + np.flatnonzero(answered.unusable[endings:])
                make_harmless(batch, rows, allowed, self.assignment.policy.spec.actions)
        return batch

    def _rows(self, answered: _Answered) -> Array:
        request, step = answered.request, answered.request.step
        rows = np.zeros(len(step.agent_ids), self.recorder.row_type)
        rows["env"], rows["team"], rows["group"] = request.env_id, request.team, step.group_ids
        rows["epoch"], rows["message"] = request.epoch, request.message
        rows["version"] = self.policy.version
        for index, values in enumerate(step.observations):
            rows[sensor_field(index)] = values
        if self._batch is not None:
            decided, share = rows[step.endings :], answered.share
            decided["allowed"] = step.allowed
            decided["continuous"] = self._batch.continuous[share]
            decided["discrete"] = self._batch.discrete[share]
            decided["log_prob"] = self._batch.log_prob[share]
            if self._memory_before is not None:
                decided["memory"] = self._memory_before[share]
        return rows
