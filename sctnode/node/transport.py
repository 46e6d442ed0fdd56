"""Two adjustments to how pynetdicom moves messages."""

import socket

from pynetdicom import evt
from pynetdicom.association import Association


def _send_at_once(event: evt.Event) -> None:
    """Without this, Nagle's algorithm holds each small message back for 40 ms."""
    connection = event.assoc.dul.socket
    if connection and connection.socket:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


NO_DELAY = (evt.EVT_CONN_OPEN, _send_at_once)


def keep_answers_for_sender(association: Association) -> None:
    """Stop pynetdicom's reactor thread from taking messages on an association that only sends.

    The reactor polls for requests and should pause during a C-STORE. On a busy machine it can
    wake late, take the answer and drop it, and the send then fails by timeout (pynetdicom 3.0).
    """
    wait_for_message = association.dimse.get_msg
    association.dimse.get_msg = (  # type: ignore[method-assign]
        lambda block=False: wait_for_message(block) if block else (None, None)
    )
