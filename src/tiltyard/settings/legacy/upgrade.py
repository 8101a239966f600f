"""Settings as a short config in today's form: what the user wrote, and no built-in defaults."""

import logging
from typing import Any

from tiltyard.settings.behavior import BehaviorSettings, over_defaults
from tiltyard.settings.parameters import ConstantSampler, ParameterSettings
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import Section

logger = logging.getLogger(__name__)

Keys = dict[str, Any]


def todays_form(settings: RunSettings) -> Keys:
    defaults = settings.default_settings
    if not settings.defaults_can_be_written:
        logger.warning(
            "`default` is left out, since some behaviours would now inherit reward signals that "
            "they did without. Each listed behaviour has its keys; add any other that you train."
        )
        defaults = None
    parameters = settings.environment_parameters or {}
    sections = {
        "default_settings": defaults and _written(defaults),
        "behaviors": {name: _entry(each, defaults) for name, each in settings.behaviors.items()},
        "environment_parameters": {name: _parameter(each) for name, each in parameters.items()},
    }
    config = sections | {
        key: value for key, value in _written(settings).items() if key not in sections
    }
    return {k: v for k, v in config.items() if v or (k == "default_settings" and defaults)}


def _written(section: Section) -> Keys:
    return section.model_dump(mode="json", exclude_unset=True)


def _entry(behavior: BehaviorSettings, defaults: BehaviorSettings | None) -> Keys:
    trainer = {"trainer_type": behavior.trainer_type.value}
    if defaults is None:
        return trainer | _written(behavior)
    inherited = over_defaults(defaults, trainer)
    return trainer | _changes(behavior.model_dump(mode="json"), _written(behavior), inherited)


def _changes(resolved: Keys, written: Keys, inherited: Keys) -> Keys:
    """The keys that give `resolved` when they are merged over `inherited`."""
    changes = {}
    for key, value in resolved.items():
        if isinstance(value, dict) and isinstance(inherited.get(key), dict):
            if inner := _changes(value, written.get(key) or {}, inherited[key]):
                changes[key] = inner
        elif inherited.get(key) is None:  # so nothing overrules the built-in defaults
            if written.get(key) is not None:
                changes[key] = written[key]
        elif value != inherited[key]:
            changes[key] = value
    return changes


def _parameter(parameter: ParameterSettings) -> Any:
    written = _written(parameter)
    for keys, lesson in zip(written["curriculum"], parameter.curriculum, strict=True):
        if isinstance(lesson.value, ConstantSampler):
            keys["value"] = lesson.value.value
        elif isinstance(keys["value"], dict) and "sampler_parameters" in keys["value"]:
            keys["value"]["sampler_parameters"] = _written(lesson.value)
        if lesson.completion_criteria is None:
            keys.pop("completion_criteria", None)
    written = {key: value for key, value in written.items() if value is not None}
    if len(parameter.curriculum) > 1:
        return written
    value = written.pop("curriculum")[0]["value"]
    return value | written if isinstance(value, dict) else value
