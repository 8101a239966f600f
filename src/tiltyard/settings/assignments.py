"""`--set KEY=VALUE`, and `overrides` in Python: any key of a config, named by its dotted path."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tiltyard.algorithms.registry import AUTO, TRAINERS
from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import trainer_of
from tiltyard.settings.document import ProblemReport, read_value
from tiltyard.settings.overrides import SET, behavior_places, with_trainer
from tiltyard.settings.section import KeyPath, composed, dotted, shown
from tiltyard.settings.validation import (
    BEHAVIOR,
    KEYS,
    PARAMETER,
    TOP,
    closest,
    cure_for_unknown,
    forgive,
    home_of,
    section_at,
)

_NAMED = {"behaviors": BEHAVIOR, "environment_parameters": PARAMETER}  # users choose their keys
_PARENTS = {
    "memory": "network_settings",
    **dict.fromkeys(KEYS["reward_signals"], "reward_signals"),
}
# They decide which config is read, so they must be known before there is one.
_AS_FLAGS = {
    "env_settings": ("env_path", "env_args"),
    "checkpoint_settings": ("resume", "run_id", "results_dir", "num_runs"),
}


class _WrongKeyError(Exception):
    pass


def read_assignment(word: str) -> tuple[str, Any]:
    """The key and the value of one KEY=VALUE."""
    if len(word) > 1 and word[0] == word[-1] == "'":  # cmd.exe leaves such quotes in place
        word = word[1:-1]
    key, *value = (part.strip() for part in re.split(r"(?<!\?team)=", word, maxsplit=1))
    if not (key and value):
        raise SettingsError(
            f"--set takes KEY=VALUE, such as hyperparameters.learning_rate=1e-3, not {word!r}. "
            "If there is a space in it, put the whole in double quotes."
        )
    return key, read_value(value[0], f"--set {key}")


def with_early_flags(overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same, where assignments that name the game or the run have become their flags."""
    if SET not in overrides:
        return overrides
    flags, assigned = dict(overrides), dict(overrides[SET])
    for section, keys in _AS_FLAGS.items():
        if isinstance(nested := assigned.get(section), Mapping):
            del assigned[section]
            assigned |= {f"{section}.{key}": value for key, value in nested.items()}
        flags |= {k: assigned.pop(f"{section}.{k}") for k in keys if f"{section}.{k}" in assigned}
    return flags | {SET: assigned}


def apply_assignments(
    written: dict[str, Any], assigned: Mapping[str, Any], report: ProblemReport
) -> dict[str, Any]:
    """Write them into a config before it is checked. Of two for one key, the later wins."""
    leaves = [leaf for key, value in assigned.items() for leaf in _leaves(str(key), value)]
    # A change of trainer drops the old one's tuning, which must not take the new one's along.
    for key, value in sorted(leaves, key=lambda leaf: not leaf[0].endswith("trainer_type")):
        label = f"--set {key}"
        try:
            written, paths = _places(key, written)
            for path in paths:
                report.flags[path] = label
                written = _assigned(written, path, value, report)
        except _WrongKeyError as error:
            report.flags[SET, key] = label
            report.reject((SET, key), str(error))
    return written


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A mapping adds to its section. Only a parameter is replaced whole, as it has rival forms."""
    if isinstance(value, Mapping) and value and not key.startswith("environment_parameters."):
        for inner, each in value.items():
            yield from _leaves(f"{key}.{inner}", each)
    else:
        yield key, value


def _places(key: str, written: dict[str, Any]) -> tuple[dict[str, Any], list[KeyPath]]:
    """The config, with any behaviour that the key adds to it, and the paths that the key means."""
    first, *rest = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    if first in KEYS[BEHAVIOR]:
        inner = _checked(("default_settings",), [first, *rest])[1:]
        # The defaults go first when a signal is removed, as no behaviour can lack one of theirs.
        places = _takers(written, inner)[:: -1 if first == "reward_signals" else 1]
        return written, [(*place, *inner) for place in places]
    if first not in KEYS[TOP]:
        raise _WrongKeyError(f"unknown key; {_cure_for_first(first, key, written)}")
    if first not in _NAMED or not rest:
        return written, [_checked((first,), rest)]
    listed = written[first] if isinstance(written.get(first), dict) else {}
    name, rest = _name_and_rest(rest, listed, _NAMED[first])
    if first == "behaviors" and name not in listed:
        written = _with_behavior(written, name, listed)
    return written, [_checked((first, name), rest)]


def _name_and_rest(parts: list[str], listed: dict[str, Any], kind: str) -> tuple[str, list[str]]:
    """A name may have dots: it is the longest that is listed, or else it ends before a key."""
    names = {composed(name): name for name in listed}
    ends = [end for end in range(1, len(parts)) if parts[end] in KEYS[kind]]
    for end in range(len(parts), 0, -1):
        name = composed(".".join(parts[:end]))
        if name in names and (end in (*ends, len(parts)) or (kind == BEHAVIOR and not ends)):
            return names[name], parts[end:]
    end = ends[0] if ends else 1 if kind == BEHAVIOR else len(parts)
    return ".".join(parts[:end]), parts[end:]


def _with_behavior(written: dict[str, Any], name: str, listed: dict[str, Any]) -> Any:
    if "?team=" in name:
        raise _WrongKeyError("leave out the ?team= suffix; a behaviour's teams share its settings")
    if name in KEYS[BEHAVIOR]:
        raise _WrongKeyError("put a name after `behaviors.`, or leave that out to reach them all")
    if written.get("default_settings") is None:
        guess = closest(name, listed, cutoff=0.6)
        cure = f"did you mean {guess}?" if guess else f"it has {', '.join(listed) or 'none'}"
        raise _WrongKeyError(f"the config has no behaviour {shown(name)}; {cure}")
    return _put(written, ("behaviors", name), written["default_settings"])


def _checked(path: KeyPath, parts: list[str]) -> KeyPath:
    """Unknown keys are refused even where a file's are not, as ML-Agents has no such lines."""
    for part in parts:
        section = section_at(path)
        if path[-1] == "curriculum" and part.isdecimal():
            path = (*path, int(part))
        elif section is None:
            raise _WrongKeyError(f"{path[-1]} has no key {shown(part)}; give it a value as a whole")
        elif part not in KEYS[section]:
            raise _WrongKeyError(f"unknown key; {_cure((*path, part))}")
        else:
            path = (*path, part)
    return path


