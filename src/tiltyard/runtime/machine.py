"""What this process may use of the machine."""

import os
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil


def usable_cores() -> int:
    """Physical cores, since matrix products gain nothing from a core's second thread."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    with suppress(AttributeError):  # macOS has no affinity
        allowed = len(psutil.Process().cpu_affinity())
        # A small virtual machine's two "threads" are often whole cores of its host.
        cores = min(max(cores, 2), allowed)
    with suppress(OSError, ValueError):  # a container's limit
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def total_memory() -> int:
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


class CpuMeter:
    """The share of the whole machine's processor time in use, over the latest second or more."""

    def __init__(self) -> None:
        self._before = psutil.cpu_times()
        self._read_at = monotonic()
        self._share = 0.0

    def read(self) -> float:
        if monotonic() - self._read_at >= 1:
            now, before = psutil.cpu_times(), self._before
            self._share = 1 - (now.idle - before.idle) / max(sum(now) - sum(before), 1e-9)
            self._before, self._read_at = now, monotonic()
        return self._share
