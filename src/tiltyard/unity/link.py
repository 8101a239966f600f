"""The conversation with the game on one port.

The handshake is answered here, by whichever thread polls, and needs nothing from the trainer.
Everything else is reported as an event.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from tiltyard.errors import GameError
from tiltyard.unity import messages
from tiltyard.unity.messages import (
    STATUS_OK,
    STATUS_STOP,
    GameVersions,
    Message,
    parse,
    parse_request,
)
from tiltyard.unity.server import Call, Client, Reactor, serve
from tiltyard.unity.side_channels import SideChannel, SideChannelManager


class GameSettings(NamedTuple):
    """What a game should have been sent by now. Replaced whole, since two threads read it."""

    parameters: bytes  # side-channel frames
    files: Mapping[str, bytes]  # a frame for each parameter that is a file
    resets: int = 0  # how many have been asked for

    def frames_since(self, sent: "GameSettings | None") -> bytes:
        """A file is sent only when it changes, since a game may rebuild its scene for it."""
        if self is sent:
            return b""
        known = sent.files if sent else {}
        files = (frame for name, frame in self.files.items() if frame != known.get(name))
        return self.parameters + b"".join(files)


@dataclass(frozen=True)
class Handshake:
    """What every game on a port is sent when it connects."""

    seed: int
    num_areas: int
    engine: bytes  # side-channel frames
    make_channels: Callable[[], Sequence[SideChannel]]  # which may have queued messages
    is_held: bool = False  # the first episode waits for `Link.release`


class Connection:
    """One game, from its first call to its last."""

    def __init__(
        self, versions: GameVersions, client: Client, channels: SideChannelManager
    ) -> None:
        self.versions, self.client, self.channels = versions, client, channels
        self.sent: GameSettings | None = None  # None until the handshake is over
        self.is_open = True
        self.has_heard_stop = False
        self.call: Call | None = None  # which waits for its answer
        self.answered_at = perf_counter()

    def take_frames(self, settings: GameSettings) -> bytes:
        """The side-channel data for the next reply. The user's comes last, and so prevails."""
        sent, self.sent = self.sent, settings
        return settings.frames_since(sent) + self.channels.collect()

    def answer(self, reply: bytes) -> None:
        """Give the reply to a call that has been reported."""
        call, self.call = self.call, None
        self.answered_at = perf_counter()
        if call:
            call.answer(reply)


class Connected(NamedTuple):
    connection: Connection


class Called(NamedTuple):
    """The game waits for `connection.answer`."""

    connection: Connection
    output: Message
    seconds: float  # since its last answer


class Left(NamedTuple):
    connection: Connection


class TurnedAway(NamedTuple):
    """A game introduced itself, in a protocol that we do not speak."""

    reason: GameError


LinkEvent = Connected | Called | Left | TurnedAway | Exception


class Link:
    """Serves one game at a time. A newcomer replaces it, since a crash sends no word.

    Other programs may call on the port too. They are told to stop, and nothing is reported.
    """

    def __init__(
        self,
        reactor: Reactor,
        ports: Iterable[int],
        listen: str | None,
        handshake: Handshake,
        settings: GameSettings,
        report: Callable[[LinkEvent], None],
    ) -> None:
        self.settings = settings
        self._reactor, self._handshake, self._report = reactor, handshake, report
        self._connection: Connection | None = None
        self._is_accepting = True
        self._is_held = handshake.is_held
        self.port = serve(reactor, self._exchange, report, ports, listen)

    def release(self) -> None:
        """End a held handshake, now or when the game comes to it."""
        with self._reactor.lock:
            self._is_held = False
            connection = self._connection
            if connection and connection.call and connection.sent is None:
                connection.answer(self._first_reset(connection))

    def hang_up(self) -> bool:
        """Turn away this game and any other. Says whether a game is there that will then quit."""
        with self._reactor.lock:
            self._is_accepting = False
            connection = self._connection
            if connection is None or not connection.is_open:
                return False
            self.dismiss(connection)
            return connection.sent is not None  # stopped in the handshake, Unity plays on alone

    @property
    def awaits_stop(self) -> bool:
        """Whether a game that was hung up on has yet to call, and so to hear of it."""
        connection = self._connection
        return bool(connection and connection.client.is_open and not connection.has_heard_stop)

    def dismiss(self, connection: Connection) -> None:
        """Tell the game to stop, in answer to its present call or its next one."""
        with self._reactor.lock:
            connection.is_open = False
            connection.has_heard_stop |= connection.call is not None
            connection.answer(messages.STOP)

    def _exchange(self, call: Call, data: bytes) -> None:
        try:
            reply = self._respond(call, data)
        except Exception as error:  # perhaps from the user's channels, and in the other thread
            self._report(error)
            reply = messages.STOP
        if reply is messages.STOP and self._connection and call.client is self._connection.client:
            self._connection.has_heard_stop = True
        if reply is not None:
            call.answer(reply)

    def _respond(self, call: Call, data: bytes) -> bytes | None:
        connection = self._connection if self._connection and self._connection.is_open else None
        is_known = connection is not None and call.client.game is connection
        request = parse_request(data) if is_known else parse("Request", data)
        if request is None:
            return messages.STOP
        output = request.output
        if not output.HasField("records") and output.introduction.communication_version:
            return self._greet(output.introduction, call.client)
        if connection is None or not (
            is_known or _has_reconnected(connection, call.client, request)
        ):
            return messages.STOP
        connection.client, call.client.game = call.client, connection
        if request.header.status != STATUS_OK:
            connection.is_open = False
            self._report(Left(connection))
            return messages.STOP
        if connection.sent is None and not self._is_held:
            return self._first_reset(connection)
        connection.call = call
        if connection.sent is not None:
            seconds = max(self._reactor.heard_at - connection.answered_at, 0)
            self._report(Called(connection, output, seconds))
        return None

    def _first_reset(self, connection: Connection) -> bytes:
        return messages.reset(self._handshake.engine + connection.take_frames(self.settings))

    def _greet(self, introduction: Message, client: Client) -> bytes:
        if not self._is_accepting:
            return messages.STOP
        try:
            versions = GameVersions.read(
                introduction.communication_version, introduction.package_version
            )
        except GameError as reason:
            self._report(TurnedAway(reason))
            return messages.STOP
        channels = SideChannelManager(self._handshake.make_channels())
        if self._connection is not None:
            self.dismiss(self._connection)
        self._connection = client.game = Connection(versions, client, channels)
        self._report(Connected(self._connection))
        return messages.welcome(versions, self._handshake.seed, self._handshake.num_areas)


def _has_reconnected(connection: Connection, client: Client, request: Message) -> bool:
    """Whether this is the game's next call, on a new TCP connection.

    gRPC opens one after an idle time, or when it runs out of stream ids, and may close the old
    one only later. Nothing in a call names its game, so it must be the very call that is due.
    """
    if client.game or connection.call:
        return False
    if request.header.status == STATUS_STOP:
        return not connection.client.is_open
    is_step = request.output.HasField("records")
    return bool(request.header.status == STATUS_OK and is_step == (connection.sent is not None))
