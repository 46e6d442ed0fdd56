"""A site's record of which model, curve and sequences it has commissioned."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sctnode.config.errors import SettingsError
from sctnode.config.loading import read_text
from sctnode.dicom_io.staging import staged


class Approval(BaseModel):
    model_sha256: str
    curve_sha256: str
    sequences: list[str]
    report_sha256: str
    by: str
    at: datetime

    @property
    def record(self) -> str:
        return f"Commissioned on {self.at:%Y-%m-%d}, by report {self.report_sha256[:12]}"


class Approvals(BaseModel):
    format_version: Literal[1] = 1
    approvals: list[Approval] = []

    def find(self, model_sha256: str, curve_sha256: str, sequence: str) -> Approval | None:
        for approval in self.approvals:
            is_same = (approval.model_sha256, approval.curve_sha256) == (model_sha256, curve_sha256)
            if is_same and sequence in approval.sequences:
                return approval
        return None


def load_approvals(path: Path | None) -> Approvals:
    if path is None or not path.exists():
        return Approvals()
    try:
        return Approvals.model_validate_json(read_text(path))
    except ValidationError as error:
        raise SettingsError(f"{path} is damaged, or from a newer sctnode") from error


def add_approval(path: Path, approval: Approval) -> None:
    approvals = load_approvals(path)
    approvals.approvals.append(approval)
    with staged(path) as draft:
        draft.write_text(approvals.model_dump_json(indent=2), encoding="utf-8")
