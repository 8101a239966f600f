"""A run in an MLflow store."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from tiltyard.checkpoints.progress import Ending
from tiltyard.metrics.trackers.service import DEFAULT_PROJECT, Link, Row

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # its own tries take four minutes

import mlflow
from mlflow.entities import Metric, Param, RunTag

_STATUS = {Ending.FINISHED: "FINISHED", Ending.STOPPED: "KILLED", Ending.FAILED: "FAILED"}
_LONGEST_KEY = 250
# The other characters, and what would make a key a path that is not in its shortest form.
_REFUSED = re.compile(r"[^\w./ -]|(?<![^/])[./]|[. ](?=/)|[./ ]\Z")
_PASSWORD = re.compile(r"(?<=://)[^/]*@")


class Run:
    confirms_rows = True

    def __init__(self, link: Link, name: str) -> None:
        uri = mlflow.get_tracking_uri()
        with _alone_in_store(uri):
            self._client = mlflow.MlflowClient()
            if self._has_run(link.id):
                self._client.update_run(link.id, status="RUNNING")
            else:
                run = self._client.create_run(self._experiment(), run_name=name)
                link = Link(id=run.info.run_id)
        self.link = link
        self.place = f"{_PASSWORD.sub('', uri)}, as run {link.id}"

    def send_config(self, config: Mapping[str, Any]) -> None:
        """MLflow lets no parameter change, so later values become tags."""
        known = self._client.get_run(self.link.id).data
        params, tags = [], []
        for key, value in {_key(key): value for key, value in _flattened(config)}.items():
            tag = _key(f"changed.{key}")
            if key not in known.params:
                params.append(Param(key, value))
            elif value != known.tags.get(tag, known.params[key]):
                tags.append(RunTag(tag, value))
        self._client.log_batch(self.link.id, params=params, tags=tags, synchronous=True)

    def send_rows(self, rows: Sequence[Row]) -> None:
        metrics = [
            Metric(_key(f"{row.behavior}/{tag}"), value, int(row.time * 1000), row.step)
            for row in rows
            for tag, value in row.values.items()
        ]
        self._client.log_batch(self.link.id, metrics, synchronous=True)

    def send_files(self, files: Sequence[Path]) -> None:
        for path in files:
            self._client.log_artifact(self.link.id, str(path))

    def finish(self, ending: Ending) -> None:
        self._client.set_terminated(self.link.id, _STATUS[ending])

    def _has_run(self, run_id: str) -> bool:
        try:
            run = self._client.get_run(run_id)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return bool(run.info.lifecycle_stage == "active")

    def _experiment(self) -> Any:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


def _alone_in_store(uri: str) -> AbstractContextManager[object]:
    """Two processes that both make the tables of a new local store can break it."""
    scheme, _, path = uri.partition("?")[0].partition(":///")
    return FileLock(f"{unquote(path)}.lock") if scheme == "sqlite" else nullcontext()


def _key(name: str) -> str:
    """One name that MLflow refuses would cost the whole batch."""
    return _REFUSED.sub("_", name[:_LONGEST_KEY])


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", str(value)
