"""Pickled messages over a socket. Nothing here blocks but `wait`, so a stuck peer cannot stall its watcher."""

import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Iterable
from typing import Any

_LENGTH = struct.Struct("!Q")
_READ_BYTES = 1 << 18
_LONGEST_POLL_SECONDS = 86400.0  # poll() takes milliseconds in a C int


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.closed = False
        self._inbox = bytearray()
        self._outbox: deque[memoryview] = deque()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Any) -> None:
        """Send what the socket takes now. `wait` sends the rest."""
        if not self.closed:
            self._outbox.append(memoryview(frame(message)))
            self.flush()

    def flush(self) -> None:
        try:
            while self._outbox:
                sent = self.socket.send(self._outbox[0])
                self._outbox[0] = self._outbox[0][sent:]
                if not self._outbox[0]:
                    self._outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:
            # The peer is gone. `receive` closes the channel, after reading its last words.
            self._outbox.clear()

    def receive(self) -> list[Any]:
        """The messages that have fully arrived. Sets `closed` once the peer is gone."""
        while not self.closed:
            try:
                data = self.socket.recv(_READ_BYTES)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            if not data:
                self.close()
            self._inbox += data
        messages = []
        while len(self._inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]
            if len(self._inbox) < end:
                break
            messages.append(pickle.loads(memoryview(self._inbox)[_LENGTH.size : end]))
            del self._inbox[:end]
        return messages

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        self.socket.close()


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def wait(channels: Iterable[Channel], *, seconds: float | None = None, files: Iterable[int] = ()) -> None:
    """Sleep until a channel or file can be read, a channel can send more, or `seconds` have passed."""
    open_channels = [channel for channel in channels if not channel.closed]
    poller = select.poll()  # select() fails on descriptors above 1023
    for channel in open_channels:
        poller.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.has_unsent else 0))
    for file in files:
        poller.register(file, select.POLLIN)
    poller.poll(None if seconds is None else 1000 * min(max(seconds, 0), _LONGEST_POLL_SECONDS))
    for channel in open_channels:
        channel.flush()
