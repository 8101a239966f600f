"""Event files with curves that a test chooses."""

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tiltyard.metrics import tags


def record(run, begun, points, tag=tags.CUMULATIVE_REWARD, beside=None, writer="host"):
    """One start of a run, with TensorBoard's own writer. Points are (step, seconds, reward)."""
    path = run / "Ball" / f"events.out.tfevents.{begun}.{writer}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        writer = RecordWriter(stream)
        writer.write(Event(wall_time=begun, file_version="brain.Event:2").SerializeToString())
        for step, seconds, reward in points:
            values = {tag: reward, **(beside or {})}
            summary = {"value": [{"tag": t, "simple_value": v} for t, v in values.items()]}
            event = Event(wall_time=begun + seconds, step=step, summary=summary)
            writer.write(event.SerializeToString())
    return path
