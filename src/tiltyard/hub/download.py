"""What `pull` makes of a repository: a new run folder, whose config acts only within it."""

import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from tiltyard.checkpoints import layout
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.files import TEMPORARY_SUFFIX, explaining, rename, write_file
from tiltyard.hub.client import HubError, Repository
from tiltyard.hub.config import INPUTS, SharedConfig, shared_config
from tiltyard.hub.contents import CONFIG_JSON, is_of_the_run
from tiltyard.hub.scrubbing import scrubbed_status
from tiltyard.settings.load import load_settings

logger = logging.getLogger(__name__)


class Download(NamedTuple):
    config: SharedConfig | None  # None if the repository has none that can be read
    skipped: list[str]  # files of the repository
    missing_inputs: list[Path]


def pull(
    repository: Repository, revision: str | None, run: Path, encoders: Collection[str]
) -> Download:
    """The folder `run` appears whole or not at all. `encoders` are those that the user trusts."""
    run = run.absolute()
    _require_free(run)
    commit, present = repository.listing(revision)
    wanted = list(filter(is_of_the_run, present))
    if not any(path.endswith((".onnx", ".nn", ".pt")) for path in wanted):
        raise HubError(
            f"{repository.id} holds no .onnx model or .pt checkpoint. Give --repo-id a repository "
            "that `tiltyard push` or mlagents-push-to-hf has filled."
        )
    configs = [name for name in (layout.CONFIGURATION, CONFIG_JSON) if name in present]
    # Apart from the results, so that a kill leaves nothing there that passes for a run.
    with tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True) as folder:
        files = {path: repository.download(path, commit, Path(folder)) for path in wanted + configs}
        config = _first_readable([files.pop(name) for name in configs], run, encoders)
        with explaining("write", run):
            _assemble(run, files, config)
    named = [*config.demonstrations.values(), *config.files.values()] if config else []
    inputs = (run / INPUTS / name for name in named)
    skipped = sorted(set(present) - {*wanted, *configs, ".gitattributes"})
    return Download(config, skipped, [path for path in inputs if not path.exists()])


def _require_free(run: Path) -> None:
    with explaining("look into", run):
        if run.is_symlink() or (run.exists() and (run.is_file() or any(run.iterdir()))):
            raise CheckpointError(
                f"{run} exists already, and pull replaces nothing. Choose another name with "
                "--run-id, or another --local-dir."
            )


def _first_readable(paths: list[Path], run: Path, encoders: Collection[str]) -> SharedConfig | None:
    for path in paths:
        try:
            settings = load_settings(path, {}, quietly=True)
        except SettingsError as error:
            logger.warning("%s", str(error).replace(str(path), f"The repository's {path.name}"))
        else:
            config = shared_config(settings, run, keeps_encoder=encoders.__contains__)
            # So that it means this folder when it is given as CONFIG, from wherever that is.
            config.data["checkpoint_settings"] = {
                "results_dir": run.parent.as_posix(),
                "run_id": run.name,
            }
            return config
    return None


def _assemble(run: Path, files: Mapping[str, Path], config: SharedConfig | None) -> None:
    """Beside its place, since only a rename within one disk is a single step."""
    draft = run.with_name(f".{os.getpid()}{TEMPORARY_SUFFIX}")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        for path, source in files.items():
            data = scrubbed_status(source) if Path(path) == layout.STATUS else source.read_bytes()
            if data is None:
                logger.warning("The repository's %s is damaged, so it is left out.", path)
            else:
                write_file(draft / path, data)
        if config:
            text = yaml.safe_dump(config.data, sort_keys=False)
            write_file(draft / layout.CONFIGURATION, text.encode())
        _require_free(run)  # a run may have started there during the download
        if run.exists():
            run.rmdir()
        rename(draft, run)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
