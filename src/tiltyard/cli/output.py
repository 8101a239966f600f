"""For commands whose result goes to stdout. Their warnings go to stderr."""

import logging
import os
import sys

from tiltyard.metrics.console import encodable


def warn_on_stderr(debug: bool) -> None:
    logging.basicConfig(stream=sys.stderr, format="Warning: %(message)s", force=True)
    logging.getLogger("tiltyard").setLevel(logging.DEBUG if debug else logging.WARNING)


def show(result: str) -> None:
    try:
        print(encodable(result, sys.stdout.encoding), flush=True)
    except BrokenPipeError:  # as from `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
