"""`tiltyard upgrade`."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from tiltyard.atomic import replacing
from tiltyard.cli.commands import parser_of
from tiltyard.cli.flags import add_setting_flags, overrides_in
from tiltyard.cli.output import show, warn_on_stderr
from tiltyard.errors import SettingsError
from tiltyard.settings.legacy.upgrade import todays_form
from tiltyard.settings.load import load_settings


def run(words: Sequence[str]) -> None:
    parser = parser_of("upgrade")
    parser.add_argument("old", type=Path, metavar="OLD", help="The trainer's config.")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="NEW", help="The file to write. Without it, print."
    )
    parser.add_argument("--force", action="store_true", help="Replace NEW if it exists.")
    parser.add_argument("--debug", action="store_true", help="Show where an error happened.")
    add_setting_flags(parser, ("curriculum", "sampler", "checkpoint_interval", "keep_checkpoints"))
    typed = vars(parser.parse_args(words))
    output, force = typed["output"], typed.pop("force")
    warn_on_stderr(typed.pop("debug"))

    config = todays_form(load_settings(typed["old"], overrides_in(typed)))
    # A console may lack a letter, and YAML reads an escape only inside its own quotes.
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=output is not None)
    if output is None:
        show(text.rstrip())
    else:
        _write(output, text, force)
        show(f"Wrote {output}.")


def _write(path: Path, text: str, force: bool) -> None:
    try:
        if path.is_dir():
            raise SettingsError(f"{path} is a folder. Give -o the name of a file.")
        if path.exists() and not force:
            raise SettingsError(f"{path} exists. Choose another name, or replace it with --force.")
        with replacing(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None
