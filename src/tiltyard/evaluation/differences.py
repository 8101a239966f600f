"""The settings in which runs differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tiltyard.evaluation.runs import BOOKKEEPING
from tiltyard.settings.parameters import ConstantSampler, ParameterSettings, ParameterValue
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import KeyPath, dotted

VARIES = "varies"

Settings = dict[KeyPath, Any]  # a section that is present has the value True

_PARAMETERS = ("environment_parameters",)


def flat_settings(settings: RunSettings, behavior: str) -> Settings:
    """Those that bear on one behaviour. Its own keys have no prefix, as for --set."""
    sections = settings.model_dump(mode="json", exclude={"default_settings", "behaviors"})
    parameters = settings.environment_parameters or {}
    sections["environment_parameters"] = {name: _brief(each) for name, each in parameters.items()}
    return dict(_flatten(settings.for_behavior(behavior).model_dump(mode="json") | sections, ()))


def shared_by(seeds: Sequence[Settings]) -> Settings:
    return {
        path: value if all(other.get(path) == value for other in seeds) else VARIES
        for seed in seeds
        for path, value in seed.items()
    }


def differences(experiments: Sequence[Settings]) -> list[dict[str, Any]]:
    """For each experiment, its values of the settings that differ; None where it has none.

    A section that only some have is one difference, and so is another trainer with its own keys.
    """
    differing = []
    for path in dict.fromkeys(path for each in experiments for path in each):
        if path[0] == "hyperparameters":
            concerned = [each for each in experiments if path in each]
        else:
            concerned = [each for each in experiments if not path[1:] or each.get(path[:-1])]
        if any(each.get(path) != concerned[0].get(path) for each in concerned):
            differing.append(path)
    return [{dotted(path): each.get(path) for path in differing} for each in experiments]


def _flatten(section: Mapping[Any, Any], place: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in section.items():
        if key in BOOKKEEPING and place != _PARAMETERS:  # a game may call a parameter `seed`
            continue
        if isinstance(value, dict):
            yield (*place, key), True
            yield from _flatten(value, (*place, key))
        else:
            yield (*place, key), value


def _brief(parameter: ParameterSettings) -> object:
    lessons = parameter.curriculum
    if len(lessons) == 1:
        return _brief_value(lessons[0].value)
    return {
        "curriculum": {
            index: each.model_dump(mode="json") | {"value": _brief_value(each.value)}
            for index, each in enumerate(lessons)
        }
    }


def _brief_value(value: ParameterValue) -> float | str:
    return value.value if isinstance(value, ConstantSampler) else str(value)
