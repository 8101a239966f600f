"""The files of --out."""

import csv
import io
import json
import platform
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tiltyard.bench.advice import fastest, flags_of
from tiltyard.bench.rows import Row, record_of
from tiltyard.errors import SettingsError
from tiltyard.judging.writing import writing
from tiltyard.runtime.machine import total_memory, usable_cores
from tiltyard.version import __version__

FORMAT_VERSION = 1


def require_writable(folder: Path) -> None:
    """Now, instead of after the measurements."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SettingsError(
            f"Cannot write in {folder}: {error.strerror or error}. Give --out another folder."
        ) from error


def write_files(
    rows: Sequence[Row], folder: Path, command: Sequence[str], is_complete: bool
) -> list[Path]:
    from tiltyard.bench.chart import save_chart  # matplotlib is slow to import

    paths = [folder / f"bench.{kind}" for kind in ("json", "csv", "png")]
    records, best = [record_of(row, rows) for row in rows], fastest(rows)
    document = {
        "format_version": FORMAT_VERSION,
        "command": list(command),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": _machine(),
        "complete": is_complete,
        "fastest_flags": flags_of(best) if best else None,
        "rows": [
            record | {"runs": [asdict(run) for run in row.runs]}
            for record, row in zip(records, rows, strict=True)
        ],
    }
    with writing(paths[0]) as stream:
        stream.write(json.dumps(document, indent=2).encode() + b"\n")
    with writing(paths[1]) as stream:
        stream.write(_as_csv(records).encode())
    save_chart(rows, paths[2])
    return paths


def _as_csv(records: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    columns = [name for name in records[0] if name != "reason"]  # which may hold a game's log
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({k: round(v, 3) if isinstance(v, float) else v for k, v in record.items()})
    return text.getvalue()


def _machine() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):  # on Linux, the above is only the architecture
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(":")[2].strip()
    return {
        "system": platform.platform(),
        "processor": processor,
        "cores": usable_cores(),
        "memory_megabytes": total_memory() // 2**20,
        "python": platform.python_version(),
        "tiltyard": __version__,
        **{package: version(package) for package in ("torch", "numpy", "numba")},
    }
