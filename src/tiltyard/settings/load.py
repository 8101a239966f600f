"""From a config and typed flags to `RunSettings`. A flag beats the file, which beats a default."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tiltyard.algorithms.registry import AUTO
from tiltyard.errors import SettingsError
from tiltyard.settings.assignments import apply_assignments
from tiltyard.settings.behavior import TASK_KEYS, TUNING, BehaviorSettings, merge, over_defaults
from tiltyard.settings.document import ProblemReport, read_document
from tiltyard.settings.legacy.flat import from_flat, is_flat
from tiltyard.settings.legacy.parameters import OLD_SECTIONS, FileKind, old_parameters, require_kind
from tiltyard.settings.overrides import SET, TRACK, apply_overrides, old_flags_in, with_trackers
from tiltyard.settings.parameters import ParameterSettings, read_parameter
from tiltyard.settings.run import CONFIGURATION, ONE_TIME_KEYS, CheckpointSettings, RunSettings
from tiltyard.settings.section import KeyPath, composed, dotted, printable, shown
from tiltyard.settings.validation import closest, forgive, needs_keys, reporting

logger = logging.getLogger(__name__)

_SAVED_BY_ML_AGENTS = ("run_id", "initialize_from", "load_model", "force", "train_model")


def load_settings(
    source: Path | Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    quietly: bool = False,
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> RunSettings:
    """Read a YAML file, or data of the same shape, and log its warnings.

    `overrides` holds only what the user typed, by bare key: `run_id`, `env_path`, `max_steps`.
    `complete` may add the defaults of a game to what was read, before the flags go on top.
    Raises one SettingsError that lists every problem.
    """
    old_flags = old_flags_in(overrides)
    if isinstance(source, Path) and old_flags.docker_target_name:
        source = old_flags.find(source)
    report = ProblemReport(
        str(source) if isinstance(source, Path) else "The config", is_quiet=quietly
    )
    read = _read(source, report)
    if isinstance(source, Path):
        read = _without_old_switches(read, source, report)
    if was_flat := is_flat(read):
        read = from_flat(read, report)
    current = {key: value for key, value in read.items() if key not in OLD_SECTIONS}
    written = apply_overrides(complete(forgive(current, report)), overrides, report)
    written = apply_assignments(written, overrides.get(SET, {}), report)
    written = with_trackers(written, overrides.get(TRACK, ()))
    defaults, behaviors = _read_behaviors(written, report, inherit=not was_flat)
    parameters = _read_parameters(written.get("environment_parameters"), report)
    older = old_parameters(read, report, old_flags, _trainable(written))
    sections = {
        "default_settings": defaults,
        "behaviors": behaviors,
        "environment_parameters": parameters,
    }
    with reporting(report, ()):
        settings = RunSettings.model_validate(written | sections)
    report.raise_problems()
    _warn_of_idle_settings(settings, report)
    if older:
        settings = settings.replace(environment_parameters=(parameters or {}) | older)
    checkpoints = _one_start(settings.checkpoint_settings, report)
    return old_flags.apply(_first_lesson(settings.replace(checkpoint_settings=checkpoints), report))


def _read(source: Path | Mapping[str, Any] | None, report: ProblemReport) -> Mapping[str, Any]:
    if source is None:
        logger.info("No config was given, so a trainer is chosen for each behaviour.")
        return {"default_settings": {"trainer_type": AUTO}}
    written = read_document(source, report) if isinstance(source, Path) else source
    if not isinstance(written, Mapping):
        found = "is empty" if written is None else f"holds {shown(written)} instead of keys"
        raise SettingsError(
            f"{report.source} {found}. A config lists each behaviour's settings under `behaviors:`."
        )
    require_kind(written, FileKind.CONFIG, report.source)
    return written


def _without_old_switches(
    read: Mapping[str, Any], path: Path, report: ProblemReport
) -> Mapping[str, Any]:
    """mlagents-learn and our first release saved the switches of the command with a run."""
    options, folder = read.get("checkpoint_settings"), path.absolute().parent
    if not (isinstance(options, dict) and path.name.startswith("configuration")):
        return read
    names = ("run_logs", str(options.get("run_id")).replace("\\", "/").rpartition("/")[2])
    lists_every_key = options.keys() >= {*_SAVED_BY_ML_AGENTS}  # nobody types all of these
    if not (lists_every_key or folder.name in names or (folder / "run_logs").is_dir()):
        return read
    for key in filter(options.get, ("force", "export_to")):
        report.warn(("checkpoint_settings", key), "ignored in the config that a run saved")
    lasting = {key: value for key, value in options.items() if key not in ONE_TIME_KEYS}
    return {**read, "checkpoint_settings": lasting}


def _trainable(written: dict[str, Any]) -> list[str] | None:
    """The behaviours that the config has settings for. None stands for any."""
    if written.get("default_settings") is not None:
        return None
    behaviors = written.get("behaviors")
    return list(map(composed, behaviors)) if isinstance(behaviors, dict) else []


def _read_behaviors(
    written: dict[str, Any], report: ProblemReport, inherit: bool
) -> tuple[BehaviorSettings | None, dict[str, BehaviorSettings]]:
    defaults, written_defaults = None, written.get("default_settings")
    if written_defaults is not None:
        with reporting(report, ("default_settings",)):
            defaults = BehaviorSettings.model_validate(written_defaults)
    behaviors = {}
    for name, entry in _named(written.get("behaviors", {}), ("behaviors",), report).items():
        if report.problems and report.is_flooded:  # each would repeat the faults of the defaults
            break
        if inherit and isinstance(entry, dict) and defaults:
            entry = over_defaults(defaults, written["default_settings"], entry)
        elif inherit and isinstance(entry, dict) and isinstance(written_defaults, dict):
            entry = merge(written_defaults, entry)  # faulty defaults must not hide other problems
        with reporting(report, ("behaviors", name)):
            behaviors[composed(name)] = BehaviorSettings.model_validate(entry)
    _drop_inherited_problems(report)
    return defaults, behaviors


def _drop_inherited_problems(report: ProblemReport) -> None:
    of_defaults = {(p[1:], text) for p, text in report.problems if p[:1] == ("default_settings",)}
    report.problems = [
        (path, text)
        for path, text in report.problems
        if path[:1] != ("behaviors",) or (path[2:], text) not in of_defaults
    ]


def _read_parameters(written: Any, report: ProblemReport) -> dict[str, ParameterSettings] | None:
    if written is None:
        return None
    parameters = {}
    for name, entry in _named(written, ("environment_parameters",), report).items():
        with reporting(report, ("environment_parameters", name)):
            parameters[name] = read_parameter(name, entry)
    return parameters


def _named(written: Any, path: KeyPath, report: ProblemReport) -> dict[str, Any]:
    if isinstance(written, dict):
        return written
    report.reject(path, needs_keys(written))
    return {}


def _warn_of_idle_settings(settings: RunSettings, report: ProblemReport) -> None:
    """Valid settings that will not do what they seem to."""
    for name in settings.behaviors:
        if "?team=" in name:
            report.warn(("behaviors", name), "matches no behaviour; leave out the ?team= suffix")
    for name, parameter in (settings.environment_parameters or {}).items():
        for index, lesson in enumerate(parameter.curriculum):
            path = ("environment_parameters", name, "curriculum", index, "completion_criteria")
            if lesson.completion_criteria is None:
                continue
            behavior = lesson.completion_criteria.behavior
            if lesson is parameter.curriculum[-1]:
                report.warn(path, "ignored, because the last lesson never ends")
            elif behavior not in settings.behaviors and not settings.default_settings:
                guess = closest(behavior, settings.behaviors, cutoff=0.6)
                report.warn(
                    (*path, "behavior"),
                    f"{behavior!r} is not under `behaviors`, so this lesson will never end"
                    + (f"; did you mean {guess!r}?" if guess else ""),
                )
    options, partial = settings.checkpoint_settings, ("checkpoint_settings", "partial")
    init_paths = (each.init_path for each in settings.behaviors_by_place.values())
    is_from_its_start = options.resume and partial not in report.flags
    if options.partial and not (options.initialize_from or any(init_paths) or is_from_its_start):
        report.warn(partial, "ignored; it needs --initialize-from or an init_path")
    if settings.checkpoint_settings.load_model and not settings.checkpoint_settings.resume:
        report.warn(("checkpoint_settings", "load_model"), "ignored; write `resume: true`")
    if settings.checkpoint_settings.train_model:
        report.warn(("checkpoint_settings", "train_model"), "not needed; training is the default")


def _one_start(checkpoints: CheckpointSettings, report: ProblemReport) -> CheckpointSettings:
    """Of resume and initialize_from, the one that was typed wins; in a tie, resume."""
    if not checkpoints.resume or checkpoints.initialize_from is None:
        return checkpoints
    resume, initialize = (("checkpoint_settings", key) for key in ("resume", "initialize_from"))
    if initialize in report.flags and resume not in report.flags:
        report.warn(resume, "ignored, because --initialize-from was given")
        return checkpoints.replace(resume=False)
    if checkpoints.num_runs > 1:  # for the runs that were not reached
        return checkpoints
    report.warn(initialize, "ignored, because the run is being resumed")
    return checkpoints.replace(initialize_from=None)


def _first_lesson(settings: RunSettings, report: ProblemReport) -> RunSettings:
    checkpoints, path = settings.checkpoint_settings, ("checkpoint_settings", "lesson")
    parameters = (settings.environment_parameters or {}).values()
    if checkpoints.lesson and all(len(parameter.curriculum) == 1 for parameter in parameters):
        report.warn(path, "ignored, because there is no curriculum")
    # The file's lesson is where the run began, and must not undo its progress.
    if checkpoints.resume and checkpoints.lesson is not None and path not in report.flags:
        return settings.replace(checkpoint_settings=checkpoints.replace(lesson=None))
    return settings


def settings_of_resumed_run(overrides: Mapping[str, Any]) -> RunSettings | None:
    """With the flags on top. None unless these resume a run that has saved its settings."""
    if not (overrides.get("resume") or overrides.get("load_model")):
        return None
    keys = ("run_id", "results_dir", "num_runs", "docker_target_name")
    typed = {key: overrides[key] for key in keys if key in overrides}
    options = load_settings({"default_settings": {}}, typed).checkpoint_settings
    path = options.runs[0].run_folder / CONFIGURATION
    if not path.is_file():
        return None
    logger.info("No config was given, so the run's own is used: %s.", path)
    # The folder may have been renamed or moved since.
    place = options.model_dump(include={"run_id", "results_dir", "num_runs"})
    if options.num_runs == 1:
        place["initialize_from"] = None
    return load_settings(path, {**place, **overrides})


def resumed_settings(settings: RunSettings, logs_differences: bool) -> RunSettings:
    """Where the trainer is auto, it stays as the run's own config has it, with its tuning."""
    path = settings.checkpoint_settings.run_folder / CONFIGURATION
    if not path.exists():
        return settings
    try:
        saved = load_settings(path, {}, quietly=True)
    except SettingsError:
        logger.warning("%s cannot be read, so the settings are not compared with it.", path)
        return settings
    compared = settings
    for name, earlier in saved.behaviors.items():
        if not (behavior := settings.behaviors.get(name, settings.default_settings)):
            continue
        if behavior.is_auto:
            task = {key: getattr(behavior.network_settings, key) for key in TASK_KEYS}
            tuning = {key: getattr(earlier, key) for key in TUNING}
            network = earlier.network_settings.replace(**task)
            behavior = behavior.replace(**tuning | {"network_settings": network})
            settings = settings.with_behavior(name, behavior)
        compared = compared.with_behavior(name, behavior)
    was, now = (each.as_dict() | {"checkpoint_settings": None} for each in (saved, compared))
    if logs_differences and (lines := list(_differences(was, now, ()))):
        logger.info("These settings differ from those in %s:\n  %s", path, "\n  ".join(lines))
    return settings


def _differences(was: Any, now: Any, path: KeyPath) -> Iterator[str]:
    if isinstance(was, list) and isinstance(now, list) and path[-1] == "curriculum":
        was, now = dict(enumerate(was)), dict(enumerate(now))
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _differences(was.get(key), now.get(key), (*path, key))
    elif was != now:
        yield f"{dotted(path)} was {_in_words(was)} and is now {_in_words(now)}"


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        return f"present ({printable(', '.join(value))})"
    return "absent" if value is None else printable(str(value))
