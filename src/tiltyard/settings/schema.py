"""A JSON Schema of configs for editors, and reading the settings' models for it."""

from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from tiltyard.algorithms.registry import TRAINERS
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.legacy.parameters import OLD_SECTIONS
from tiltyard.settings.parameters import SAMPLERS
from tiltyard.settings.validation import (
    BEHAVIOR,
    HYPERPARAMETERS,
    IGNORE_UNKNOWN_KEYS,
    LESSON,
    PARAMETER,
    RANGE,
    SECTIONS,
    TOP,
)

Schema = dict[str, Any]

KINDS: dict[str, dict[Any, Any]] = {
    "hyperparameters": HYPERPARAMETERS,
    "sampler_parameters": SAMPLERS,
}
_CHILDREN = {
    "default_settings": BEHAVIOR,
    "behaviors": BEHAVIOR,
    "environment_parameters": PARAMETER,
    "curriculum": LESSON,
    "tune": RANGE,
}
BOUNDS = {
    "gt": ("exclusiveMinimum", "above"),
    "ge": ("minimum", "from"),
    "lt": ("exclusiveMaximum", "below"),
    "le": ("maximum", "up to"),
    "multiple_of": ("multipleOf", "a multiple of"),
}
# Editors and YAML versions disagree on which of 3e-4, 1_000 and yes are text.
_NUMBER = {"type": ["number", "string"], "pattern": r"^\s*[-+]?[\d_.]+([eE][-+]?\d+)?\s*$"}
_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off")


def schema() -> Schema:
    sections = {section: _section(section, models) for section, models in SECTIONS.items()}
    behavior = sections[BEHAVIOR]
    behavior["properties"]["framework"] = {"description": "Obsolete."}
    behavior["allOf"] = _keys_by_kind("trainer_type", "hyperparameters")
    sections[TOP]["properties"] |= {key: {"description": "From 0.17."} for key in OLD_SECTIONS}
    sections[RANGE]["type"] = ["object", "array"]
    sections[LESSON]["required"] = ["name", "value"]
    sections["completion_criteria"]["required"] = ["behavior"]
    sections["completion_criteria"]["properties"]["threshold"]["pattern"] += "|^-?inf$"
    for name in (PARAMETER, "value"):  # a bare number will do, and a sampler may have stray keys
        sections[name] |= _NUMBER | {"type": ["object", *_NUMBER["type"]]}
        sections[name]["allOf"] = _keys_by_kind("sampler_type", "sampler_parameters")
        del sections[name]["additionalProperties"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A tiltyard or ML-Agents config",
        **sections.pop(TOP),
        "definitions": {name.split()[-1]: keys for name, keys in sections.items()},
    }


def _section(section: str, models: Any) -> Schema:
    """No key is required, since `default_settings` may give it."""
    properties: Schema = {}
    for model in models:
        for key, field in model.model_fields.items():
            properties.setdefault(key, _property(section, key, field))
    lenient = section in IGNORE_UNKNOWN_KEYS
    return {"type": "object", "properties": properties, "additionalProperties": lenient}


def _keys_by_kind(kind_key: str, section: str) -> list[Schema]:
    return [
        {
            "if": {"properties": {kind_key: {"const": kind}}, "required": [kind_key]},
            "then": {"properties": {section: {"propertyNames": {"enum": [*model.model_fields]}}}},
        }
        for kind, model in KINDS[section].items()
    ]


def _property(section: str, key: str, field: FieldInfo) -> Schema:
    options = field_options(field)
    if child := child_of(section, key):
        inner: Schema = {"$ref": f"#/definitions/{child.split()[-1]}"}
        if get_origin(options[0]) is dict:
            inner = {"type": "object", "additionalProperties": inner}
        elif get_origin(options[0]) is tuple:
            inner = {"type": "array", "items": inner}
        may_be_off = NoneType in options and section != "reward_signals"
        forms = [inner, {"type": "null"}] if may_be_off else [inner]
    else:
        forms = [form for option in options for form in _forms(option, field)]
    described: Schema = {"description": field.description} if field.description else {}
    if isinstance(field.default, bool | int | float | str):
        described["default"] = field.default
    return described | (
        forms[0] if len(forms) == 1 and "$ref" not in forms[0] else {"anyOf": forms}
    )


def _forms(option: Any, field: FieldInfo) -> list[Schema]:
    if option is bool:
        return [{"type": "boolean"}, {"enum": [0, 1]}, _in_any_case(_SWITCH_WORDS)]
    if words := words_of(option):
        return [{"enum": words}, _in_any_case(words)]
    if option in (int, float):
        return [_NUMBER | {BOUNDS[name][0]: bound for name, bound in bounds_of(field).items()}]
    if get_origin(option) is tuple:
        return [{"type": "array"}]
    return [{"type": "null" if option is NoneType else ["string", "number"]}]


def _in_any_case(words: Any) -> Schema:
    spelled = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return {"type": "string", "pattern": f"^({'|'.join(spelled)})$"}


def child_of(section: str, key: str) -> str | None:
    """The section that a key holds."""
    name = _CHILDREN.get(key, key)
    return name if name in SECTIONS and section != "sampler_parameters" else None


def _options(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for part in get_args(annotation) for option in _options(part)]
    return [annotation]


def field_options(field: FieldInfo) -> list[Any]:
    is_trainer = field is BehaviorSettings.model_fields["trainer_type"]
    return [Literal[tuple(TRAINERS)]] if is_trainer else _options(field.annotation)


def words_of(option: Any) -> list[str]:
    if isinstance(option, type) and issubclass(option, Enum):
        return [word.value for word in option]
    return list(get_args(option)) if get_origin(option) is Literal else []


def bounds_of(field: FieldInfo) -> dict[str, float]:
    return {n: getattr(rule, n) for rule in field.metadata for n in BOUNDS if hasattr(rule, n)}
