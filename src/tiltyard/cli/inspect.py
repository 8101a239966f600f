"""`tiltyard inspect`."""

import importlib
import json
from collections.abc import Sequence
from pathlib import Path

from tiltyard.cli.commands import parser_of
from tiltyard.cli.output import show, warn_on_stderr
from tiltyard.errors import SettingsError
from tiltyard.inspection.figures import as_text
from tiltyard.settings.section import local_path

# Each is a module of `inspection`. Only the one that is needed is imported, since torch is slow.
_KINDS = {".demo": "demonstration", ".pt": "checkpoint", ".onnx": "model"}


def run(words: Sequence[str]) -> None:
    parser = parser_of("inspect")
    parser.add_argument(
        "file", metavar="FILE", help="a .demo, .pt or .onnx file, or a folder of .demo files"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--debug", action="store_true", help="show where a failure happened")
    arguments = parser.parse_args(words)
    warn_on_stderr(arguments.debug)
    path = local_path(arguments.file)
    figures = importlib.import_module(f"tiltyard.inspection.{_kind(path)}").describe(path)
    show(json.dumps(figures, indent=2) if arguments.json else as_text(figures))


def _kind(path: Path) -> str:
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if is_folder:
        return _KINDS[".demo"]
    if not is_file:
        raise SettingsError(f"There is no file at {path.absolute()}. Check the path.")
    if path.suffix.lower() not in _KINDS:
        raise SettingsError(
            f"Cannot tell from its name what {path} is. Give a .demo, .pt or .onnx file. "
            "For a config, use `tiltyard check`."
        )
    return _KINDS[path.suffix.lower()]
