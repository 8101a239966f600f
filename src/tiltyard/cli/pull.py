"""`tiltyard pull`."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiltyard.cli.flags import add_encoder_flag
from tiltyard.cli.main import parser_of, show, warn_on_stderr
from tiltyard.settings.run import CheckpointSettings
from tiltyard.settings.section import local_path, printable

if TYPE_CHECKING:
    from tiltyard.hub.download import Download

_MOST_NAMED = 10


def run(words: Sequence[str]) -> None:
    typed = _parser().parse_args(words)
    warn_on_stderr(typed.debug)

    from tiltyard.hub.client import Repository, name_of
    from tiltyard.hub.download import pull

    name = name_of(typed.repo_id)
    results = str(local_path(typed.local_dir).expanduser())
    place = CheckpointSettings(results_dir=results, run_id=typed.run_id or name)
    place.require_usable_run_id()
    download = pull(Repository(typed.repo_id), typed.revision, place.run_folder, typed.encoder)
    show(f"Pulled {typed.repo_id} into {place.run_folder}")
    show("\n".join(_notes(download, place.run_folder)))


def _notes(download: "Download", run: Path) -> Iterator[str]:
    from tiltyard.hub.config import ANY_BUILD

    config, skipped, missing_inputs = download
    if skipped:
        more = f" and {len(skipped) - _MOST_NAMED} more" if skipped[_MOST_NAMED:] else ""
        yield f"Not downloaded: {', '.join(map(printable, skipped[:_MOST_NAMED]))}{more}"
    if config is None:
        yield "It has no config that can be read. To train it further, give one of your own."
    elif config.left_out:
        yield "Left out of its config. Give those that you need and trust as flags, or add them:"
        for key, value in sorted(config.left_out.items()):
            yield f"  {key}: {printable(str(value))}"
        if any(key.endswith(".encoder") for key in config.left_out):
            yield "It cannot be resumed without its encoder, which `pull --encoder` keeps."
    for path in missing_inputs:
        yield f"Its config needs {path}, which was not shared. Put yours there, or edit the config."
    yield f'To measure it: tiltyard eval "{run}" {config.game if config else ANY_BUILD}'


def _parser() -> argparse.ArgumentParser:
    parser = parser_of("pull")
    parser.epilog = "The config loses every key that would run code or reach outside the run."
    add = parser.add_argument
    add("--repo-id", required=True, metavar="USER/NAME", help="The repository to download.")
    add("--local-dir", default=".", metavar="DIR", help="The run goes to DIR/NAME. Default: here.")
    add("--run-id", metavar="ID", help="A name for the run's folder in place of NAME.")
    add("--revision", metavar="REVISION", help="A branch, tag or commit. Default: the latest.")
    add_encoder_flag(parser)
    add("--debug", action="store_true", help="Show tracebacks.")
    return parser
