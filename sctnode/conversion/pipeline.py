"""A study's path from MR files to a CT. `convert` and `serve` both take it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from sctnode.config.errors import SctError, SettingsError
from sctnode.config.names import Check
from sctnode.config.settings import SiteSettings
from sctnode.conversion import grid
from sctnode.conversion.agreement import Conversion, check_agreement, measure_agreement
from sctnode.conversion.approvals import load_approvals
from sctnode.conversion.calibration import load_curve
from sctnode.conversion.choice import choose, second_opinion
from sctnode.conversion.findings import Verdict
from sctnode.conversion.header_checks import check_one_patient
from sctnode.conversion.inspection import inspect
from sctnode.conversion.policy import Policy
from sctnode.conversion.result_checks import check_result
from sctnode.conversion.scan import Scan
from sctnode.conversion.synthetic_ct import SyntheticCt
from sctnode.dicom_io.stacks import group_by

if TYPE_CHECKING:
    from sctnode.conversion.generator import Generator

STRAY_IMAGES = 3


@dataclass(frozen=True)
class Outcome:
    scans: list[Scan]
    chosen: Scan | None  # the scan that came nearest to conversion
    conversion: Conversion | None = None  # to look at, also when it is held
    ct: SyntheticCt | None = None

    @property
    def verdict(self) -> Verdict:
        return self.chosen.verdict if self.chosen else Verdict.IGNORE

    @property
    def is_unreadable(self) -> bool:
        return bool(self.chosen and any(f.check == Check.UNREADABLE for f in self.chosen.findings))

    @property
    def reason(self) -> str:
        """Why there is no CT, in one line."""
        if self.chosen is None:
            return "There are no DICOM files."
        return " ".join(f"[{f.check}] {f.message}" for f in self.chosen.obstacles)


class Pipeline:
    def __init__(self, site: SiteSettings) -> None:
        self.settings = site.ct
        self.curve = load_curve(site.ct.calibration)
        self.policy = Policy(site)
        if site.ct.model:  # which may know other sequences than the shipped one
            known = {*self.generator.sequences} - {"OTHER"}
            known |= {"T1", "T1C"} if known & {"T1", "T1C"} else set()
            self.policy = Policy(site, sorted(known))

    @cached_property
    def generator(self) -> "Generator":
        """Loaded once: a file that changes later does not change a running node."""
        from sctnode.conversion.generator import cached_generator  # a held study needs no torch

        try:
            return cached_generator(self.settings.model, self.settings.tile_memory_mb)
        except SctError as error:
            raise SettingsError(str(error)) from error

    def convert(
        self, paths: Collection[Path], policy: Policy | None = None, thorough: bool = False
    ) -> Outcome:
        """Make one CT from the best scan of one study, unless a check holds it.

        `thorough` checks the result of a held scan too, so that one release covers all findings.
        """
        scans = inspect(paths, policy or self.policy).scans
        study = _one_study(scans)
        scan = choose(study)
        if scan is None or scan.verdict == Verdict.IGNORE or scan.is_broken:
            return Outcome(scans, scan)
        if scan.obstacles and not thorough:
            return Outcome(scans, scan)

        try:
            result = self.generate(scan.read_image(), self.generator.gives_uncertainty)
        except SctError:
            if scan.obstacles:  # which say better what is wrong
                return Outcome(scans, scan)
            raise
        scan.add(check_result(result.ct, result.uncertainty_hu))
        if second := second_opinion(scan, study):
            agreement = measure_agreement(result, self.generate(second.read_image()), self.curve)
            scan.add(check_agreement(agreement, second.name))
        if scan.obstacles:
            return Outcome(scans, scan, result)
        approvals = load_approvals(self.settings.approvals)  # afresh, so they need no restart
        model_sha256 = self.generator.model_sha256
        ct = SyntheticCt(
            result.ct, result.uncertainty_hu, scan, model_sha256, self.curve, approvals
        )
        return Outcome(scans, scan, result, ct)

    def generate(self, mr: sitk.Image, uncertainty: bool = False) -> Conversion:
        hu, uncertainty_hu = self.generator.generate(mr, uncertainty)
        sct = grid.planning_ct(hu, mr, self.settings.voxel_mm, self.settings.margin_mm)
        return Conversion(mr, sct, uncertainty_hu)


def _one_study(scans: list[Scan]) -> list[Scan]:
    """The scans to choose from. A stray image of another study is set aside; a scan is not."""
    candidates = [scan for scan in scans if scan.verdict != Verdict.IGNORE]
    studies = list(group_by(candidates, lambda scan: scan.attribute("StudyInstanceUID")).values())
    real = [study for study in studies if any(len(s.frames) > STRAY_IMAGES for s in study)]
    kept = [scan for study in real or studies for scan in study]
    for stray in set(candidates) - set(kept):
        stray.chosen, stray.choice = False, "Not chosen: a stray image of another study."
    if len(real or studies) > 1:
        if not (mixed := list(check_one_patient(frame for s in kept for frame in s.frames))):
            count = len(real or studies)
            raise SctError(f"the input holds {count} MR studies; convert one at a time")
        for scan in kept:
            scan.add(mixed)
    return kept or scans
