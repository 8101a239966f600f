"""Which keys each section has, which mistakes are forgiven, and the rest in the user's terms."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tiltyard.algorithms.registry import TRAINERS
from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import (
    BehaviorSettings,
    CloningSettings,
    GAILSignal,
    LearnedSignal,
    RewardSignal,
    RewardSignals,
    RNDSignal,
    SelfPlaySettings,
)
from tiltyard.settings.document import ProblemReport
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.network import ENCODER_GROUP, Activation, MemorySettings, NetworkSettings
from tiltyard.settings.parameters import (
    SAMPLERS,
    CompletionCriteria,
    Lesson,
    ParameterSettings,
    RawFile,
    WrittenSampler,
)
from tiltyard.settings.run import (
    CheckpointSettings,
    DistributedSettings,
    RunSettings,
    TorchSettings,
)
from tiltyard.settings.section import KeyPath, Section, shown
from tiltyard.settings.tune import SearchRange

TOP = "the top level"
BEHAVIOR = "a behaviour"
PARAMETER = "an environment parameter"
LESSON = "a lesson"
RANGE = "a search range"

HYPERPARAMETERS = {name: trainer.settings for name, trainer in TRAINERS.items()}

# Where two sections share a key, a misplaced one is taken to belong to the first.
SECTIONS: dict[str, tuple[type[Section], ...]] = {
    TOP: (RunSettings,),
    BEHAVIOR: (BehaviorSettings,),
    "hyperparameters": tuple(HYPERPARAMETERS.values()),
    "network_settings": (NetworkSettings,),
    "memory": (MemorySettings,),
    "reward_signals": (RewardSignals,),
    "extrinsic": (RewardSignal,),
    "curiosity": (LearnedSignal,),
    "rnd": (RNDSignal,),
    "gail": (GAILSignal,),
    "self_play": (SelfPlaySettings,),
    "behavioral_cloning": (CloningSettings,),
    "env_settings": (EnvSettings,),
    "engine_settings": (EngineSettings,),
    "checkpoint_settings": (CheckpointSettings,),
    "torch_settings": (TorchSettings,),
    "distributed_settings": (DistributedSettings,),
    PARAMETER: (ParameterSettings, WrittenSampler, RawFile),
    LESSON: (Lesson,),
    "completion_criteria": (CompletionCriteria,),
    "value": (WrittenSampler, RawFile),
    "sampler_parameters": tuple(SAMPLERS.values()),
    RANGE: (SearchRange,),
}

KEYS = {
    section: list(dict.fromkeys(key for model in models for key in model.model_fields))
    for section, models in SECTIONS.items()
}
SWITCHES = {
    (section, key)
    for section, models in SECTIONS.items()
    for model in models
    for key, field in model.model_fields.items()
    if field.annotation in (bool, bool | None)
}

_OLD_KEYS = {
    "trainer": "it is now called trainer_type",
    "use_recurrent": "the LSTM is on exactly when network_settings has a memory section",
    "train_interval": "SAC now takes steps_per_update instead",
    "num_update": "SAC now takes steps_per_update instead",
    "use_curiosity": "list curiosity under reward_signals instead",
    "pretraining": "it is now called behavioral_cloning",
}
IGNORE_UNKNOWN_KEYS = {
    "network_settings",
    "memory",
    "self_play",
    "behavioral_cloning",
    "completion_criteria",
    "torch_settings",
}
# ML-Agents trains with lower numbers, to the effect of these.
_FLOORS = {
    ("self_play", "save_steps"): 1,
    ("self_play", "swap_steps"): 1,
    ("network_settings", "num_layers"): 0,
    ("completion_criteria", "min_lesson_length"): 0,
}
_SAMPLER_KEYS = set(WrittenSampler.model_fields)
_BOOL = TypeAdapter(bool)
_WANTED = {
    "greater_than": "a number above {gt}",
    "greater_than_equal": "a number of {ge} or more",
    "less_than": "a number below {lt}",
    "less_than_equal": "a number of {le} or less",
    "multiple_of": "a multiple of {multiple_of}",
    "string_type": "text",
    "string_too_short": "a name",
    "tuple_type": "a list, such as [a, b]",
    "too_short": "a list of {min_length} or more items",
    "too_long": "a list of {max_length} items",
}


def section_at(path: KeyPath) -> str | None:
    """The kind of mapping that lies at `path`, or None where the user chooses the keys."""
    match path:
        case ():
            return TOP
        case ("default_settings",) | ("behaviors", _):
            return BEHAVIOR
        case ("environment_parameters", _):
            return PARAMETER
        case ("tune", _):
            return RANGE
        case (*_, "curriculum", int()):
            return LESSON
        case (*_, str(name)) if name in KEYS:
            return name
    return None


def cure_for_unknown(path: KeyPath) -> str:
    section, key = section_at(path[:-1]), str(path[-1])
    known = KEYS.get(section or "", [])
    if key in known:  # of another trainer or sampler
        kinds = HYPERPARAMETERS if section == "hyperparameters" else SAMPLERS
        owners = [kind for kind, model in kinds.items() if key in model.model_fields]
        if owners:
            return f"it is for {' and '.join(owners)} only; remove it"
        return "give just one of a curriculum, a sampler and a file"
    if key in _OLD_KEYS:
        return _OLD_KEYS[key]
    if home := home_of(key):
        place = f"at {TOP}" if home == TOP else f"directly under {home}"
        return f"it belongs {place}; move it, or mend its indentation"
    if guess := closest(key, known):
        return f"did you mean {guess}?"
    for home, keys in KEYS.items():
        if guess := closest(key, keys, cutoff=0.85):
            return f"did you mean {guess}, under {home}?"
    return f"remove it, or use one of {', '.join(known)}"


def home_of(key: str) -> str | None:
    """The first kind of section that has this key."""
    return next((name for name, keys in KEYS.items() if key in keys), None)


def closest(word: str, choices: Collection[str], cutoff: float = 0.7) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[found[0]] if found else None


def require_known(
    key: str, known: Collection[str], refusal: str, otherwise: str = "", cutoff: float = 0.7
) -> None:
    """For a key that came from Python, not from a file. `otherwise` is the cure without a guess."""
    if key not in known:
        guess = closest(key, known, cutoff)
        cure = f"Did you mean {guess}?" if guess else otherwise
        raise SettingsError(f"{refusal} {key!r}. {cure}".rstrip())


def forgive(written: Any, report: ProblemReport, path: KeyPath = ()) -> Any:
    """A copy of `written` without the mistakes that ML-Agents lets pass. Each gets a warning."""
    if isinstance(written, list | tuple):
        return [forgive(item, report, (*path, i)) for i, item in enumerate(written)]
    if not isinstance(written, Mapping):
        return written
    section = section_at(path)
    is_sampler = written.keys() >= _SAMPLER_KEYS and "curriculum" not in written
    known = [*_SAMPLER_KEYS, "resampling_interval"] if is_sampler else KEYS.get(section or "", [])
    lenient = is_sampler or section in IGNORE_UNKNOWN_KEYS
    kept: dict[str, Any] = {}
    for name, value in written.items():
        key = str(name)
        here = (*path, key)
        if (section, key) == (BEHAVIOR, "framework"):  # in the configuration.yaml of some releases
            report.warn(here, "obsolete, so it is ignored; remove it")
        elif lenient and key not in known:
            if not report.is_flooded:
                report.warn(here, f"unknown key, so it is ignored; {cure_for_unknown(here)}")
        elif (section, key) == ("network_settings", "activation") and not _is_activation(value):
            # ML-Agents has no such key, so files that work there name any function.
            choices = ", ".join(Activation)
            report.warn(here, f"{shown(value)} is not one of {choices}, so it is ignored")
        elif (section, key) == ("network_settings", "encoder") and not _may_be_encoder(value):
            report.warn(
                here,
                f"{shown(value)} is neither MODULE:NAME nor an installed entry point of "
                f"{ENCODER_GROUP}, so it is ignored; for images, set vis_encode_type",
            )
        elif isinstance(value, int) and value < _FLOORS.get((section or "", key), value):
            kept[key] = _FLOORS[section or "", key]
            report.warn(here, f"{value} counts as {kept[key]}")
        elif (section, key) == (LESSON, "name") and value is None:
            kept[key] = f"Lesson{path[-1]}"
        elif (section, key) in SWITCHES and (key, value) != ("save_replay_buffer", None):
            kept[key] = read_switch(value, report, here)
        else:
            kept[key] = forgive(value, report, here)
    return kept


def ignore_unknown(path: KeyPath, known: Collection[str], report: ProblemReport) -> None:
    """For a key of an older format, whose sections are not today's."""
    if not report.is_flooded:
        guess = closest(str(path[-1]), known)
        cure = f"did you mean {guess}?" if guess else "remove it"
        report.warn(path, f"unknown key, so it is ignored; {cure}")


