"""What a check reports."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from sctnode.config.names import Check


class Verdict(StrEnum):
    CONVERT = "convert"
    HOLD = "hold"
    IGNORE = "ignore"


@dataclass(frozen=True)
class Finding:
    """`effect` is CONVERT for what is only noted. The texts name no patient."""

    check: Check
    observation: str
    advice: str
    value: float | str
    limit: float | str
    unit: str = ""
    effect: Verdict = Verdict.HOLD
    accepted: bool = False

    @property
    def message(self) -> str:
        return f"{self.observation} {self.advice}"

    def as_json(self) -> dict[str, Any]:
        value = self.value if isinstance(self.value, str) else round(float(self.value), 2)
        return {
            "check": self.check,
            "message": self.message,
            "value": value,
            "limit": self.limit,
            "unit": self.unit,
            "effect": self.effect,
            "accepted": self.accepted,
        }


@dataclass(frozen=True)
class Limit:
    """The range that a measured value must lie in. `observation` has a place for the value."""

    check: Check
    observation: str
    advice: str
    unit: str
    least: float = -float("inf")
    most: float = float("inf")

    def judge(self, value: float) -> Iterator[Finding]:
        if not self.least <= value <= self.most:
            side, limit = ("most", self.most) if value > self.most else ("least", self.least)
            amount = f"{limit:g} {self.unit}".replace(" %", "%").strip()
            observation = f"{self.observation.format(value)}; the {side} allowed is {amount}."
            yield Finding(self.check, observation, self.advice, value, limit, self.unit)
