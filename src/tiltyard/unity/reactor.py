"""All the sockets of a pool's games, served by whichever thread has time.

The collector polls them itself, since handing each message from thread to thread would cost more
than acting on it. While it is busy, a background thread greets newcomers and answers pings.
"""

import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

LONGEST_POLL = 0.05  # seconds; also how often the background thread looks
_NO_WAIT = 1e-4

Ready = Callable[[], None]


class Reactor:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # held during all that touches a socket or a call
        self.heard_at = self._polled_at = perf_counter()  # when the latest data probably came
        self.scratch = memoryview(bytearray(2**20))
        self._selector = selectors.DefaultSelector()
        self._closed = threading.Event()
        threading.Thread(target=self._poll_meanwhile, name="unity-link", daemon=True).start()

    def watch(self, sock: socket.socket, on_ready: Ready) -> None:
        sock.setblocking(False)
        with self.lock:
            self._selector.register(sock, selectors.EVENT_READ, on_ready)

    def await_room(self, sock: socket.socket, on_ready: Ready, is_full: bool) -> None:
        self._selector.modify(
            sock, selectors.EVENT_READ | is_full * selectors.EVENT_WRITE, on_ready
        )

    def drop(self, sock: socket.socket) -> None:
        with self.lock, suppress(KeyError, ValueError):
            self._selector.unregister(sock)
        sock.close()

    def poll(self, timeout: float) -> None:
        """Serve what is ready, after waiting for something for at most `timeout` seconds."""
        with self.lock:
            if not self._selector.get_map():  # which Windows would take for an error
                return
            started = perf_counter()
            ready = self._selector.select(min(timeout, LONGEST_POLL))
            now = perf_counter()
            self.heard_at = now if now - started > _NO_WAIT else (self._polled_at + now) / 2
            self._polled_at = now
            for key, _ in ready:
                key.data()

    def close(self) -> None:
        self._closed.set()
        with self.lock:
            for key in list((self._selector.get_map() or {}).values()):
                assert isinstance(key.fileobj, socket.socket)
                self.drop(key.fileobj)
            self._selector.close()

    def _poll_meanwhile(self) -> None:
        while not self._closed.wait(LONGEST_POLL):
            if perf_counter() - self._polled_at > LONGEST_POLL / 2 and self.lock.acquire(False):
                try:
                    self.poll(0)
                finally:
                    self.lock.release()
