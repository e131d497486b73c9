"""Pickled messages over a socket. Nothing here blocks but `wait`, so a stuck peer cannot stall its watcher."""

import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Iterable
from typing import Any

_LENGTH = struct.Struct("!Q")
_LONGEST_POLL_SECONDS = 86400.0  # poll() takes milliseconds in a C int


class Channel:
    """One end of a non-blocking socket that carries pickled messages."""

    _unfilled: memoryview

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.closed = False
        self._expect(None)
        self._outbox: deque[memoryview] = deque()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Any) -> None:
        """Send what the socket takes now. `wait` sends the rest."""
        if not self.closed:
            self._outbox.extend(map(memoryview, frame(message)))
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
        messages = []
        while not self.closed:
            try:
                count = self.socket.recv_into(self._unfilled)
            except BlockingIOError:
                break
            except OSError:
                count = 0
            self._unfilled = self._unfilled[count:]
            if count == 0:
                self.close()
            elif self._unfilled:
                continue
            elif self._reading_length:
                self._expect(_LENGTH.unpack(self._inbox)[0])
            else:
                messages.append(pickle.loads(self._inbox))
                self._expect(None)
        return messages

    def _expect(self, length: int | None) -> None:
        """Make room for a message of `length` bytes or, given None, for the next length."""
        self._reading_length = length is None
        self._inbox = bytearray(length or _LENGTH.size)
        self._unfilled = memoryview(self._inbox)

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        self.socket.close()


def frame(message: Any) -> tuple[bytes, bytes]:
    """A message as it is sent: its length, and its pickle."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)), data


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
