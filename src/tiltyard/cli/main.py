"""The `tiltyard` command: its exit statuses, and how its failures are shown."""

import logging
import sys
import traceback
from collections.abc import Sequence

from tiltyard.errors import TiltyardError

_INTERRUPTED = 130  # what shells report after Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 on a failure and 2 on a wrong use of the command."""
    try:
        # Imported here, so that a Ctrl-C during the imports is quiet too.
        from tiltyard.cli.commands import run_command

        run_command(sys.argv[1:] if argv is None else argv)
    except SystemExit as leaving:  # argparse, after --help or a usage error
        return leaving.code if isinstance(leaving.code, int) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        _show(error, logging.getLogger("tiltyard").level == logging.DEBUG)
        return 1
    return 0


def _show(error: Exception, debug: bool) -> None:
    from tiltyard.cli.output import complain

    if debug:
        complain("".join(traceback.format_exception(error)).rstrip())
    if isinstance(error, TiltyardError):
        complain(f"Error: {error}")
    else:
        advice = "" if debug else "\nRun again with --debug to see where it happened."
        complain(f"Unexpected {type(error).__name__}: {error}{advice}")
