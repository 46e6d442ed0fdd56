"""Errors whose message is written for the user, in one line."""


class SctError(Exception):
    """The work could not be done. The message names the cause."""


class SettingsError(SctError):
    """A setting or an argument is wrong. The message names it and the fix."""


class HeldError(SctError):
    """A check found the scan unfit for planning. The message says why."""


def one_line(text: object) -> str:
    """Text that is safe on a terminal: whatever came from a file cannot move the cursor."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())
