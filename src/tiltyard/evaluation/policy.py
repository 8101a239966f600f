"""`tiltyard.load_policy`: acting from a saved model."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from tiltyard.errors import CheckpointError, GameError
from tiltyard.evaluation.models import by_behavior, find_models, run_around
from tiltyard.settings.arguments import naming_arguments
from tiltyard.specs import Actions, ActionSpec, Array, Shapes

if TYPE_CHECKING:
    from tiltyard.evaluation.spaces import Spaces


class SavedModel(Protocol):
    """What a policy needs of a checkpoint or an ONNX file."""

    actions: ActionSpec
    memory_size: int
    shapes: Shapes

    def takes(self, shapes: Shapes) -> bool:
        """Whether it can act on observations of these shapes."""

    def __call__(
        self,
        observations: Sequence[Array],  # [N, *shape] float32, not normalised
        allowed: Array,  # [N, choices] bool
        memory: Array,  # [N, memory_size] float32
    ) -> tuple[Actions, Array]:
        """The actions as the game gets them, and the next memory."""


class Policy:
    """One behaviour's trained policy. See `load_policy`."""

    def __init__(self, network: SavedModel, spaces: Callable[[], "Spaces"] | None = None) -> None:
        self._network = network
        self._spaces = spaces
        self._memory: Array | None = None  # of `predict`; `act` keeps no state

    @property
    def memory_size(self) -> int:
        """The floats that each agent remembers; 0 for a policy without memory."""
        return self._network.memory_size

    @naming_arguments
    def predict(self, observation: Any, mask: Any = None) -> Any:
        """The action that `env.step` takes, for an observation that the environment returned.

        A vector environment's batch gives a batch. `mask` is an action mask, such as
        `info["action_mask"]`. A policy with memory needs `reset` as each episode starts.
        """
        assert self._spaces, "only load_policy finds them"
        spaces = self._spaces()
        observations, allowed, is_batch = spaces.read(observation, mask)
        if self._memory is not None and len(self._memory) != len(allowed):
            self._memory = None
        actions, self._memory = self.act(observations, allowed, self._memory)
        return spaces.action(actions, is_batch)

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Make `predict` forget the episode. In a batch, `ended` is true where one has ended."""
        if ended is None or self._memory is None:
            self._memory = None
        else:
            flags = _table("ended", np.ravel(ended), np.zeros(len(self._memory), np.bool_))
            self._memory = self._memory * ~flags[:, None]

    def act(
        self,
        observations: Sequence[ArrayLike] | Array,
        allowed: ArrayLike | None = None,
        memory: ArrayLike | None = None,
    ) -> tuple[Actions, Array]:
        """Decide for N agents. Returns their actions, and the memory for their next decision.

        `observations` has an array [N, *shape] for each sensor; one sensor's may stand alone.
        Images have their channels first, as uint8 or as floats from 0 to 1.
        `allowed` [N, choices] is true where a choice may be taken, with the branches side by side.
        `memory` [N, memory_size] is zero at the start of an episode, which is the default.
        """
        network = self._network
        sensors = [observations] if isinstance(observations, np.ndarray) else observations
        arrays = [_as_floats(values) for values in sensors]
        if not network.takes([values.shape[1:] for values in arrays]) or any(
            len(values) != len(arrays[0]) for values in arrays
        ):
            raise GameError(
                f"The policy takes observations shaped {_batched(network.shapes)} for N agents, "
                f"but got {[values.shape for values in arrays]}. Give one array for each sensor, "
                "with a row for each agent, and images with their channels first."
            )
        rows, spec = len(arrays[0]), network.actions
        masks = _table("allowed", allowed, np.ones((rows, spec.choices), np.bool_))
        remembered = _table("memory", memory, np.zeros((rows, network.memory_size), np.float32))
        if not rows:
            continuous = np.zeros((0, spec.continuous), np.float32)
            return Actions(continuous, np.zeros((0, len(spec.branches)), np.int32)), remembered
        return network(arrays, masks, remembered)


@naming_arguments
def load_policy(
    path: str | os.PathLike[str],
    behavior: str | None = None,
    *,
    deterministic: bool = False,
    seed: int | None = None,
    encoder: str | None = None,
    env: Any = None,
) -> Policy:
    """The policy in a run folder, a checkpoint or an ONNX file.

    `behavior` chooses among those of a run. A `deterministic` policy takes its likeliest actions.
    Any other draws them as in training, and a `seed` makes the draws repeatable.
    `encoder` is the MODULE:NAME of a checkpoint's own encoder, which is never imported unasked.
    `env` tells `predict` the spaces, where the run does not: an environment, a factory or a name.
    """
    source = Path(path).expanduser()
    models = find_models(source)
    if source.is_file() or (behavior is None and len(models) == 1):
        file: Path | None = next(iter(models.values()))
    else:
        file = None if behavior is None else by_behavior(models, behavior.partition("?team=")[0])
    if file is None:
        raise CheckpointError(
            f"{source} has the behaviours {', '.join(map(repr, models))}"
            + ("" if behavior is None else f", and not {behavior!r}")
            + ". Choose one with `behavior`."
        )
    encoders = [] if encoder is None else [encoder]
    network = load_model(file, deterministic, np.random.default_rng(seed), encoders)
    name = behavior or next(name for name in models if models[name] == file)
    spaces = cache(partial(_find_spaces, network, file, name, env))
    if env is not None:
        spaces()  # so that a wrong one is refused now
    return Policy(network, spaces)


def _find_spaces(network: SavedModel, file: Path, behavior: str, env: Any) -> "Spaces":
    from tiltyard.envs.gym.behaviors import GymBehavior
    from tiltyard.evaluation.spaces import GymSpaces, Spaces, spaces_in, spaces_of_run

    pairs = spaces_of_run(run_around(file)) if env is None else spaces_in(env)
    if pairs is None:
        return Spaces(behavior, network.shapes, network.actions)
    if len(pairs) != 1 and behavior not in pairs:
        raise GameError(
            f"The environment has the behaviours {list(pairs)}, and not {behavior!r}. Choose one "
            "with `behavior`."
        )
    found = GymBehavior(behavior, *pairs.get(behavior, next(iter(pairs.values()))))
    shapes = [sensor.shape for sensor in found.spec.observations]
    if not network.takes(shapes) or network.actions != found.spec.actions:
        raise GameError(
            f"{file} does not fit an environment that observes {found.spaces[0]} and acts in "
            f"{found.spaces[1]}. Give `env` the one that it was trained in, with the same wrappers."
        )
    return GymSpaces(found)


def load_model(
    file: Path, deterministic: bool, random: np.random.Generator, encoders: Sequence[str]
) -> SavedModel:
    """Only a checkpoint needs torch."""
    if file.suffix.lower() == ".onnx":
        from tiltyard.evaluation.onnx_model import OnnxModel

        return OnnxModel(file, deterministic, random)
    from tiltyard.evaluation.checkpoint_model import CheckpointModel

    return CheckpointModel(file, deterministic, random, encoders)


def _as_floats(values: ArrayLike) -> Array:
    """Always a copy: torch wants arrays that it may write to."""
    array = np.asarray(values)
    floats = array.astype(np.float32, order="C")
    if array.dtype == np.uint8 and array.ndim == 4:
        floats /= 255
    return floats


def _table(name: str, given: ArrayLike | None, default: Array) -> Array:
    if given is None:
        return default
    table = np.array(given, default.dtype, order="C")
    if table.shape != default.shape:
        raise GameError(
            f"The policy needs `{name}` shaped {default.shape}, with a row for each agent, "
            f"but got {table.shape}."
        )
    return table


def _batched(shapes: Shapes) -> str:
    return "[" + ", ".join(f"(N, {', '.join(map(str, shape))})" for shape in shapes) + "]"
