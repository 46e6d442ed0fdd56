"""Adjustments to how pynetdicom moves messages, for both directions."""

import logging
import queue
import select
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from pynetdicom import _config, evt
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.pdu_primitives import P_DATA

from sctnode.node.wire import store_response

log = logging.getLogger(__name__)
_config.LOG_HANDLER_LEVEL = "none"  # it would describe each message for a log that is switched off

SMALL_MESSAGE_BYTES = 2**21  # room for anything but an instance
SILENT_SECONDS, LOOK_SECONDS, DOZE_SECONDS = 0.5, 0.004, 0.05
_WHOLE_COMMAND = b"\x03"  # PS3.8 E.2
OUT_OF_RESOURCES = 0xA700  # the status that asks a sender to try again later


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
        self.begin_message()
        transport.recv = self._receive  # type: ignore[method-assign]
        association.bind(evt.EVT_DIMSE_SENT, lambda _: self.begin_message())

    def begin_message(self) -> None:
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


def wait_instead_of_polling(association: Association, line: Line) -> None:
    """pynetdicom's two threads sleep for a millisecond between looks at their queues.

    That is a third of the time that an instance takes, and forty idle pairs starve the rest.
    Here each waits on whatever comes next, and looks at the rest less often on a silent line.
    """
    dul, dimse, peers_turn = association.dul, association.dimse, threading.Event()
    look_at_socket, send_message = dul._is_transport_event, dimse.send_msg

    def patience_seconds() -> float:
        return DOZE_SECONDS if time.monotonic() > line.last_heard + SILENT_SECONDS else LOOK_SECONDS

    def wait_then_look() -> bool:
        if not peers_turn.is_set():
            peers_turn.wait(patience_seconds())
        elif dul.to_provider_queue.empty() and dul.event_queue.empty():
            try:
                select.select([line.connection], [], [], patience_seconds())
            except (OSError, ValueError):  # it is closed
                time.sleep(LOOK_SECONDS)
        return look_at_socket()

    def send(primitive: Any, context_id: int) -> None:
        if isinstance(primitive, C_STORE) and primitive.Status == 0 and association.is_acceptor:
            data = P_DATA()
            data.presentation_data_value_list = [[context_id, _WHOLE_COMMAND + store_response(primitive)]]
            line.begin_message()
            dul.send_pdu(data)
        else:
            send_message(primitive, context_id)
        peers_turn.set()

    def next_request(block: bool = False) -> Any:
        try:
            return dimse.msg_queue.get(timeout=patience_seconds())
        except queue.Empty:
            return None, None

    peers_turn.set()
    association.bind(evt.EVT_DIMSE_RECV, lambda _: peers_turn.clear())
    dul._run_loop_delay = 0
    dul._is_transport_event = wait_then_look  # type: ignore[method-assign]
    dimse.send_msg = send  # type: ignore[method-assign]
    if association.is_acceptor:
        dimse.get_msg = next_request  # type: ignore[method-assign]


def keep_answers_for_sender(association: Association) -> None:
    """Stop pynetdicom's reactor thread from taking messages on an association that only sends.

    The reactor polls for requests and should pause during a C-STORE. On a busy machine it can
    wake late, take the answer and drop it, and the send then fails by timeout (pynetdicom 3.0).
    """
    wait_for_message = association.dimse.get_msg
    association.dimse.get_msg = (  # type: ignore[method-assign]
        lambda block=False: wait_for_message(block) if block else (None, None)
    )
