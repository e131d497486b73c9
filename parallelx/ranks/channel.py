"""A `multiprocessing` connection that never blocks its owner, so a stuck peer cannot stall the watcher."""

import contextlib
import os
import socket
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

Inbox = SimpleQueue[tuple["Channel", Any]]
"""What several channels have received, in order. A channel's last message is None."""


class Channel:
    """Sends in one thread, and receives into `inbox` in another."""

    def __init__(self, connection: Connection, inbox: Inbox) -> None:
        self.connection = connection
        self.closed = False
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._send_all, daemon=True).start()
        threading.Thread(target=self._receive_all, args=(inbox,), daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """End both threads. The descriptor is freed with the connection, once neither can be using it."""
        self.closed = True
        self._outbox.put(None)
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as link:
            link.shutdown(socket.SHUT_RDWR)

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self.connection.send(message)

    def _receive_all(self, inbox: Inbox) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    inbox.put((self, self.connection.recv()))
        finally:
            self.close()
            inbox.put((self, None))
