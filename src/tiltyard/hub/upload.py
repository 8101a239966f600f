"""What `push` sends: a copy of a run that is fit to be public. The run itself is only read."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import unquote

import yaml

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.checkpoint import find_newest, footer_if_whole
from tiltyard.checkpoints.run_folder import TrainingStatus
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.evaluation.plot import gather_curves, save_figure
from tiltyard.evaluation.spaces import SPACES
from tiltyard.files import explaining
from tiltyard.hub.card import CARD, PICTURE, model_card, result_in
from tiltyard.hub.config import INPUTS, SharedConfig, shared_config
from tiltyard.hub.contents import CONFIG_JSON
from tiltyard.hub.scrubbing import events_name, scrubbed_events, scrubbed_model, scrubbed_status
from tiltyard.settings.game import OBJECT_PREFIX
from tiltyard.settings.load import load_settings
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import local_path
from tiltyard.unity.demo import demo_paths

logger = logging.getLogger(__name__)

_File = tuple[PurePath, bytes]  # with its path in the repository


class Upload(NamedTuple):
    files: dict[str, Path]  # by their paths in the repository
    left_out: list[str]  # keys of the config


def prepare(run: Path, config_name: str, repo_id: str, with_inputs: bool, copy: Path) -> Upload:
    """Write the files into the new folder `copy`, whose name labels the curve."""
    settings = _settings_of(run, config_name)
    behaviors = _trained_behaviors(run, settings)
    trainers = {}
    for name in behaviors.values():
        with suppress(SettingsError):  # the run was resumed with a config that lacks it
            trainers[name] = settings.for_behavior(name)
    # Readers of config.json take its first behaviour for the game.
    settings = settings.replace(behaviors=trainers | settings.behaviors)
    config = shared_config(settings, PurePath(), keeps_encoder=lambda _: True)

    with explaining("make a copy to upload of", run):
        _write(copy, (file for directory in behaviors for file in _files_of(directory)))
        if not (layout.saved_files(copy) or layout.top_models(copy)):
            raise CheckpointError(
                f"{run} has no model or checkpoint that can be read. Train until it has saved one, "
                "or restore them from a copy."
            )
        if (run / layout.STATUS).exists():
            _write(copy, _unless_damaged(run, layout.STATUS, scrubbed_status))
        is_of_an_object = str(settings.env_settings.env_path).startswith(OBJECT_PREFIX)
        if is_of_an_object and (run / SPACES).exists():  # else they are those of an earlier game
            _write(copy, [(SPACES, (run / SPACES).read_bytes())])
        if with_inputs:
            _write(copy, _inputs(config))
        elif config.demonstrations or config.files:
            logger.warning(
                "The demonstrations and other files that the config names stay here, and nobody "
                "can resume the run without them. Add --with-inputs to send them too."
            )
        results = [
            result_in(copy / directory.name, name, getattr(trainers.get(name), "trainer_type", ""))
            for directory, name in behaviors.items()
        ]
        if has_picture := any(result.reward for result in results):
            save_figure(gather_curves([copy]), copy / PICTURE)
        texts = {
            CARD: model_card(repo_id, results, config.game, has_picture),
            layout.CONFIGURATION: yaml.safe_dump(config.data, sort_keys=False),
            CONFIG_JSON: json.dumps(config.data, indent=2),
        }
        _write(copy, ((PurePath(name), text.encode()) for name, text in texts.items()))
    files = {path.relative_to(copy).as_posix(): path for path in copy.rglob("*") if path.is_file()}
    return Upload(dict(sorted(files.items())), sorted(config.left_out))


def _write(folder: Path, files: Iterable[_File]) -> None:
    for path, data in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def _settings_of(run: Path, config_name: str) -> RunSettings:
    if not layout.holds_run(run):
        raise CheckpointError(
            f"{run.absolute()} {'holds no saved run' if run.is_dir() else 'does not exist'}. Give "
            "--local-dir the folder of one run, such as results/RUN_ID."
        )
    if not (run / config_name).is_file():
        raise CheckpointError(
            f"There is no {config_name} in {run}. Copy the run's config there, and give its name "
            "with --configfile-name."
        )
    return load_settings(run / config_name, {}, quietly=True)


def _trained_behaviors(run: Path, settings: RunSettings) -> dict[Path, str]:
    """The name of each, by its folder. A run that was shared through git may lack the folder."""
    named = {layout.trained_dir(run, name): name for name in settings.behaviors}
    named |= {d: d.name for d in layout.behavior_dirs(run) if d not in named}
    return {d: name for d, name in named.items() if layout.files_of_behavior(d)}


def _files_of(directory: Path) -> Iterator[_File]:
    run, newest = directory.parent, find_newest(directory)
    superseded = (layout.LATEST, layout.PREVIOUS, layout.NEXT, layout.REPLAY)
    for path in layout.files_of_behavior(directory):
        if path.name not in superseded:
            read = scrubbed_model if path.suffix == ".onnx" else _whole_checkpoint
            yield from _unless_damaged(run, path.relative_to(run), read)
    if newest:
        yield PurePath(directory.name, layout.LATEST), newest[0].read_bytes()
        _warn_of_old_model(directory, newest[0], newest[1].step)
    for number, path in enumerate(layout.event_files(directory)):
        yield PurePath(directory.name, events_name(path, number)), scrubbed_events(path)


def _whole_checkpoint(path: Path) -> bytes | None:
    return path.read_bytes() if footer_if_whole(path) else None


def _unless_damaged(
    run: Path, path: PurePath, read: Callable[[Path], bytes | None]
) -> Iterator[_File]:
    if (data := read(run / path)) is None:
        logger.warning("%s cannot be read, so it is left out.", run / path)
    else:
        yield path, data


def _warn_of_old_model(directory: Path, checkpoint: Path, step: int) -> None:
    """A run that was killed, or is still going, has not written its final model."""
    status, model = TrainingStatus(directory.parent / layout.STATUS), layout.final_model(directory)
    status.read(quietly=True)
    is_old = (status.final_step(unquote(directory.name)) or step) < step
    if is_old or not model.exists():
        logger.warning(
            "%s is %s, and it is the file that others will play. To write it, run: tiltyard export "
            '"%s" -o "%s" --force',
            model.name,
            "older than the checkpoint" if model.exists() else "missing",
            checkpoint,
            model,
        )


def _inputs(config: SharedConfig) -> Iterator[_File]:
    for written, name in config.demonstrations.items():
        for number, path in enumerate(demo_paths(local_path(written)), 1):
            yield PurePath(INPUTS, name, f"{number}.demo"), _read_input(path)
    for written, name in config.files.items():
        yield PurePath(INPUTS, name), _read_input(local_path(written).expanduser())


def _read_input(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(
            f"Cannot read {path.absolute()}, which the run's config names: {error.strerror}. Push "
            "from the folder in which you trained, or leave out --with-inputs."
        ) from None
