"""Taking nested spaces apart."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gymnasium import spaces

from tiltyard.errors import GameError

Space = spaces.Space[Any]

_SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """A space that holds no others, and the keys that lead to it."""

    path: tuple[Any, ...]
    space: Any

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def within(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value


def leaves(space: Space, role: str, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    """Depth first, in the spaces' own order. `role` names the whole space in a refusal."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from leaves(part, role, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, role, (*path, index))
    elif isinstance(space, _SUPPORTED):
        yield Leaf(path, space)
    else:
        kind = f"{type(space).__module__.partition('.')[0]}'s {type(space).__name__}"
        where = f" at {Leaf(path, space).name!r}" if path else ""
        raise GameError(
            f"The {role} has {kind}{where}, which is not supported. Use a wrapper to drop it, or "
            "to turn it into Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
        )
