"""Which settings a study varies and how far, and giving a config one trial's values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

from pydantic import BaseModel

from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.load import load_settings
from tiltyard.settings.overrides import SET
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import composed, printable
from tiltyard.settings.tune import SearchRange

_FEWEST_UPDATES = 12  # of an on-policy trial with the largest buffer


class Rounding(StrEnum):
    DIGITS = "digits"
    WHOLE = "whole"
    POWER_OF_TWO = "power of two"


class Dimension(BaseModel):
    """One setting, with either choices or a range."""

    name: str  # as --set takes it
    choices: list[Any] = []
    low: float = 0
    high: float = 0
    log: bool = False
    rounding: Rounding = Rounding.DIGITS

    def value_at(self, place: float) -> Any:
        """What a person would type for a draw, which is a number or the index of a choice."""
        if self.choices:
            return self.choices[int(place)]
        if self.rounding is Rounding.POWER_OF_TWO:
            return 2 ** round(math.log2(place))
        if self.rounding is Rounding.WHOLE:
            return int(place)
        scale = min(place, self.high - self.low) if self.log else self.high - self.low
        return min(max(round(place, 2 - math.floor(math.log10(scale))), self.low), self.high)

    def place_of(self, value: Any) -> float | None:
        """The nearest draw to a value, if there is any."""
        if self.choices:
            return self.choices.index(value) if value in self.choices else None
        if not isinstance(value, int | float):
            return None
        nearest = min(max(value, self.low), self.high)
        return round(nearest) if self.rounding is Rounding.WHOLE else nearest


def space_for(settings: RunSettings, behaviors: Sequence[str]) -> list[Dimension]:
    """The `tune` section, or else the usual space of each of these, none of which is auto."""
    if settings.tune:
        return [_written(settings, key, span) for key, span in settings.tune.items()]
    space = []
    for name in behaviors:
        behavior = settings.behaviors[name]
        prefix = f"behaviors.{name}." if len(settings.behaviors) > 1 else ""
        has_weights = bool(behavior.init_path or settings.checkpoint_settings.initialize_from)
        usual = [*_of_trainer(behavior), *_of_discount(behavior)]
        usual += [] if has_weights else _of_networks(behavior)
        space += [each.model_copy(update={"name": prefix + each.name}) for each in usual]
    return space


def check_section(settings: RunSettings) -> None:
    """Which keys an auto behaviour has shows only once its game has connected."""
    is_auto = any(each.is_auto for each in settings.behaviors_by_place.values())
    for key, span in (settings.tune or {}).items():
        if not (is_auto and "hyperparameters." in key):
            _written(settings, key, span)


def with_values(settings: RunSettings, values: Mapping[str, Any]) -> RunSettings:
    try:
        return load_settings(settings.as_given(), {SET: values}, quietly=True)
    except SettingsError as error:
        raise SettingsError(str(error).replace("--set ", "tune: ")) from None


def value_of(settings: RunSettings, key: str) -> Any:
    """Where a key reaches several behaviours, the value of the first that has it."""
    for inner, behavior in _reached(settings, key):
        value: Any = behavior.model_dump(mode="json")
        for part in inner.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def _reached(settings: RunSettings, key: str) -> Iterator[tuple[str, BehaviorSettings]]:
    """Each behaviour that a key may mean, with the rest of the key."""
    places = {f"behaviors.{name}.": each for name, each in settings.behaviors.items()}
    if settings.default_settings:
        places["default_settings."] = settings.default_settings
    key = composed(key)
    for place, behavior in places.items():
        if key.startswith(place) or key.partition(".")[0] in BehaviorSettings.model_fields:
            yield key.removeprefix(place), behavior


def _written(settings: RunSettings, key: str, span: SearchRange) -> Dimension:
    """Its values are checked as the config's own are, and take the setting's type."""
    values = []
    for value in span.choices or (span.min, span.max):
        changed = with_values(settings, {key: value})
        if not any(_reached(changed, key)) or key.endswith("max_steps"):
            raise SettingsError(
                f"tune: {printable(key)} would change the game or the run, so the trials would "
                "not compare. Tune only the keys of behaviours, other than max_steps."
            )
        values.append(value_of(changed, key))
    if span.choices:
        return Dimension(name=key, choices=values)
    if not all(type(value) in (int, float) for value in values) or values[0] == values[1]:
        raise SettingsError(f"tune: {printable(key)} has no such range. Give a list of values.")
    rounding = Rounding.WHOLE if isinstance(values[0], int) else Rounding.DIGITS
    return Dimension(name=key, low=values[0], high=values[1], log=span.log, rounding=rounding)


def _of_trainer(behavior: BehaviorSettings) -> Iterator[Dimension]:
    """It goes by the keys that the trainer has, so a new trainer needs no entry."""
    hyper = behavior.hyperparameters
    smallest_batch = _power_of_two(max(behavior.sequence_length, 32), math.ceil)
    if hyper.replays:
        batch = max(smallest_batch, 64)
        usual = [_log("learning_rate", 1e-4, 5e-3), _size("batch_size", batch, 4 * batch)]
    else:
        # No batch is above any buffer, and even a short trial makes several updates.
        largest = min(_power_of_two(max(behavior.max_steps / _FEWEST_UPDATES, 1)), 32768)
        smallest = max(largest // 8, 4 * smallest_batch)
        usual = [
            _log("learning_rate", 5e-5, 3e-3),
            _size("batch_size", max(smallest // 16, smallest_batch), smallest),
            _size("buffer_size", smallest, max(largest, 2 * smallest)),
        ]
    usual += [
        Dimension(name="num_epoch", low=3, high=10, log=True, rounding=Rounding.WHOLE),
        _log("beta", 1e-4, 3e-2),
        Dimension(name="epsilon", low=0.1, high=0.3),
        Dimension(name="lambd", low=0.85, high=0.99),
        _log("tau", 0.002, 0.1),
        _log("init_entcoef", 0.01, 1.0),
        Dimension(name="n_step", low=1, high=10, rounding=Rounding.WHOLE),
    ]
    # More updates nearly always win by steps, and cost time, so this stays near the user's own.
    if isinstance(ratio := getattr(hyper, "steps_per_update", None), float):
        usual.append(_log("steps_per_update", ratio / 2, 2 * ratio))
    for each in usual:
        if each.name in type(hyper).model_fields:
            yield each.model_copy(update={"name": f"hyperparameters.{each.name}"})


def _of_discount(behavior: BehaviorSettings) -> Iterator[Dimension]:
    """From a quarter of the config's horizon to twice it, since only the user knows the game."""
    signal = behavior.reward_signals.extrinsic
    if signal and 0.8 <= signal.gamma < 1:
        low, high = (round(1 - (1 - signal.gamma) * factor, 8) for factor in (4, 0.5))
        yield Dimension(name="reward_signals.extrinsic.gamma", low=low, high=high)


def _of_networks(behavior: BehaviorSettings) -> Iterator[Dimension]:
    widths = {
        "network_settings.hidden_units": behavior.network_settings.hidden_units,
        "hyperparameters.critic_hidden_units": getattr(
            behavior.hyperparameters, "critic_hidden_units", None
        ),
    }
    for key, width in widths.items():
        if isinstance(width, int):  # a list of widths is a design of the user's
            middle = _power_of_two(max(width, 16))
            yield _size(key, middle // 2, 2 * middle)


def _log(name: str, low: float, high: float) -> Dimension:
    return Dimension(name=name, low=low, high=high, log=True)


def _size(name: str, low: int, high: int) -> Dimension:
    """The margins give the two ends the same chance as the powers between them."""
    return Dimension(
        name=name, low=low / 1.4, high=high * 1.4, log=True, rounding=Rounding.POWER_OF_TWO
    )


def _power_of_two(number: float, rounded: Any = round) -> int:
    return int(2 ** rounded(math.log2(number)))
