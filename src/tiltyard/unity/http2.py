"""As much of HTTP/2 (RFC 9113) and gRPC as serving one unary method takes. It does no I/O.

With only one method, a request's headers say nothing, so they are never decompressed.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_MESSAGE_BYTES = 2**30

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _, _RST_STREAM, _SETTINGS, _, _PING, _, _WINDOW_UPDATE = range(9)
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED = 4, 8
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
_FIRST_WINDOW, _WIDEST_WINDOW = 2**16 - 1, 2**31 - 1
_SMALLEST_FRAME, _LARGEST_FRAME = 2**14, 2**24 - 1
_MOST_STREAMS = 16  # a game has one at a time
_MOST_UNSENT_BYTES = 2**26

_HEAD = struct.Struct(">IBI")  # the length with the type in its last byte, the flags, the stream
_PREFIX = struct.Struct(">?I")  # of a gRPC message: whether it is compressed, and its length
# In HPACK (RFC 7541), with no use of its dynamic table:
_REPLY_HEADERS = b"\x88\x0f\x10\x10application/grpc"  # :status 200, content-type
_REPLY_TRAILERS = b"\x00\x0bgrpc-status\x010"


class ProtocolError(Exception):
    """The other side is no gRPC client, or a broken one."""


class MessageTooLargeError(ProtocolError):
    pass


@dataclass(slots=True)
class _Stream:
    request: bytearray = field(default_factory=bytearray)
    credit: int = 0  # its window, beyond the initial one
    is_complete: bool = False
    unsent: memoryview | None = None  # of the reply


class Http2:
    """One connection's state. What it has to say gathers in `output`."""

    def __init__(self) -> None:
        # Windows as wide as they go, so that a game never waits for leave to send.
        settings = struct.pack(
            ">HIHI", _INITIAL_WINDOW_SIZE, _WIDEST_WINDOW, _MAX_FRAME_SIZE, _LARGEST_FRAME
        )
        self.output = bytearray()
        self._put(_SETTINGS, 0, 0, settings)
        self._put(_WINDOW_UPDATE, 0, 0, (_WIDEST_WINDOW - _FIRST_WINDOW).to_bytes(4))
        self._input = bytearray()
        self._has_preface = False
        self._streams: dict[int, _Stream] = {}
        self._newest_stream = 0
        self._received = 0  # since our window was last restored
        self._window = self._initial_window = _FIRST_WINDOW
        self._frame_size = _SMALLEST_FRAME

    def receive(self, data: bytes | memoryview) -> list[tuple[int, bytes]]:
        """The calls that these bytes complete: each one's stream and message."""
        self._input += data
        calls = []
        for kind, flags, number, payload in self._frames():
            if kind == _DATA:
                self._take_data(flags, number, payload)
            elif kind == _HEADERS:
                self._open(number)
            else:
                self._take_control(kind, flags, number, payload)
                continue
            stream = self._streams.get(number)
            if flags & _END_STREAM and stream and not stream.is_complete:
                stream.is_complete = True
                calls.append((number, _message_in(stream.request)))
        if len(self.output) > _MOST_UNSENT_BYTES:
            raise ProtocolError("it does not read our answers")
        return calls

    def reply(self, number: int, message: bytes) -> None:
        if stream := self._streams.get(number):  # unless the call was cancelled
            stream.unsent = memoryview(_PREFIX.pack(False, len(message)) + message)
            self._put(_HEADERS, _END_HEADERS, number, _REPLY_HEADERS)
            self._send(number, stream)

    def _frames(self) -> Iterator[tuple[int, int, int, bytearray]]:
        data, start = self._input, 0
        if not self._has_preface:
            if not _PREFACE.startswith(data[: len(_PREFACE)]):
                raise ProtocolError("it does not speak HTTP/2")
            if len(data) < len(_PREFACE):
                return
            self._has_preface, start = True, len(_PREFACE)
        while len(data) - start >= _HEAD.size:
            word, flags, number = _HEAD.unpack_from(data, start)
            end = start + _HEAD.size + (word >> 8)
            if end > len(data):
                break
            yield word & 0xFF, flags, number & _WIDEST_WINDOW, data[start + _HEAD.size : end]
            start = end
        del data[:start]

    def _open(self, number: int) -> None:
        if number > self._newest_stream:
            self._newest_stream = number
            self._streams[number] = _Stream()
            if len(self._streams) > _MOST_STREAMS:
                raise ProtocolError("it makes many calls at once")

    def _take_data(self, flags: int, number: int, payload: bytearray) -> None:
        self._received += len(payload)
        if self._received > _WIDEST_WINDOW // 4:
            self._put(_WINDOW_UPDATE, 0, 0, self._received.to_bytes(4))
            self._received = 0
        if flags & _PADDED and payload:
            payload = payload[1 : len(payload) - payload[0]]
        stream = self._streams.get(number)
        if stream is None or stream.is_complete:
            return
        stream.request += payload
        if len(stream.request) >= _PREFIX.size:
            _, length = _PREFIX.unpack_from(stream.request)
            if length > MAX_MESSAGE_BYTES:
                raise MessageTooLargeError(length)
            if len(stream.request) > _PREFIX.size + length:
                raise ProtocolError("it sends several messages in one call")

    def _take_control(self, kind: int, flags: int, number: int, payload: bytearray) -> None:
        if kind == _PING and not flags & _ACK:
            self._put(_PING, _ACK, 0, payload)
        elif kind == _RST_STREAM:
            self._streams.pop(number, None)
        elif kind == _SETTINGS and not flags & _ACK:
            if len(payload) % 6:
                raise ProtocolError("its settings are cut short")
            settings = dict(struct.iter_unpack(">HI", payload))
            self._initial_window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            size = settings.get(_MAX_FRAME_SIZE, self._frame_size)
            self._frame_size = min(max(size, _SMALLEST_FRAME), _LARGEST_FRAME)
            self._put(_SETTINGS, _ACK, 0, b"")
        elif kind == _WINDOW_UPDATE and not number:
            self._window += int.from_bytes(payload[:4])
        elif kind == _WINDOW_UPDATE and number in self._streams:
            self._streams[number].credit += int.from_bytes(payload[:4])
        for waiting, stream in list(self._streams.items()):
            self._send(waiting, stream)

    def _send(self, number: int, stream: _Stream) -> None:
        while stream.unsent:
            size = min(self._window, self._initial_window + stream.credit, self._frame_size)
            if size <= 0:
                return
            part, stream.unsent = stream.unsent[:size], stream.unsent[size:]
            self._window -= len(part)
            stream.credit -= len(part)
            self._put(_DATA, 0, number, part)
            if not stream.unsent:
                self._put(_HEADERS, _END_HEADERS | _END_STREAM, number, _REPLY_TRAILERS)
                del self._streams[number]

    def _put(
        self, kind: int, flags: int, number: int, payload: bytes | bytearray | memoryview
    ) -> None:
        self.output += _HEAD.pack(len(payload) << 8 | kind, flags, number)
        self.output += payload


def _message_in(request: bytearray) -> bytes:
    if request[: _PREFIX.size] != _PREFIX.pack(False, max(len(request) - _PREFIX.size, 0)):
        raise ProtocolError("its message is compressed, or cut short")
    message = bytes(memoryview(request)[_PREFIX.size :])
    request.clear()
    return message
