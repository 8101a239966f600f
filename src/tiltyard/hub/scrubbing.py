"""A run's files without what they say of the machine that wrote them."""

import io
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tiltyard.checkpoints import layout
from tiltyard.metrics.writers import read_events

_ANNOTATIONS = ("doc_string", "metadata_props")  # torch's exporters put stack traces there
_OUR_EVENTS = re.compile(r"\d+\.\d+\.tiltyard")
_VERSION = re.compile(r"\d[\w.+]*")


def scrubbed_model(path: Path) -> bytes | None:
    """None if it cannot be read. Weights that lie in a file beside it are taken in."""
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError):
        return None
    if not model.graph.output:
        return None
    _clear_annotations(model)
    data: bytes = model.SerializeToString()
    return data


def _clear_annotations(message: Message) -> None:
    for field, value in message.ListFields():
        if field.name in _ANNOTATIONS:
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                _clear_annotations(part)


def events_name(path: Path, number: int) -> str:
    """mlagents-learn puts the host's name after the time. The files keep their order."""
    ending = path.name.removeprefix(layout.EVENTS)
    if _OUR_EVENTS.fullmatch(ending):
        return path.name
    seconds = ending.partition(".")[0]
    return f"{layout.EVENTS}{seconds if seconds.isdecimal() else 0}.{number:04}"


def scrubbed_events(path: Path) -> bytes:
    """Only scalars and histograms stay: the text of the hyperparameters has paths in it."""
    stream = io.BytesIO()
    writer = RecordWriter(stream)
    for event, _ in read_events(path.read_bytes()):
        kept = Event(wall_time=event.wall_time, step=event.step)
        if event.file_version:
            kept.file_version = event.file_version
        elif event.HasField("session_log"):
            kept.session_log.status = event.session_log.status
        for value in event.summary.value:
            if value.HasField("simple_value"):
                kept.summary.value.add(tag=value.tag, simple_value=value.simple_value)
            elif value.HasField("histo"):
                kept.summary.value.add(tag=value.tag, histo=value.histo)
        if kept.WhichOneof("what"):
            writer.write(kept.SerializeToString())
    return stream.getvalue()


def scrubbed_status(path: Path) -> bytes | None:
    """Its numbers and versions, with paths within the run. None if it is damaged.

    mlagents-learn deletes the files that the paths lead to, so a stranger's are replaced too.
    """
    try:
        sections = json.loads(path.read_bytes())
        kept = {name: _scrubbed_section(name, keys) for name, keys in sections.items()}
    except (ValueError, AttributeError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return json.dumps(kept, indent=4).encode()


def _scrubbed_section(name: str, keys: dict[str, Any]) -> dict[str, Any]:
    kept, folder = _numbers_and_versions(keys), PurePosixPath(layout.file_name(name))

    def entry(listed: dict[str, Any]) -> dict[str, Any]:
        stem = folder / f"{folder}-{int(listed['steps'])}"
        paths = {"file_path": f"{stem}.onnx", "auxillary_file_paths": [f"{stem}.pt"]}
        return _numbers_and_versions(listed) | paths

    if isinstance(listed := keys.get("checkpoints"), list):
        kept["checkpoints"] = list(map(entry, listed))
    if final := keys.get("final_checkpoint"):
        kept["final_checkpoint"] = entry(final) | {"file_path": f"{folder}.onnx"}
    return kept


def _numbers_and_versions(keys: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in keys.items()
        if isinstance(value, int | float | None)
        or (key.endswith("_version") and _VERSION.fullmatch(str(value)))
    }
