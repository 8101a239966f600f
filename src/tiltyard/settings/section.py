"""The base of every settings section, and the value types that they share."""

import math
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values, which are trusted."""
        return self.model_copy(update=changes)


class Choice(StrEnum):
    """A set of lower-case words, read in any case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((word for word in cls if word == str(value).strip().lower()), None)


def _number(value: object) -> float | int:
    # YAML 1.1 reads 3e-4 and 1e6 as text, and users mean numbers.
    if isinstance(value, str):
        if "," in value:
            raise ValueError(f"{value!r} has a comma; write numbers like 0.001 or 1000000")
        try:
            value = float(value)
        except ValueError:
            raise ValueError(f"{value!r} is not a number") from None
    if value is None:
        raise ValueError("it has no value; give a number, or remove the key to get the default")
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{value!r} is not a number")
    if abs(value) > 1e300 or math.isnan(value):
        raise ValueError(f"{value!r} is not a finite number")
    return value


def _whole_number(value: object) -> int:
    return int(_number(value))


def _text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


Float = Annotated[float, BeforeValidator(_number)]
Int = Annotated[int, BeforeValidator(_whole_number)]  # fractions are cut off, as in ML-Agents
Text = Annotated[str, BeforeValidator(_text)]  # `run_id: 7` is a name
