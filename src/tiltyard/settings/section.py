"""The base of every settings section, its value types, and how messages quote a config."""

import math
import numbers
import os
import reprlib
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

KeyPath = tuple[str | int, ...]

_LARGEST = 1e300


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values, which are trusted."""
        return self.model_copy(update=changes)

    def changed_from(self, base: "Section | None") -> dict[str, Any]:
        """The keys that differ from those of `base`, or else from their defaults, as plain data."""
        changed: dict[str, Any] = {}
        written = self.model_dump(mode="json")
        for key, field in type(self).model_fields.items():
            value = getattr(self, key)
            if base is None:
                usual = field.get_default(call_default_factory=True, validated_data=dict(self))
            else:
                usual = getattr(base, key)
            if isinstance(value, Section):
                # Which class a trainer's hyperparameters have is not known to their default.
                alike = usual if isinstance(usual, type(value)) else None
                if (keys := value.changed_from(alike)) or usual is None:
                    changed[key] = keys
            elif value != usual:
                changed[key] = written.get(key)
        return changed


class Choice(StrEnum):
    """A set of lower-case words, read in any case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((word for word in cls if word == str(value).strip().lower()), None)


def shown(value: object) -> str:
    """A value for a message: short, and with control codes escaped."""
    if value is None:
        return "an empty value"
    return str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


def dotted(path: Iterable[str | int]) -> str:
    parts = (f"[{key}]" if isinstance(key, int) else f".{printable(key)}" for key in path)
    return "".join(parts).removeprefix(".")


def printable(text: str) -> str:
    """Text from a file, short and with no codes that a terminal would act on."""
    short = text if len(text) <= 200 else text[:200] + "..."
    return short if short.isprintable() else repr(short)


def local_path(written: str) -> Path:
    """A path from a config, which may have been written on Windows."""
    return Path(written.replace("\\", "/"))


def composed(name: str) -> str:
    """A behaviour's name with its accents as typed: macOS's file names split them off."""
    return unicodedata.normalize("NFC", name)


def _number(value: object) -> float | int:
    # YAML 1.1 reads 3e-4 and 1e6 as text, and users mean numbers.
    if isinstance(value, str):
        if "," in value:
            raise ValueError(f"{shown(value)} has a comma; write numbers like 0.001 or 1000000")
        try:
            value = float(value)
        except ValueError:
            raise ValueError(f"{shown(value)} is not a number") from None
    elif isinstance(value, numbers.Real) and not isinstance(value, int):  # numpy's too
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if value is None:
        raise ValueError("it has no value; give a number, or remove the key to get the default")
    if not isinstance(value, int | float):
        raise ValueError(f"{shown(value)} is not a number")
    if abs(value) > _LARGEST or math.isnan(value):
        raise ValueError(f"{shown(value)} is not a finite number")
    return int(value) if isinstance(value, bool) else value


def _threshold(value: Any) -> float | int:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(float(value)) > _LARGEST:
            return float(value)
    return _number(value)


def _whole_number(value: object) -> int:
    return int(_number(value))


def _text(value: object) -> object:
    return str(value) if isinstance(value, int | float | os.PathLike) else value


Float = Annotated[float, BeforeValidator(_number)]
Threshold = Annotated[  # it may be infinite, which JSON can hold only as text
    float,
    Field(allow_inf_nan=True),
    BeforeValidator(_threshold),
    PlainSerializer(lambda value: str(value) if math.isinf(value) else value, when_used="json"),
]
Int = Annotated[int, BeforeValidator(_whole_number)]  # fractions are cut off, as in ML-Agents
Text = Annotated[str, BeforeValidator(_text)]  # `run_id: 7` is a name
