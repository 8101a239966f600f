"""Reading back what the real libraries have stored in the current folder."""

import json
import struct
from pathlib import Path

REWARD = "Ball/Environment/Cumulative Reward"

_BLOCK = 32768
_CHUNK = struct.Struct("<IHB")  # a checksum, the length, and which part of a record it is
_ENDS_A_RECORD = (1, 4)


def wandb_records(path):
    """A .wandb file is a LevelDB log, after seven bytes of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, record = path.read_bytes(), 7, b""
    while offset + _CHUNK.size <= len(data):
        _, length, part = _CHUNK.unpack_from(data, offset)
        offset += _CHUNK.size + length
        record += data[offset - length : offset]
        if part in _ENDS_A_RECORD:
            yield Record.FromString(record)
            record = b""
        if -offset % _BLOCK < _CHUNK.size:
            offset += -offset % _BLOCK


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class WandbRun:
    def __init__(self):
        self.config, self.rows, self.files, self.has_failed = {}, [], set(), None

    def add(self, record):
        self.config |= _values(record.config.update)
        self.files |= {entry.path for entry in record.artifact.manifest.contents}
        if record.HasField("history"):
            self.rows.append(_values(record.history.item))
        if record.HasField("exit"):
            self.has_failed = bool(record.exit.exit_code)

    @property
    def curve(self):
        return [(row["Ball/Step"], row[REWARD]) for row in self.rows if REWARD in row]

    @property
    def max_steps(self):
        return self.config["behaviors"]["Ball"]["max_steps"]


class MlflowRun:
    def __init__(self, client, run):
        self.metrics, self.params, self.tags = run.data.metrics, run.data.params, run.data.tags
        self.has_failed = {"FAILED": True, "FINISHED": False}.get(run.info.status)
        self.files = {each.path for each in client.list_artifacts(run.info.run_id)}
        history = client.get_metric_history(run.info.run_id, REWARD)
        self.curve = [(m.step, m.value) for m in sorted(history, key=lambda m: m.timestamp)]

    @property
    def max_steps(self):
        key = "behaviors.Ball.max_steps"
        return int(self.tags.get(f"changed.{key}", self.params[key]))


def stored_runs(service):
    """The oldest first."""
    if service == "wandb":
        runs = {}
        for path in sorted(
            Path("wandb").glob("offline-*/*.wandb"), key=lambda p: p.stat().st_mtime
        ):
            for record in wandb_records(path):
                runs.setdefault(path.stem, WandbRun()).add(record)
        return list(runs.values())
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    experiment = client.get_experiment_by_name("tiltyard").experiment_id
    found = client.search_runs([experiment], order_by=["start_time ASC"])
    return [MlflowRun(client, run) for run in found]
