"""A gRPC server for one game, on a port that nobody else has."""

import errno
import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import grpc

from tiltyard.errors import GameError

MAX_MESSAGE_BYTES = 2**30

Handler = Callable[[bytes, grpc.ServicerContext], bytes]
_Call = tuple[Callable[..., Any], tuple[Any, ...]]

_SERVICE = "communicator_objects.UnityToExternalProto"
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or two trainers would share a port without knowing
    ("grpc.enable_channelz", 0),
    # A wide window from the start, instead of pings to measure the line, which wake both sides.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 * 2**20),
    ("grpc.http2.max_frame_size", 4 * 2**20),
)


class PortBusyError(GameError):
    """None of the ports on offer could be taken."""


class Server:
    """Takes the first of `ports` that is free; 0 stands for any. `listen` adds an address."""

    def __init__(self, handler: Handler, ports: Iterable[int], listen: str | None) -> None:
        hosts = _hosts(listen)
        self._threads = _HandlerThreads()
        for wanted in ports:
            port = _free_port(hosts, wanted)
            if port and self._start(handler, hosts, port):
                self.port = port
                return
        self._threads.shutdown()
        raise PortBusyError

    def stop(self) -> threading.Event:
        """Refuse new calls, and give replies a moment to leave. The event tells when it is over."""
        stopped = self._server.stop(grace=0.5)
        self._threads.shutdown()
        return stopped

    def _start(self, handler: Handler, hosts: list[str], port: int) -> bool:
        size_limit = ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)
        self._server = grpc.server(self._threads, options=(*_OPTIONS, size_limit))
        exchange: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(handler)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, {"Exchange": exchange})]
        )
        try:
            for host in hosts:
                self._server.add_insecure_port(
                    f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                )
        except RuntimeError:  # somebody took the port since we looked
            self._server.start()  # only a server that has started gives back what it did bind
            self._server.stop(grace=None)
            return False
        self._server.start()
        return True


def _hosts(listen: str | None) -> list[str]:
    # Unity dials "localhost", which may be either, so both must be ours.
    hosts = ["127.0.0.1"]
    try:
        _bind("::1", 0)
        hosts.append("::1")
    except OSError:
        pass  # no IPv6 here
    if listen is None:
        return hosts
    try:
        found = socket.getaddrinfo(listen.strip("[]"), None, type=socket.SOCK_STREAM)
        address = str(found[0][4][0])
        _bind(address, 0)
    except (OSError, UnicodeError) as problem:
        raise GameError(
            f"Cannot listen on {listen!r}: {problem}. Give --listen an address of this machine, "
            "without a port, or 0.0.0.0 for all of them."
        ) from None
    if ipaddress.ip_address(address).is_unspecified:
        return [address]
    return list(dict.fromkeys([*hosts, address]))


def _free_port(hosts: list[str], port: int) -> int | None:
    """Looks before gRPC does, because gRPC prints an error for each port that is busy."""
    try:
        for host in hosts:
            port = _bind(host, port)
    except OSError as problem:
        if problem.errno in (errno.EMFILE, errno.ENFILE):
            raise GameError(
                "Too many files are open to listen for another player. "
                "Raise the limit (ulimit -n), or lower --num-envs."
            ) from None
        return None
    return port


def _bind(host: str, port: int) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        if os.name == "posix":  # the last run's closed connections do not make a port busy
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))
        return int(probe.getsockname()[1])


def confirm_reply(receipts: SimpleQueue[None]) -> None:
    """For a handler: have a receipt put there once gRPC has taken what the handler returns."""
    thread = threading.current_thread()
    assert isinstance(thread, _HandlerThread)
    thread.receipts = receipts


class _HandlerThread(threading.Thread):
    def __init__(self, calls: SimpleQueue[_Call | None]) -> None:
        super().__init__(name="unity-link", daemon=True)
        self._calls = calls
        self.receipts: SimpleQueue[None] | None = None

    def run(self) -> None:
        while call := self._calls.get():
            try:
                call[0](*call[1])
            finally:
                receipts, self.receipts = self.receipts, None
                if receipts is not None:
                    receipts.put(None)


class _HandlerThreads(ThreadPoolExecutor):
    """Daemon threads: the standard ones would keep Python from exiting while a game waits.

    There are two, so that a new game is heard while a lost one's last call is unanswered.
    """

    _COUNT = 2

    def __init__(self) -> None:
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        # gRPC watches the future only to limit concurrent calls, and we set no limit.
        self._done: Future[Any] = Future()
        self._done.set_result(None)
        for _ in range(self._COUNT):
            _HandlerThread(self._calls).start()

    def submit(self, function: Callable[..., Any], /, *args: Any, **_: Any) -> Future[Any]:
        self._calls.put((function, args))
        return self._done

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        for _ in range(self._COUNT):
            self._calls.put(None)
