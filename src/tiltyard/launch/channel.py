"""Messages between two processes: arrays by shared memory, and the rest by a pipe."""

import pickle
import shutil
import threading
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Protocol

_SMALLEST_BLOCK = 1 << 20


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
