"""The spaces in which `Policy.predict` takes observations and gives actions."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from tiltyard.checkpoints import layout
from tiltyard.envs.configs import overrides_of
from tiltyard.envs.gym.behaviors import MASK, BehaviorRegistry, GymBehavior
from tiltyard.envs.gym.objects import is_environment
from tiltyard.envs.gym.pool import GymPool, kind_of
from tiltyard.envs.gym.spaces import ActionCodec, Space, leaves
from tiltyard.errors import GameError, SettingsError
from tiltyard.files import write_json
from tiltyard.settings.document import read_document
from tiltyard.settings.game import OBJECT_PREFIX, EnvSettings
from tiltyard.settings.load import load_settings
from tiltyard.specs import Actions, ActionSpec, Array, Shapes
from tiltyard.wrappers.adapters import ActionSpaceAdapter

SPACES = Path(layout.LOGS, "spaces.json")
_FORMAT_VERSION = 1
_GIVE_IT_ALONE = "Give it alone: reset() and step() return it as the first of several values."

_SpacePairs = Mapping[str, tuple[Space, Space]]  # of observations and of actions, by behaviour


class Spaces:
    """Those of `tiltyard.gymnasium_env`, which follow from the model."""

    def __init__(self, behavior: str, shapes: Shapes, actions: ActionSpec) -> None:
        self._shapes = shapes
        self._action_space = ActionSpaceAdapter(behavior, actions, flatten_branched=False).space
        self._codec = ActionCodec(behavior, self._action_space)

    def read(self, observation: Any, mask: Any) -> tuple[Sequence[Array], Array, bool]:
        """The sensors' arrays, what is allowed, and whether a vector environment sent them."""
        if isinstance(observation, tuple) and any(isinstance(p, Mapping) for p in observation):
            raise GameError(f"The observation comes with an info. {_GIVE_IT_ALONE}")
        parts = observation.values() if isinstance(observation, Mapping) else [observation]
        arrays = [np.asarray(part) for part in parts]
        is_batch = arrays[0].ndim > len(self._shapes[0])
        arrays = [values if is_batch else values[None] for values in arrays]
        arrays = [np.moveaxis(values, -1, 1) if values.ndim == 4 else values for values in arrays]
        return arrays, self._allowed(len(arrays[0]), mask, is_batch), is_batch

    def action(self, actions: Actions, is_batch: bool) -> Any:
        each = self._codec.translate(actions)
        if not is_batch:
            return each[0]
        batch: Any = create_empty_array(self._action_space, len(each))
        return concatenate(self._action_space, each, batch)

    def _allowed(self, rows: int, mask: Any, is_batch: bool) -> Array:
        masks = [] if mask is None else list(mask) if is_batch else [mask]
        if masks and len(masks) != rows:
            raise GameError(f"There are {rows} observations but {len(masks)} masks. Give one each.")
        return self._codec.allowed(rows, dict(enumerate(masks)))


class GymSpaces(Spaces):
    """Those of a Gymnasium or PettingZoo environment, read as they were in training."""

    def __init__(self, behavior: GymBehavior) -> None:
        self._behavior = behavior
        self._observation_space, self._action_space = behavior.spaces
        self._codec = behavior.action_codec
        self._first = next(leaves(self._observation_space, "observation space"))

    def read(self, observation: Any, mask: Any) -> tuple[Sequence[Array], Array, bool]:
        try:
            shape = np.shape(self._first.within(observation))
        except (LookupError, TypeError, ValueError) as error:
            raise GameError(
                f"The observation is not in {self._observation_space}. {_GIVE_IT_ALONE}"
            ) from error
        each = [observation]
        if is_batch := len(shape) > len(self._first.space.shape):
            each = list(iterate(batch_space(self._observation_space, shape[0]), observation))
        if mask is None and self._behavior.observes_mask:
            mask = observation[MASK]
        arrays = [sensor.read(each) for sensor in self._behavior.sensors]
        return arrays, self._allowed(len(each), mask, is_batch), is_batch