def _cure_for_first(first: str, key: str, written: dict[str, Any]) -> str:
    if any(key.startswith(f"{place[-1]}.") for place in behavior_places(written)):
        return f"did you mean behaviors.{key}?"
    if not home_of(first) and (guess := closest(first, [*KEYS[BEHAVIOR], *KEYS[TOP]])):
        return f"did you mean {guess}?"
    return _cure(("default_settings", first))


def _cure(path: KeyPath) -> str:
    key, home = str(path[-1]), home_of(str(path[-1]))
    if home is None:
        return cure_for_unknown(path)
    if home in (TOP, BEHAVIOR):
        return f"did you mean {key}, with nothing before it?"
    if home in _PARENTS or home in KEYS[BEHAVIOR] or home in KEYS[TOP]:
        return f"did you mean {dotted(filter(None, (_PARENTS.get(home), home, key)))}?"
    return f"it belongs under {home}"


def _takers(written: dict[str, Any], inner: KeyPath) -> list[KeyPath]:
    """Every behaviour, but for a hyperparameter only those whose trainer has it, if any does."""
    if not (places := behavior_places(written)):
        raise _WrongKeyError("the config has no behaviour to give it to; add default_settings")
    if inner[0] != "hyperparameters" or not inner[1:]:
        return places
    specs = {place: TRAINERS.get(_trainer_at(written, place)) for place in places}
    takers = [p for p, spec in specs.items() if spec and inner[1] in spec.settings.model_fields]
    return takers or places


def _trainer_at(written: dict[str, Any], place: KeyPath) -> str:
    defaults = _section(written, ("default_settings",))
    return trainer_of(_section(written, place), trainer_of(defaults))


def _section(written: Any, path: KeyPath) -> dict[str, Any]:
    for key in path:
        written = written.get(key) if isinstance(written, dict) else None
    return written if isinstance(written, dict) else {}


def _assigned(written: dict[str, Any], path: KeyPath, value: Any, report: ProblemReport) -> Any:
    depth = {"default_settings": 1, "behaviors": 2}.get(str(path[0]), len(path))
    place, inner = path[:depth], path[depth:]
    match inner:
        case ("trainer_type",) if place in behavior_places(written):
            return with_trainer(written, place, trainer_of({"trainer_type": value}))
        case ("checkpoint_interval",):  # or the file's even_checkpoints would beat it
            written = _put(written, (*place, "even_checkpoints"), False)
        case ("hyperparameters", _) if _trainer_at(written, place) == AUTO:
            raise _WrongKeyError(
                "the trainer is auto, which chooses its own hyperparameters; "
                "name one with --trainer, such as ppo"
            )
        case ("reward_signals", signal, *deeper):
            written = _with_signals_listed(written, place)
            if value is None and not deeper:
                return _without_signal(written, place, str(signal))
    if isinstance(value, Mapping) and not value and _section(written, path):
        return written  # it adds nothing to a section that is there
    for forgiven in forgive({path[-1]: value}, report, path[:-1]).values():
        written = _put(written, path, forgiven)
    return written


def _with_signals_listed(written: dict[str, Any], place: KeyPath) -> Any:
    """To list one signal would otherwise drop the extrinsic one, which is there by default."""
    if "reward_signals" in _section(written, place):
        return written
    inherited = _section(written, ("default_settings",)).get("reward_signals", {"extrinsic": {}})
    return _put(written, (*place, "reward_signals"), inherited)


def _without_signal(written: dict[str, Any], place: KeyPath, name: str) -> Any:
    if place[1:] and written.get("default_settings") is not None:
        defaults = _with_signals_listed(written, ("default_settings",))
        if name in _section(defaults, ("default_settings", "reward_signals")):
            raise _WrongKeyError("it comes from default_settings; set its strength to 0 instead")
    signals = _section(written, (*place, "reward_signals"))
    kept = {key: keys for key, keys in signals.items() if key != name}
    return _put(written, (*place, "reward_signals"), kept)


def _put(section: Any, path: KeyPath, value: Any) -> Any:
    """A copy with the value. Sections on the way to it are made where there are none."""
    if not path:
        return value
    key = path[0]
    if isinstance(key, str):
        keys = section if isinstance(section, dict) else {}
        return keys | {key: _put(keys.get(key), path[1:], value)}
    lessons = section if isinstance(section, list) else []
    if key >= len(lessons):
        raise _WrongKeyError(f"that curriculum has {len(lessons)} lessons, counted from 0")
    return [*lessons[:key], _put(lessons[key], path[1:], value), *lessons[key + 1 :]]
