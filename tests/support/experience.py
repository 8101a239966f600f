"""Scripted experience, in which each observation is one number that names its record."""

import numpy as np

from tiltyard.experience.groups import GroupRecorder
from tiltyard.experience.recorder import Recorder
from tiltyard.experience.rollout import NO_MATE, Mates, row_type
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

SPEC = BehaviorSpec((ObservationSpec("mark", (1,)),), ActionSpec(1))


class Script:
    def __init__(self, horizon=100, open_limit=10**6, network=None):
        self.rows = row_type(SPEC, network or NetworkSettings())
        self.recorder = Recorder(self.rows, horizon, open_limit, collector=0)
        self.groups = {}

    def send(self, decide=None, end=None, interrupted=False, env=0, bad=()):
        """`decide` and `end` map ids to marks. A record's reward is a tenth of its mark."""
        records = [*(end or {}).items(), *(decide or {}).items()]
        ids, marks = np.array(records).T
        endings = len(end or {})
        rows = np.zeros(len(ids), self.rows)
        rows["obs_0"][:, 0] = marks
        rows["env"], rows["group"] = env, [self.groups.get(agent, 0) for agent in ids]
        rewards = np.stack([marks / 10, 0 * marks], 1).astype(np.float32)
        slots = self.recorder.slots_of(env, 0, ids, endings)
        unusable = np.isin(marks, bad) if len(bad) else None
        return self.recorder.record(slots, rows, rewards, np.full(endings, interrupted), unusable)

    def play(self, marks, ending=None, agent=0):
        """One agent's decisions. With `ending`, the last mark ends its episode."""
        for mark in marks[:-1] if ending else marks:
            self.send({agent: mark})
        if ending:
            self.send(end={agent: marks[-1]}, interrupted=ending == "interrupted")
        return self.recorder.take()


class GroupScript(Script):
    def __init__(self, groups, horizon=100, network=None):
        """`groups` maps ids to group ids."""
        super().__init__(network=network)
        self.recorder = GroupRecorder(self.rows, horizon, 10**6, collector=0, with_mates=True)
        self.groups = groups


def random_mates(rows, most, random):
    """Each of these rows gets up to so many of them as its mates."""
    places = random.integers(len(rows), size=(len(rows), most))
    places[np.arange(most) >= random.integers(most + 1, size=(len(rows), 1))] = NO_MATE
    return Mates(rows, places, np.zeros(len(rows), np.float32))


def mates_of(rollout):
    """By each row's mark, its mates' marks."""
    context = rollout.mates.context["obs_0"][:, 0]
    return {
        int(mark): set(context[places[places >= 0]].tolist())
        for mark, places in zip(rollout.rows["obs_0"][:, 0], rollout.mates.places, strict=True)
    }


def marks_of(rollout):
    """Each trajectory's marks, with its closing one."""
    if rollout is None:
        return []
    ends = np.cumsum(rollout.trajectories["steps"] + 1)[:-1]
    return [part.tolist() for part in np.split(rollout.rows["obs_0"][:, 0].astype(int), ends)]