def spaces_in(env: Any) -> _SpacePairs:
    """`env` is an environment, a function that makes one, or a name such as gym:CartPole-v1."""
    if is_environment(env):
        registry = BehaviorRegistry()
        kind_of("`env`", env)(env, registry, lambda: None)
        return _pairs(registry)
    settings = load_settings({}, overrides_of({"env": env})).env_settings
    if not settings.is_gym:
        raise SettingsError(
            f"`env` is {env}, but must be a Gymnasium or PettingZoo environment. For a Unity "
            "game, give what tiltyard.gymnasium_env returns."
        )
    return _spaces_of_game(settings)


def spaces_of_run(run: Path | None) -> _SpacePairs | None:
    """None for a Unity game or a scene. No module that a run names is imported for this."""
    written = read_document(run / layout.CONFIGURATION) if run else None
    if run and isinstance(written, dict) and isinstance(keys := written.get("env_settings"), dict):
        naming = {key: keys.get(key) for key in ("env_path", "env_args")}
        env = load_settings({}, naming).env_settings
        kind, *parts = str(env.env_path).split(":")
        if not env.is_gym:
            return None
        if kind == "gym" and len(parts) == 1:
            return _spaces_of_game(env)
        if f"{kind}:" == OBJECT_PREFIX and (saved := _read_spaces(run / SPACES)):
            return saved
    raise SettingsError(
        "predict needs the environment's spaces, and this model does not come with them. Give the "
        "environment to load_policy, as in load_policy(path, env=env)."
    )


def save_spaces(run: Path, env: EnvSettings) -> None:
    """An environment that was given as an object cannot be made again from the run's config."""
    behaviors = {name: [*map(_as_data, pair)] for name, pair in _spaces_of_game(env).items()}
    write_json(run / SPACES, {"format_version": _FORMAT_VERSION, "behaviors": behaviors})


def _spaces_of_game(env: EnvSettings) -> _SpacePairs:
    with closing(GymPool(env, [0], 0, {})) as pool:
        return _pairs(pool.registry)


def _pairs(registry: BehaviorRegistry) -> _SpacePairs:
    return {key.name: behavior.spaces for key, behavior in registry.behaviors.items()}


def _read_spaces(path: Path) -> _SpacePairs | None:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] != _FORMAT_VERSION:
            return None
        return {
            n: (_as_space(seen), _as_space(did)) for n, (seen, did) in saved["behaviors"].items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError):
        return None  # Gymnasium checks its arguments with assertions


def _as_data(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        keys = [key if isinstance(key, int) else str(key) for key in space.spaces]
        return {"kind": "Dict", "keys": keys, "parts": [*map(_as_data, space.spaces.values())]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [*map(_as_data, space.spaces)]}
    data = {"shape": [*map(int, space.shape)], "dtype": space.dtype.name}
    if isinstance(space, spaces.Box):
        low = _bounds(np.where(space.bounded_below, space.low, -np.inf))
        high = _bounds(np.where(space.bounded_above, space.high, np.inf))
        return data | {"kind": "Box", "low": low, "high": high}
    if isinstance(space, spaces.MultiBinary):
        return data | {"kind": "MultiBinary"}
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return data | {"kind": "Choices", "sizes": sizes.tolist(), "start": space.start.tolist()}


def _bounds(values: Array) -> list[str]:
    """As text, since JSON has no infinity. One stands for all if they are equal, as an image's."""
    distinct = np.unique(values)
    return [repr(float(value)) for value in (distinct if len(distinct) == 1 else values.flat)]


def _as_space(data: Mapping[str, Any]) -> Space:
    match data["kind"]:
        case "Dict":
            return spaces.Dict(list(zip(data["keys"], map(_as_space, data["parts"]), strict=True)))
        case "Tuple":
            return spaces.Tuple(map(_as_space, data["parts"]))
        case "Box":
            dtype = np.dtype(data["dtype"])
            exact = dtype if dtype.kind == "f" else np.float64
            bounds = (np.array(data[key], np.float64).astype(exact) for key in ("low", "high"))
            low, high = (np.resize(bound, data["shape"]) for bound in bounds)
            return spaces.Box(low, high, dtype=dtype.type)
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
    if data["shape"]:
        return spaces.MultiDiscrete(data["sizes"], data["dtype"], start=data["start"])
    return spaces.Discrete(data["sizes"], start=data["start"])
