"""Writing `.demo` files as Unity's Demonstration Recorder does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support import wire
from tiltyard.envs.scenes import make_scene


@dataclass
class Episode:
    """T steps. The action and the reward at index t follow the observation at index t.

    observations: T + 1 entries, each with one array per sensor, in the shape and dtype of the spec
        (images are [channels, height, width]). The last entry is what the agent saw at the end.
    continuous: [T, continuous] on Unity's scale. None if the behaviour has none.
    discrete: [T, branches]. None if the behaviour has none.
    rewards: [T]. None for zeros.
    ending: "terminal", "interrupted" (a step limit), or "open" (the recording just stops, which
        only the last episode can do).
    """

    observations: Sequence[Sequence[np.ndarray]]
    continuous: Sequence | np.ndarray | None = None
    discrete: Sequence | np.ndarray | None = None
    rewards: Sequence[float] | np.ndarray | None = None
    ending: str = "terminal"


def write_demo(path, spec, episodes, *, package="4.0.3", crashed=False):
    """Write `episodes`, each an `Episode`, for the `BehaviorSpec`. Return the path.

    `package` decides the layout of images and actions. A sensor with `is_uint8` is written as PNG.
    `crashed` leaves the header's count at 0.
    """
    old = package.startswith(("0.", "1.0."))
    records = [one for episode in episodes for one in _records(spec, episode, package, old)]
    actions = spec.actions
    brain = wire.brain("Expert?team=0", actions.continuous, actions.branches, old=old)
    Path(path).write_bytes(demo_bytes(brain, records, count=0 if crashed else len(records)))
    return Path(path)


def everything(folder, scene):
    """A behaviour's keys for every reward signal and cloning, with a recording in `folder`."""
    spec = make_scene(scene, 0).spec
    seen = [np.ones(sensor.shape, sensor.dtype) for sensor in spec.observations]
    path = str(write_demo(folder / "expert.demo", spec, [Episode([seen] * 12)]))
    small = {"network_settings": {"hidden_units": 8, "normalize": True}}
    gail = {**small, "demo_path": path, "use_actions": True, "use_vail": True}
    return {
        "reward_signals": {"extrinsic": {}, "curiosity": small, "rnd": small, "gail": gail},
        "behavioral_cloning": {"demo_path": path, "num_epoch": 1},
    }


def demo_bytes(brain, records, count, name="Recording", version=1):
    """A whole file from encoded messages. A finished one ends in a stray copy of its header."""
    header = wire.put(1, version) + wire.put(2, name) + wire.put(3, count)
    body = b"".join(map(_delimited, [brain, *records]))
    return _delimited(header).ljust(33, b"\0") + body + (header if count else b"")


def demo_record(observations, continuous=(), discrete=(), *, old=False, **agent):
    if old:
        action = wire.put(1, np.array([*continuous, *discrete], "<f4").tobytes())
    else:
        action = wire.put(6, np.array(continuous, "<f4").tobytes()) + wire.put(7, list(discrete))
    return wire.put(1, wire.record(1, observations, **agent)) + wire.put(2, action)


def _delimited(message):
    return wire.put(1, message)[1:]


def _records(spec, episode, package, old):
    steps = len(episode.observations) - 1

    def delayed(values, *shape):
        """Unity writes an action with the observation that it led to."""
        given = np.zeros((steps, *shape)) if values is None else np.reshape(values, (steps, *shape))
        return np.concatenate([np.zeros((1, *shape)), given])

    continuous = delayed(episode.continuous, spec.actions.continuous)
    discrete = delayed(episode.discrete, len(spec.actions.branches))
    rewards = delayed(episode.rewards)
    for index, seen in enumerate(episode.observations):
        sensors = zip(spec.observations, seen, strict=True)
        yield demo_record(
            [_observation(sensor, np.asarray(values), package) for sensor, values in sensors],
            continuous[index],
            discrete[index],
            old=old,
            reward=rewards[index],
            done=index == steps and episode.ending != "open",
            interrupted=index == steps and episode.ending == "interrupted",
        )


def _observation(sensor, values, package):
    named = {"name": sensor.name, "goal": sensor.is_goal}
    if len(sensor.shape) == 3:
        pixels = values.astype(np.uint8) if sensor.is_uint8 else values * 255
        return wire.image(pixels, package, compress=sensor.is_uint8, **named)
    properties = (4, 1) if len(sensor.shape) == 2 else (1,)
    return wire.observation(sensor.shape, values=values, properties=properties, **named)
