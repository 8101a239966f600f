"""Turning an exception in someone else's code into a short message."""

import traceback
from pathlib import Path

from tiltyard.errors import GameError

_OURS = Path(__file__).parent


def fault(name: str, doing: str, error: BaseException) -> GameError:
    """`doing` completes "failed while ...". Raise the result from `error`."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != _OURS and not frame.filename.startswith("<frozen")
    ]
    what = f"{type(error).__name__}: {error}".rstrip(":. ")
    if not frames:
        return GameError(
            f"{name} does not keep to its library's interface ({what}, while {doing}). Check it "
            "with Gymnasium's check_env or PettingZoo's parallel_api_test."
        )
    return GameError(
        f"{name} failed while {doing}. {what} ({frames[-1].filename}, line {frames[-1].lineno}). "
        "Add --debug for the traceback."
    )
