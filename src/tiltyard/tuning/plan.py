"""From a config and flags to a study's record and settings, new or resumed."""

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltyard.checkpoints.loading import check_initial_sources
from tiltyard.envs.configs import game_of, settings_for
from tiltyard.errors import GameError, SettingsError
from tiltyard.evaluation.models import find_models
from tiltyard.launch.launcher import launched_rank
from tiltyard.runtime.machine import require_networks_fit
from tiltyard.settings.assignments import with_early_flags
from tiltyard.settings.document import read_document
from tiltyard.settings.game import GYM_PREFIXES, SCENE_PREFIX, EnvSettings, seed_of
from tiltyard.settings.load import load_settings
from tiltyard.settings.run import ONE_TIME_KEYS, RunSettings
from tiltyard.settings.section import composed, local_path
from tiltyard.settings.support import require_supported
from tiltyard.tuning.folder import StudyFolder
from tiltyard.tuning.record import StudyRecord
from tiltyard.tuning.space import check_section
from tiltyard.unity.player import find_executable

_RUN_ID = "tune"
# Trials compare only while these stay as they are, and the `tune` section and the game too.
_FIXED = ("behaviors", "default_settings", "environment_parameters")
_OF_THE_GAME = {
    "env_settings": ("env_path", "env_args", "num_envs", "num_areas", "attach", "image_order"),
    "engine_settings": ("time_scale", "capture_frame_rate"),
}


@dataclass(frozen=True)
class StudyOptions:
    """The command's own flags. None is one that was not typed."""

    trials: int | None = None
    reruns: int | None = None
    prunes: bool | None = None
    games: int | None = None
    behavior: str | None = None
    opponent: Path | None = None


def study_settings(config: str | None, overrides: Mapping[str, Any]) -> RunSettings:
    """A resume takes the study's own game, and without a config all its settings."""
    overrides = with_early_flags(overrides)
    asked = _section_of(config, "checkpoint_settings") | dict(overrides)
    if asked.get("resume"):
        place = {"run_id": _RUN_ID}
        place |= {key: asked[key] for key in ("run_id", "results_dir") if key in asked}
        options = load_settings({"default_settings": {}}, place).checkpoint_settings
        stored = StudyFolder(options.run_folder).read().config
        if config is None:
            flags = {"results_dir": options.results_dir, **place, **overrides}  # it may have moved
            if "env_path" in flags:
                flags["env_path"] = game_of(flags["env_path"])
            settings = load_settings(stored, flags, quietly=True)
        else:
            settings = settings_for(config, _with_game_of(stored, config, overrides))
    else:
        settings = settings_for(config, overrides)
    options = settings.checkpoint_settings
    if "run_id" not in options.model_fields_set:
        settings = settings.replace(checkpoint_settings=options.replace(run_id=_RUN_ID))
    _require_tunable(settings)
    return settings


def _section_of(config: str | None, name: str) -> dict[str, Any]:
    """As the file has it. What is wrong with it is reported when it is loaded."""
    path = os.path.expanduser(config or "")  # noqa: PTH111 (Path's may raise)
    document = read_document(Path(path)) if os.path.isfile(path) else None  # noqa: PTH113
    section = document.get(name) if isinstance(document, dict) else None
    return section if isinstance(section, dict) else {}


def _with_game_of(
    stored: Mapping[str, Any], config: str, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """A config is read in the light of its game, so that must be known beforehand."""
    env, given = stored.get("env_settings", {}), _section_of(config, "env_settings")
    if config.startswith((SCENE_PREFIX, *GYM_PREFIXES)):
        given["env_path"] = config
    given |= overrides
    if given.get("env_path") not in (None, env.get("env_path")):
        return dict(overrides)
    lacking = (key for key in ("env_path", "env_args") if env.get(key) and given.get(key) is None)
    return {**overrides, **{key: env[key] for key in lacking}}


def open_record(folder: StudyFolder, settings: RunSettings, options: StudyOptions) -> StudyRecord:
    behavior = options.behavior and composed(options.behavior)
    opponent = str(options.opponent.expanduser().absolute()) if options.opponent else None
    if behavior and not settings.default_settings:
        require_behavior(behavior, settings.behaviors, "the config")
    if opponent:
        find_models(Path(opponent))
    config = _stored(settings)
    if settings.checkpoint_settings.resume:
        record = folder.read()
        for section in _OF_THE_GAME:
            config[section] = record.config.get(section, {}) | config.get(section, {})
        changed = _changes(record.config, config)
        changed += ["--behavior"] * (behavior not in (None, record.behavior))
        changed += ["--opponent"] * (opponent not in (None, record.opponent))
        if changed:
            raise SettingsError(
                f"The study in {folder.path} began with other {' and '.join(changed)}, so new "
                "trials would not compare with its own. Give --resume with only --run-id, or "
                "start another study with a new --run-id."
            )
        record.config = config | {"checkpoint_settings": record.config["checkpoint_settings"]}
    else:
        folder.make_room(settings.checkpoint_settings.force)
        seed = seed_of(settings.env_settings)
        record = StudyRecord(config=config, seed=seed, behavior=behavior, opponent=opponent)
    typed = {
        "trials_wanted": options.trials,
        "reruns_wanted": options.reruns,
        "prunes": options.prunes,
        "games": options.games,
    }
    return record.model_copy(update={k: value for k, value in typed.items() if value is not None})


def _changes(stored: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """The keys whose new values would make trials differ from those so far."""
    before, after = (load_settings(each, {}, quietly=True) for each in (stored, config))
    was, now = before.as_dict(), after.as_dict()
    if _is_same_build(before.env_settings, after.env_settings):
        was["env_settings"]["env_path"] = now["env_settings"]["env_path"]
    changed = [key for key in _FIXED if was[key] != now[key]]
    for section, keys in _OF_THE_GAME.items():
        changed += [key for key in keys if was[section][key] != now[section][key]]
    return changed + ["tune"] * (stored.get("tune") != config.get("tune"))


def _is_same_build(was: EnvSettings, now: EnvSettings) -> bool:
    """One of the same name counts if the old one is gone: it has moved, or the study has."""
    if not (was.env_path and now.env_path and was.is_unity and now.is_unity):
        return False
    try:
        old = find_executable(was.env_path, sys.platform)
    except GameError:
        return local_path(was.env_path).stem == local_path(now.env_path).stem
    return old.samefile(find_executable(now.env_path, sys.platform))


def require_behavior(behavior: str, known: Collection[str], source: str) -> None:
    if behavior not in known:
        raise SettingsError(
            f"--behavior is {behavior!r}, but {source} has only {', '.join(map(repr, known))}. "
            "Give one of those."
        )


def _stored(settings: RunSettings) -> dict[str, Any]:
    config = settings.as_given()
    options = config.get("checkpoint_settings", {})
    lasting = {key: options[key] for key in options if key == "lesson" or key not in ONE_TIME_KEYS}
    if settings.tune:
        config["tune"] = {key: span.model_dump(mode="json") for key, span in settings.tune.items()}
    return config | {"checkpoint_settings": lasting}


def _require_tunable(settings: RunSettings) -> None:
    options = settings.checkpoint_settings
    if options.inference or options.num_runs > 1:
        raise SettingsError(
            "tune takes neither --inference nor --num-runs. --reruns sets how many seeds the best "
            "trials get."
        )
    if launched_rank(os.environ):
        raise SettingsError("tune cannot run under a launcher. Use --jobs, or --ray-address.")
    options.require_usable_run_id()
    require_networks_fit(settings)
    require_supported(settings)
    check_initial_sources(settings)
    check_section(settings)
