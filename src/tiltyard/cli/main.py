"""The `tiltyard` command: its subcommands, its exit statuses, and how it prints.

Results go to stdout. Every command but `train` logs to stderr.
"""

import argparse
import errno
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from tiltyard.errors import TiltyardError
from tiltyard.metrics.console import for_terminal
from tiltyard.version import __version__

_INTERRUPTED = 130  # what shells report after Ctrl-C
_COMMANDS = {
    "init": "Write a first config for your game.",
    "doctor": "Play a game at random, and name what would keep it from learning.",
    "train": "Train the behaviours of a Unity game or another environment.",
    "check": "Check a config and flags, without starting anything.",
    "status": "Tell whether runs are alive, and how far they have come.",
    "eval": "Measure a model's mean return.",
    "plot": "Draw the reward curves of runs.",
    "compare": "Show what differs between runs, and how well each did.",
    "tune": "Search for the hyperparameters with which your game learns best.",
    "push": "Upload a run to the Hugging Face Hub.",
    "pull": "Download a run from the Hugging Face Hub.",
    "inspect": "Describe a demonstration, a checkpoint or an ONNX model.",
    "export": "Make an ONNX model from a checkpoint, with no game running.",
    "upgrade": "Rewrite a config of an older ML-Agents release in today's form.",
    "bench": "Measure training speed, and find the fastest flags for your game.",
}
_ENTRIES = {"check": "train:check"}  # any other command is the `run` of the module of its name


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 on a failure and 2 on a wrong use of the command."""
    try:
        run_command(sys.argv[1:] if argv is None else argv)
    except SystemExit as leaving:  # argparse, after --help or a usage error
        return leaving.code if isinstance(leaving.code, int) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        _show_error(error, logging.getLogger("tiltyard").level == logging.DEBUG)
        return 1
    return 0


def run_command(argv: Sequence[str]) -> None:
    name, *words = argv or ["--help"]
    if name not in _COMMANDS:
        parser = _overview()
        if name.lower().endswith((".yaml", ".yml", ".json")):
            parser.error(f"name the command first: tiltyard train {name} ...")
        name = parser.parse_args(argv).command
    # Imported only now, so that a command waits only for the libraries that it needs.
    pkgutil.resolve_name(f"{__package__}.{_ENTRIES.get(name, f'{name}:run')}")(words)


def parser_of(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"tiltyard {command}", description=_COMMANDS[command])


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tiltyard", description="A fast trainer for Unity ML-Agents games."
    )
    parser.add_argument("--version", action="version", version=f"tiltyard {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, text in _COMMANDS.items():
        subparsers.add_parser(name, help=text)
    return parser


def _show_error(error: Exception, debug: bool) -> None:
    if debug:
        _complain("".join(traceback.format_exception(error)).rstrip())
    if isinstance(error, TiltyardError):
        _complain(f"Error: {error}")
    else:
        advice = "" if debug else "\nRun again with --debug to see where it happened."
        _complain(f"Unexpected {type(error).__name__}: {error}{advice}")


def _complain(text: str) -> None:
    """An error may quote a game's log, or names from a file."""
    print(for_terminal(text, sys.stderr), file=sys.stderr)


def show(result: str) -> None:
    try:
        print(for_terminal(result, sys.stdout), flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # as from `| head`; EINVAL on Windows
            raise
        # Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def log_on_stderr(
    debug: bool, layout: str = "[%(levelname)s] %(message)s", level: int = logging.INFO
) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_HarmlessFormatter(layout))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("tiltyard").setLevel(logging.DEBUG if debug else level)


def warn_on_stderr(debug: bool) -> None:
    log_on_stderr(debug, "Warning: %(message)s", logging.WARNING)


class _HarmlessFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record), sys.stderr)
