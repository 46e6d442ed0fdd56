"""Adjustments to how pynetdicom moves messages, for both directions."""

import logging
import socket
import time
from contextlib import suppress
from typing import Any

from pynetdicom import evt
from pynetdicom.association import Association

log = logging.getLogger(__name__)

SMALL_MESSAGE_BYTES = 2**21  # room for anything but an instance
SILENT_SECONDS, DOZE_SECONDS = 0.5, 0.05


class Line:
    """An association's socket, with limits on time and size that pynetdicom does not set."""

    def __init__(self, association: Association, timeout_seconds: float) -> None:
        transport = association.dul.socket
        assert transport is not None and transport.socket is not None
        self.connection = transport.socket
        self.connection.settimeout(timeout_seconds)
        # Without this, Nagle's algorithm holds each small message back for 40 ms.
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.max_message_bytes = SMALL_MESSAGE_BYTES
        self._begin_message()
        transport.recv = self._receive  # type: ignore[method-assign]
        association.bind(evt.EVT_DIMSE_SENT, lambda _: self._begin_message())

    def _begin_message(self) -> None:
        self._received_bytes, self.last_heard = 0, time.monotonic()

    def _receive(self, nr_bytes: int) -> bytearray:
        self._received_bytes += nr_bytes
        if self._received_bytes > self.max_message_bytes:
            log.warning("cut off a peer whose message is over %d bytes", self.max_message_bytes)
            raise OSError("the message is too large")
        data = bytearray()
        while missing := nr_bytes - len(data):
            # A peer that uses Nagle's algorithm waits for this before it sends the rest.
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            if not (part := self.connection.recv(min(missing, 2**20))):
                break
            data += part
        self.last_heard = time.monotonic()
        return data


def cut(connection: socket.socket) -> None:
    """End a connection from another thread, which wakes whatever waits on it."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, if there is any


def doze_while_silent(association: Association, line: Line) -> None:
    """pynetdicom's two threads poll every millisecond. Forty idle pairs would starve the rest."""
    next_message, busy_delay = association.dimse.get_msg, association.dul._run_loop_delay

    def poll(block: bool = False) -> Any:
        is_silent = time.monotonic() > line.last_heard + SILENT_SECONDS
        association.dul._run_loop_delay = DOZE_SECONDS if is_silent else busy_delay
        if is_silent:
            time.sleep(DOZE_SECONDS)
        return next_message(block)

    association.dimse.get_msg = poll  # type: ignore[method-assign]


def keep_answers_for_sender(association: Association) -> None:
    """Stop pynetdicom's reactor thread from taking messages on an association that only sends.

    The reactor polls for requests and should pause during a C-STORE. On a busy machine it can
    wake late, take the answer and drop it, and the send then fails by timeout (pynetdicom 3.0).
    """
    wait_for_message = association.dimse.get_msg
    association.dimse.get_msg = (  # type: ignore[method-assign]
        lambda block=False: wait_for_message(block) if block else (None, None)
    )
