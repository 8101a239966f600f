"""`tiltyard train`, and `tiltyard check`, which reads the same line and starts nothing."""

import json
import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tiltyard.cli.flags import parse
from tiltyard.cli.main import show, warn_on_stderr
from tiltyard.envs.configs import settings_for
from tiltyard.envs.scenes import SCENES
from tiltyard.errors import SettingsError
from tiltyard.metrics.console import configure_logging
from tiltyard.metrics.log_file import LogFile
from tiltyard.runtime.machine import require_networks_fit
from tiltyard.settings.parameters import read_files
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import local_path, printable
from tiltyard.settings.support import require_supported, too_few_steps
from tiltyard.tuning.space import check_section

logger = logging.getLogger(__name__)

_BUILD_EXTENSIONS = ("", ".x86_64", ".x86", ".exe", ".app")


def run(words: Sequence[str]) -> None:
    with LogFile() as log:  # from here, so that it has the config's warnings too
        settings = _load(parse("train", words), configure_logging)
        require_networks_fit(settings)
        require_supported(settings)

        from tiltyard.launch.run import run_training  # slow: mistakes are reported before it

        finished = run_training(settings, log)
    if len(finished) > 1:
        from tiltyard.cli.compare import show_after_training

        show_after_training(finished)


def check(words: Sequence[str]) -> None:
    arguments = parse("check", words, _add_json_flag)
    settings = _load(arguments, warn_on_stderr, may_import=False)
    if (scene := settings.env_settings.scene) not in (None, *SCENES):
        raise SettingsError(f"There is no scene {scene!r}. Choose one of: {', '.join(SCENES)}.")
    settings.checkpoint_settings.require_usable_run_id()
    check_section(settings)
    if not settings.checkpoint_settings.inference and (lacks := [*too_few_steps(settings)]):
        raise SettingsError("\n".join(lacks))
    require_networks_fit(settings)
    try:
        require_supported(settings)
    except SettingsError as refusal:
        logger.warning("`tiltyard train` would refuse this. %s", refusal)
    # Only warnings: a config is often checked on another machine than the one that trains.
    for place, path in _missing_files(settings):
        logger.warning("%s: %s does not exist here.", place, printable(str(path)))
    try:
        read_files(settings.environment_parameters)
    except SettingsError as refusal:
        logger.warning("%s", refusal)
    if settings.env_settings.is_gym:
        from tiltyard.envs.gym.making import read_arguments, read_name

        _, module, _ = read_name(str(settings.env_settings.env_path))
        if module and arguments.json and arguments.config:
            logger.warning(
                "%s was not imported, so defaults that depend on its spaces may differ.", module
            )
        read_arguments(settings.env_settings.env_args or ())
    show(json.dumps(settings.as_dict(), indent=2) if arguments.json else _summary(settings))


def _add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the resolved settings.")


def _load(
    arguments: Namespace, start_logging: Callable[[bool], None], may_import: bool = True
) -> RunSettings:
    """Reading the settings may log warnings, and only they tell for sure whether to debug."""
    start_logging("debug" in arguments.overrides)
    settings = settings_for(arguments.config, arguments.overrides, may_import)
    start_logging(settings.debug)
    return settings


def _summary(settings: RunSettings) -> str:
    lines = [
        f"{place}: {behavior.trainer_type}, {behavior.max_steps:,} steps"
        for place, behavior in settings.behaviors_by_place.items()
    ]
    return "\n  ".join(["The config is valid.", *lines])


def _missing_files(settings: RunSettings) -> Iterator[tuple[str, Path]]:
    env = settings.env_settings
    if env.env_path and env.is_unity:
        build = local_path(env.env_path)
        # A build may be named without its extension, or with another platform's.
        stems = (build, build.parent / build.stem)
        if not any(_exists(f"{stem}{end}") for stem in stems for end in _BUILD_EXTENSIONS):
            yield "env_settings.env_path", build
    yield from ((place, path) for place, path in _inputs(settings) if not _exists(path))


def _exists(path: Path | str) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)


def _inputs(settings: RunSettings) -> Iterator[tuple[str, Path]]:
    checkpoints = settings.checkpoint_settings
    if checkpoints.resume:
        yield "checkpoint_settings.resume", checkpoints.run_folder
    if checkpoints.export_folder:
        yield "checkpoint_settings.export_to", checkpoints.export_folder.parent
    if checkpoints.initialize_from:
        source = local_path(checkpoints.results_dir) / local_path(checkpoints.initialize_from)
        yield "checkpoint_settings.initialize_from", source
    for place, behavior in settings.behaviors_by_place.items():
        if gail := behavior.reward_signals.gail:
            yield f"{place}.reward_signals.gail.demo_path", local_path(gail.demo_path)
        if cloning := behavior.behavioral_cloning:
            yield f"{place}.behavioral_cloning.demo_path", local_path(cloning.demo_path)
        if behavior.init_path:
            path = local_path(behavior.init_path)
            if checkpoints.initialize_from and len(path.parts) == 1:
                path = source / place.removeprefix("behaviors.") / path
            yield f"{place}.init_path", path
