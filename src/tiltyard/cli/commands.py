"""The commands. Each is a module with `run(words)`, which is imported only when it is chosen."""

import argparse
import importlib
from collections.abc import Sequence

from tiltyard.version import __version__

_COMMANDS = {
    "train": "Train the behaviours of a Unity game or another environment.",
    "check": "Check a config and flags, without starting anything.",
    "eval": "Measure a model's mean return.",
    "plot": "Draw the reward curves of runs.",
    "inspect": "Describe a demonstration, a checkpoint or an ONNX model.",
    "export": "Make an ONNX model from a checkpoint, with no game running.",
    "upgrade": "Rewrite a config of an older ML-Agents release in today's form.",
    "bench": "Measure training speed, and find the fastest flags for your game.",
}


def run_command(argv: Sequence[str]) -> None:
    name, *words = argv or ["--help"]
    if name not in _COMMANDS:
        parser = _overview()
        if name.lower().endswith((".yaml", ".yml", ".json")):
            parser.error(f"name the command first: tiltyard train {name} ...")
        name = parser.parse_args(argv).command
    importlib.import_module(f"{__package__}.{name}").run(words)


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
