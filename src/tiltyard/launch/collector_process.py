"""The life of a collector process, and the channel to it."""

import logging
import logging.handlers
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import time
import traceback
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Protocol

from tiltyard.envs.pool import EnvPool
from tiltyard.errors import TiltyardError
from tiltyard.launch.pools import PoolPlan

_SMALLEST_BLOCK = 1 << 20
_PATIENCE = 0.05  # seconds between looks at the pipe while the games are silent
_GRACE = 6.0  # seconds to close the games after the trainer has gone


class Pipe(Protocol):
    """An end of `multiprocessing.Pipe`, whose class differs by platform."""

    @property
    def closed(self) -> bool: ...
    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...
    def poll(self, timeout: float | None = ..., /) -> bool: ...
    def close(self) -> None: ...


class Channel:
    """Each direction has one block, so a `send` must be answered before the next one.

    The receiver removes a block's name as soon as it has mapped it. The memory then goes with
    the two processes, however they end.
    """

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self._outgoing: SharedMemory | None = None
        self._incoming: SharedMemory | None = None
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        with self._sending:
            if not self.pipe.closed:
                self._send(message)

    def _send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        block = self._block_for(sum(len(view) for view in views))
        if block is None:
            self.post(message)
            return
        assert block.buf is not None
        start = 0
        for view in views:
            block.buf[start : start + len(view)] = view
            start += len(view)
        self.pipe.send((body, block.name, [len(view) for view in views]))

    def post(self, message: object) -> None:
        """Send by the pipe alone. Any thread may do so at any time."""
        with self._sending:
            self.pipe.send((pickle.dumps(message), None, []))

    def receive(self) -> Any:
        """Raises EOFError or OSError if the other process has gone."""
        body, name, sizes = self.pipe.recv()
        buffers = []
        if name is not None:
            if self._incoming is None or self._incoming.name != name:
                self._attach(name)
            assert self._incoming is not None
            assert self._incoming.buf is not None
            start = 0
            for size in sizes:
                buffers.append(bytearray(self._incoming.buf[start : start + size]))
                start += size
        return pickle.loads(body, buffers=buffers)

    def close(self) -> None:
        with self._sending:
            self.pipe.close()
            self._drop_outgoing()
        if self._incoming:
            self._incoming.close()

    def _attach(self, name: str) -> None:
        if self._incoming:
            self._incoming.close()
        self._incoming = SharedMemory(name)
        self._incoming.unlink()

    def _block_for(self, size: int) -> SharedMemory | None:
        if self._outgoing is None or self._outgoing.size < size:
            self._drop_outgoing()
            wanted = max(size * 3 // 2, _SMALLEST_BLOCK)
            with suppress(OSError):
                if _has_room(wanted):
                    self._outgoing = SharedMemory(create=True, size=wanted)
        return self._outgoing

    def _drop_outgoing(self) -> None:
        block, self._outgoing = self._outgoing, None
        if block:
            block.close()
            with suppress(FileNotFoundError):  # the receiver was first
                block.unlink()


def _has_room(size: int) -> bool:
    """Linux kills a process that writes to a full /dev/shm, and a container's is small."""
    try:
        return shutil.disk_usage("/dev/shm").free > 16 * size
    except OSError:
        return True


@dataclass(frozen=True)
class Failure:
    error: TiltyardError | None  # None for any other exception, which may not survive pickling
    summary: str
    traceback: str


class _Forwarder(logging.handlers.QueueHandler):
    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._channel.post(record)


def run_collector(index: int, plan: PoolPlan, pipe: Pipe) -> None:
    """Play until the trainer sends None, or is gone."""
    ignore_the_keyboard()
    end_with_parent()
    with closing(Channel(pipe)) as channel:
        logger = logging.getLogger("tiltyard")
        logger.setLevel(plan.log_level)
        logger.addHandler(_Forwarder(channel))
        try:
            with closing(plan.open()) as pool:
                _serve(index, pool, plan, channel)
        except Exception as error:
            known = error if isinstance(error, TiltyardError) else None
            failure = Failure(known, f"{type(error).__name__}: {error}", traceback.format_exc())
            with suppress(OSError):  # the closed pipe was the exception
                channel.post(failure)


def _serve(index: int, pool: EnvPool, plan: PoolPlan, channel: Channel) -> None:
    from tiltyard.kernels.jit import start_numba
    from tiltyard.kernels.threads import one_blas_thread
    from tiltyard.runtime.collector import Collector  # once the players are starting

    start_numba()
    collector = Collector(index, pool, plan.seed, plan.measures_game and not plan.has_stepped)
    awaits_command, command = False, None
    with one_blas_thread():
        while True:
            must_wait = awaits_command and command is None and collector.needs_command
            if channel.pipe.poll(None if must_wait else 0) and not (command := channel.receive()):
                return
            if command and (collector.needs_command or not collector.is_in_lockstep):
                collector.apply(command)
                awaits_command, command = False, None
            if not awaits_command and collector.report_is_due:
                channel.send(collector.take_report())
                awaits_command = True
            else:
                collector.play(_PATIENCE)


def ignore_the_keyboard() -> None:
    """Its signals reach every process of a console. The parent saves, and then ends this one."""
    for number in (signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGINT)):
        signal.signal(number, signal.SIG_IGN)


def end_with_parent(grace: float = _GRACE) -> None:
    """The last resort, for a process that is stuck when its trainer is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            time.sleep(grace)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