def _is_activation(value: Any) -> bool:
    return str(value).strip().lower() in list(Activation)


def _may_be_encoder(value: Any) -> bool:
    if not isinstance(value, str):
        return value is None
    return ":" in value or value in entry_points(group=ENCODER_GROUP).names


def read_switch(value: Any, report: ProblemReport, path: KeyPath) -> bool:
    try:
        return _BOOL.validate_python(value.strip() if isinstance(value, str) else value)
    except ValidationError:
        meaning = str(bool(value)).lower()
        report.warn(path, f"{shown(value)} counts as {meaning}; write true or false")
        return bool(value)


@contextmanager
def reporting(report: ProblemReport, path: KeyPath) -> Iterator[None]:
    """Turn a failure to validate what lies at `path` into problems of `report`."""
    try:
        yield
    except ValidationError as failure:
        errors = failure.errors()
        for error in errors:
            if not _follows_from_another(error, errors):
                here = (*path, *error["loc"])
                report.reject(here, error["msg"] if report.is_flooded else _explain(error, here))


def needs_keys(value: object) -> str:
    if value is None:
        return "it is empty; indent its keys below it, write {}, or remove it"
    return f"expected keys indented below it, each as `key: value`, but found {shown(value)}"


def _follows_from_another(error: ErrorDetails, errors: list[ErrorDetails]) -> bool:
    if error["type"] == "too_short":  # pydantic counts only the valid items
        here = error["loc"]
        return any(other is not error and other["loc"][: len(here)] == here for other in errors)
    return error["type"] == "default_factory_not_called"


