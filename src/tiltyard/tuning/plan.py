"""From a config and flags to a study's record and settings, new or resumed."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltyard.checkpoints.loading import check_initial_sources
from tiltyard.envs.configs import settings_for
from tiltyard.errors import SettingsError
from tiltyard.evaluation.models import find_models
from tiltyard.launch.launcher import launched_rank
from tiltyard.runtime.machine import require_networks_fit
from tiltyard.settings.assignments import with_early_flags
from tiltyard.settings.game import seed_of
from tiltyard.settings.load import load_settings
from tiltyard.settings.run import ONE_TIME_KEYS, RunSettings
from tiltyard.settings.section import composed
from tiltyard.settings.support import require_supported
from tiltyard.tuning.folder import StudyFolder
from tiltyard.tuning.record import StudyRecord
from tiltyard.tuning.space import as_config, check_section

_RUN_ID = "tune"
# Trials compare only while these stay as they are.
_FIXED = ("behaviors", "default_settings", "environment_parameters", "tune")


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
    """A resume without a config takes the study's own, with the flags on top."""
    overrides = with_early_flags(overrides)
    if config is None and overrides.get("resume"):
        place = {"run_id": _RUN_ID}
        place |= {key: overrides[key] for key in ("run_id", "results_dir") if key in overrides}
        options = load_settings({"default_settings": {}}, place).checkpoint_settings
        stored = StudyFolder(options.run_folder).read().config
        # The folder may have been moved since.
        settings = load_settings(
            stored, {"results_dir": options.results_dir, **place, **overrides}, quietly=True
        )
    else:
        settings = settings_for(config, overrides)
    options = settings.checkpoint_settings
    if "run_id" not in options.model_fields_set:
        settings = settings.replace(checkpoint_settings=options.replace(run_id=_RUN_ID))
    _require_tunable(settings)
    return settings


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
        changed = [key for key in _FIXED if config.get(key) != record.config.get(key)]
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


def require_behavior(behavior: str, known: Collection[str], source: str) -> None:
    if behavior not in known:
        raise SettingsError(
            f"--behavior is {behavior!r}, but {source} has only {', '.join(map(repr, known))}. "
            "Give one of those."
        )


def _stored(settings: RunSettings) -> dict[str, Any]:
    config = as_config(settings)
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
