"""An environment, or a function that makes one, given from Python in the place of a name."""

import copy
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from gymnasium.vector.utils import CloudpickleWrapper

from tiltyard.errors import SettingsError
from tiltyard.settings.game import OBJECT_PREFIX


class EnvObject(str):
    """A name that carries its factory, so that it goes wherever an `env_path` goes."""

    make: Callable[..., Any]

    def __new__(cls, name: str, make: Callable[..., Any]) -> Self:
        self = super().__new__(cls, name)
        self.make = make
        return self

    @classmethod
    def of(cls, given: Any) -> Self:
        """An environment is copied as it is now, so the caller's is never stepped or closed."""
        if not is_environment(given):
            title = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
            return cls(OBJECT_PREFIX + title, given)
        inner = getattr(given, "unwrapped", given)
        name = OBJECT_PREFIX + getattr(getattr(inner, "spec", None), "id", type(inner).__name__)
        try:
            return cls(name, partial(_copy_of, copy.deepcopy(given)))
        except Exception as error:
            raise SettingsError(
                f"{name} cannot be copied ({type(error).__name__}: {error}). Give --env a "
                "function that makes a new one at each call, such as lambda: gymnasium.make(...)."
            ) from error

    def __eq__(self, other: object) -> bool:
        """All lambdas have one name, but they are different games."""
        return super().__eq__(other) is True and getattr(other, "make", self.make) is self.make

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, since another process cannot import what a notebook has defined."""
        try:
            return _unpickled, (str(self), pickle.dumps(CloudpickleWrapper(self.make)))
        except Exception as error:
            raise SettingsError(
                f"{self} cannot be sent to another process ({type(error).__name__}: {error}). "
                "Give --env a function that itself opens all that the environment needs."
            ) from error


def is_environment(given: Any) -> bool:
    return hasattr(given, "step") and not isinstance(given, type)


def _copy_of(env: Any, /, **arguments: Any) -> Any:
    if arguments.keys() - {"render_mode"}:  # which a video asks for, and `env` may have already
        raise SettingsError(
            "An environment that is already made takes no --env-args. Give --env a function that "
            "makes it, or leave them out."
        )
    return copy.deepcopy(env)


def _unpickled(name: str, make: bytes) -> EnvObject:
    return EnvObject(name, pickle.loads(make).fn)