def _is_a_behavior(value: object) -> bool:
    return isinstance(value, dict) and "trainer_type" in value


def _explain(error: ErrorDetails, path: KeyPath) -> str:
    value, context = error["input"], error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden" if path == ("default",):
            return "unknown key; it is now called default_settings"
        case "extra_forbidden" if len(path) == 1 and _is_a_behavior(value):
            return "unknown key; if it names a behaviour, put it under `behaviors:`"
        case "model_type" if path[:-1] == ("behaviors",) and path[-1] in KEYS[BEHAVIOR]:
            return "this key must be indented below the behaviour's name"
        case "extra_forbidden":
            return f"unknown key; {cure_for_unknown(path)}"
        case "missing":
            return "it is missing; add it"
        case "value_error":
            return str(context["error"])
        case "model_type" | "dict_type":
            return needs_keys(value)
        case "enum":
            choices = re.findall(r"'(\w+)'", context["expected"])
            guess = closest(str(value), choices, cutoff=0.6)
            question = f"; did you mean {guess}?" if guess else ""
            return f"{shown(value)} is not one of {', '.join(choices)}{question}"
        case kind if kind in _WANTED:
            bounds = {name: str(bound).removesuffix(".0") for name, bound in context.items()}
            return f"give {_WANTED[kind].format(**bounds)}, not {shown(value)}"
    return error["msg"]
