"""The conversation with the game on one port.

The handshake is answered here, in gRPC's threads, so that it needs nothing from the trainer.
Everything else is reported as an event.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter
from typing import NamedTuple

import grpc

from tiltyard.unity import replies
from tiltyard.unity.channels import SideChannel
from tiltyard.unity.messages import STATUS_OK, Message, parse_request
from tiltyard.unity.server import Server, confirm_reply
from tiltyard.unity.switchboard import Switchboard
from tiltyard.unity.versions import GameVersions


class Orders(NamedTuple):
    """What a game should have been told by now. Replaced whole, since two threads read it."""

    parameters: bytes  # side-channel frames
    files: Mapping[str, bytes]  # a frame for each parameter that is a file
    resets: int = 0  # how many have been asked for

    def frames_since(self, told: "Orders | None") -> bytes:
        """A file is sent only when it changes, since a game may rebuild its scene for it."""
        if self is told:
            return b""
        sent = told.files if told else {}
        files = (frame for name, frame in self.files.items() if frame != sent.get(name))
        return self.parameters + b"".join(files)


@dataclass(frozen=True)
class Welcome:
    """What every game on a port is told when it connects."""

    seed: int
    num_areas: int
    engine: bytes  # side-channel frames
    make_channels: Callable[[], Sequence[SideChannel]]  # which may have queued messages


class Connection:
    """One game, from its first call to its last."""

    def __init__(self, versions: GameVersions, peer: str, channels: Switchboard) -> None:
        self.versions, self.peer, self.channels = versions, peer, channels
        self.told: Orders | None = None  # None until the handshake is over
        self.is_open = True
        self._answers: SimpleQueue[bytes] = SimpleQueue()
        self._receipts: SimpleQueue[None] = SimpleQueue()
        self.answered_at = perf_counter()

    def take_frames(self, orders: Orders) -> bytes:
        """The side-channel data for the next reply. The user's comes last, and so prevails."""
        told, self.told = self.told, orders
        return orders.frames_since(told) + self.channels.collect()

    def answer(self, reply: bytes) -> None:
        """Give the reply to a call that has been reported."""
        self._answers.put(reply)
        # The handler needs the GIL until the reply has left. If we did not block, the game would
        # stand idle for as long as our caller went on computing.
        self._receipts.get()

    def await_answer(self) -> bytes:
        confirm_reply(self._receipts)
        reply = self._answers.get()
        self.answered_at = perf_counter()
        return reply

    def hang_up(self) -> None:
        """Tell the game to stop, in answer to its present call or its next one."""
        self.is_open = False
        self._answers.put(replies.STOP)


class Connected(NamedTuple):
    connection: Connection


class Called(NamedTuple):
    """The game waits for `connection.answer`."""

    connection: Connection
    output: Message
    seconds: float  # since its last answer


class Left(NamedTuple):
    connection: Connection


LinkEvent = Connected | Called | Left | Exception


class Link:
    """Serves one game at a time. A newcomer replaces it, since a crash sends no word."""

    def __init__(
        self,
        ports: Iterable[int],
        listen: str | None,
        welcome: Welcome,
        orders: Orders,
        report: Callable[[LinkEvent], None],
    ) -> None:
        self.orders = orders
        self._welcome, self._report = welcome, report
        self._connection: Connection | None = None
        self._replaced_peers: set[str] = set()
        self._is_accepting = True
        self.server = Server(self._exchange, ports, listen)

    def hang_up(self) -> bool:
        """Turn away this game and any other. Says whether a game is there that will then quit."""
        self._is_accepting = False
        connection = self._connection
        if connection is None or not connection.is_open:
            return False
        connection.hang_up()
        return connection.told is not None  # stopped in the handshake, Unity plays on alone

    def _exchange(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return self._respond(parse_request(data), context)
        except Exception as error:  # perhaps from the user's channels, and gRPC would swallow it
            self._report(error)
            return replies.STOP

    def _respond(self, request: Message, context: grpc.ServicerContext) -> bytes:
        output = request.output
        if not output.HasField("records") and output.HasField("introduction"):
            return self._greet(output.introduction, context.peer())
        connection = self._connection
        if connection is None or not connection.is_open:
            return replies.STOP
        if self._replaced_peers and context.peer() in self._replaced_peers:
            return replies.STOP
        if request.header.status != STATUS_OK:
            connection.is_open = False
            self._report(Left(connection))
            return replies.STOP
        if connection.told is None:
            return replies.reset(self._welcome.engine + connection.take_frames(self.orders))
        self._report(Called(connection, output, perf_counter() - connection.answered_at))
        return connection.await_answer()

    def _greet(self, introduction: Message, peer: str) -> bytes:
        if not self._is_accepting:
            return replies.STOP
        versions = GameVersions.read(
            introduction.communication_version, introduction.package_version
        )
        channels = Switchboard(self._welcome.make_channels())
        if self._connection is not None:
            self._connection.hang_up()
            self._replaced_peers.add(self._connection.peer)
        self._replaced_peers.discard(peer)
        self._connection = Connection(versions, peer, channels)
        self._report(Connected(self._connection))
        return replies.welcome(versions, self._welcome.seed, self._welcome.num_areas)
