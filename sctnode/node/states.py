"""The life of a job. A job is one study."""

from enum import StrEnum


class State(StrEnum):
    RECEIVING = "receiving"
    CONVERTING = "converting"
    SENDING = "sending"
    DELIVERED = "delivered"
    HELD = "held"
    IGNORED = "ignored"
    FAILED = "failed"


# A new instance sends a job in any state back to RECEIVING, so the study is judged again whole.
TRANSITIONS = {
    State.RECEIVING: {State.CONVERTING, State.FAILED},
    State.CONVERTING: {State.SENDING, State.HELD, State.IGNORED, State.FAILED, State.RECEIVING},
    State.SENDING: {State.DELIVERED, State.RECEIVING},
    State.DELIVERED: {State.RECEIVING},
    State.HELD: {State.RECEIVING},
    State.IGNORED: {State.RECEIVING},
    State.FAILED: {State.RECEIVING},
}
