"""`tiltyard push`."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from tiltyard.checkpoints import layout
from tiltyard.cli.main import parser_of, show, warn_on_stderr
from tiltyard.metrics.console import one_line
from tiltyard.settings.section import local_path


def run(words: Sequence[str]) -> None:
    parser = _parser()
    typed = parser.parse_args(words)
    if not typed.commit_message.strip():
        parser.error("--commit-message is empty")
    warn_on_stderr(typed.debug)

    from tiltyard.hub.client import Repository, name_of
    from tiltyard.hub.upload import prepare

    name = name_of(typed.repo_id)
    repository = None if typed.dry_run else Repository(typed.repo_id)
    if repository:
        repository.require_token()
    with tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True) as folder:
        files, left_out = prepare(
            _run_folder(typed),
            typed.configfile_name,
            typed.repo_id,
            typed.with_inputs,
            Path(folder, name),
        )
        show(f"{'Uploading' if repository else 'Would upload'} to {typed.repo_id}:")
        for path, source in files.items():
            show(f"  {decimal(source.stat().st_size):>10}  {one_line(path)}")
        if left_out:
            show(f"Left out of the config: {', '.join(left_out)}")
        if not repository:
            show("Nothing was sent, because of --dry-run.")
            return
        address, removed = repository.upload(files, typed.commit_message, typed.private)
    for path in removed:
        show(f"Removed {one_line(path)}, which an earlier push had left.")
    show(f"Pushed to {address}")


def _run_folder(typed: argparse.Namespace) -> Path:
    """As in mlagents-push-to-hf, a run in the current folder needs no --local-dir."""
    if typed.local_dir is not None:
        return local_path(typed.local_dir).expanduser()
    if typed.run_id is None:
        return Path()
    named = local_path(typed.results_dir).expanduser() / local_path(typed.run_id)
    return Path() if not named.exists() and (Path() / layout.CONFIGURATION).exists() else named


def _parser() -> argparse.ArgumentParser:
    parser = parser_of("push")
    parser.epilog = "No log, host name or local path is sent."
    add = parser.add_argument
    add("--repo-id", required=True, metavar="USER/NAME", help="It is created if it is missing.")
    add("--local-dir", metavar="DIR", help="The run's folder. Default: that of --run-id, or this.")
    add("--run-id", metavar="ID", help="The run's name in --results-dir.")
    add("--results-dir", default="results", metavar="DIR", help="Default: results.")
    add("--commit-message", default="Push to Hub", metavar="TEXT", help="Default: Push to Hub.")
    add(
        "--configfile-name",
        default=layout.CONFIGURATION,
        metavar="NAME",
        help=f"The config in the run's folder. Default: {layout.CONFIGURATION}.",
    )
    add("--private", action="store_true", help="Hide the repository from others.")
    add(
        "--with-inputs",
        action="store_true",
        help="Also send the demonstrations and other files that the config names.",
    )
    add("--dry-run", action="store_true", help="List the files, and send nothing.")
    add("--debug", action="store_true", help="Show tracebacks.")
    return parser
