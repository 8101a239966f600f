"""What a tracking service must do, and what a run remembers of each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from secrets import token_hex
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel, Field

from tiltyard.checkpoints.progress import Ending

DEFAULT_PROJECT = "tiltyard"


class Link(BaseModel):
    """`run_logs/trackers/NAME.json`: the service's run, and how much of ours it has."""

    format_version: Literal[1] = 1
    id: str = Field(default_factory=lambda: token_hex(8))
    project: str | None = None
    entity: str | None = None
    rows: int = 0  # that were sent
    last_steps: dict[str, int] = {}  # that were sent, by event file


class Row(NamedTuple):
    """The scalars of one summary."""

    behavior: str
    event_file: str
    step: int
    time: float  # Unix seconds
    values: dict[str, float]


class ServiceRun(Protocol):
    """The class `Run` in the module that is named after the service. Only a sender imports it.

    Any call may block or raise, and is made again after it has raised.
    """

    confirms_rows: bool  # or else they are known to have arrived only after `finish`
    link: Link  # with nothing sent, if the service has made a new run
    place: str  # where the user finds it

    def __init__(self, link: Link, name: str) -> None: ...

    def send_config(self, config: Mapping[str, Any]) -> None: ...

    def send_rows(self, rows: Sequence[Row]) -> None: ...

    def send_files(self, files: Sequence[Path]) -> None: ...

    def finish(self, ending: Ending) -> None: ...
