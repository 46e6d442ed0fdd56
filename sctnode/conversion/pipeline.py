"""A study's path from MR files to a CT. `convert` and `serve` both take it."""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk
from pydicom.uid import UID, ExplicitVRLittleEndian

from sctnode.config.checks import Check
from sctnode.config.errors import SctError, SettingsError
from sctnode.config.settings import Identity, SiteSettings
from sctnode.conversion import grid
from sctnode.conversion.agreement import Conversion, check_agreement, measure_agreement
from sctnode.conversion.calibration import Curve, load_curve
from sctnode.conversion.choice import choose, second_opinion
from sctnode.conversion.findings import Verdict
from sctnode.conversion.header_checks import check_one_patient
from sctnode.conversion.inspection import inspect
from sctnode.conversion.policy import Policy
from sctnode.conversion.result_checks import check_result
from sctnode.conversion.scan import Scan
from sctnode.dicom_io.ct_header import (
    Provenance,
    anonymous_ct_header,
    ct_header,
    mark_as_replacement,
)
from sctnode.dicom_io.stacks import Stack, group_by
from sctnode.dicom_io.staging import staged
from sctnode.dicom_io.volumes import is_volume_file, write_volume
from sctnode.dicom_io.writing import write_series

if TYPE_CHECKING:
    from sctnode.conversion.generator import Generator

STRAY_IMAGES = 3


@dataclass(frozen=True)
class SyntheticCt:
    image: sitk.Image  # int16 HU on an axial grid
    source: Stack | Path
    provenance: Provenance
    uncertainty_hu: sitk.Image | None = None  # on the network's grid

    def write_dicom(
        self, folder: Path, identity: Identity, transfer_syntax: UID, replaces: Sequence[str] = ()
    ) -> UID:
        """Write the series into a new folder, and return its UID."""
        if isinstance(self.source, Stack):
            header = ct_header(self.source, identity, self.provenance)
        else:
            content_hash = hashlib.sha256(self.source.read_bytes()).hexdigest()
            header = anonymous_ct_header(content_hash, identity, self.provenance)
        mark_as_replacement(header, replaces)
        folder.mkdir()
        return write_series(header, self.image, folder, transfer_syntax)

    def save(self, target: Path, uncertainty_file: Path | None = None) -> None:
        """Write a volume file or a DICOM folder, by the name of `target`, whole or not at all."""
        with staged(target) as draft:
            if is_volume_file(target):
                write_volume(self.image, draft)
            else:
                self.write_dicom(draft, Identity(), ExplicitVRLittleEndian)
            if uncertainty_file:
                if self.uncertainty_hu is None:
                    raise SctError("a 3D model gives no uncertainty")
                with staged(uncertainty_file) as draft:
                    write_volume(grid.resample(self.uncertainty_hu, self.image, outside=0), draft)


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
            result = self._generate(scan, self.generator.gives_uncertainty)
        except SctError:
            if scan.obstacles:  # which say better what is wrong
                return Outcome(scans, scan)
            raise
        scan.add(check_result(result.ct, result.uncertainty_hu))
        if second := second_opinion(scan, study):
            agreement = measure_agreement(result, self._generate(second), self.curve)
            scan.add(check_agreement(agreement, second.name))
        if scan.obstacles:
            return Outcome(scans, scan, result)
        ct = SyntheticCt(result.ct, scan.source, self._provenance(scan), result.uncertainty_hu)
        return Outcome(scans, scan, result, ct)

    def _generate(self, scan: Scan, uncertainty: bool = False) -> Conversion:
        mr = scan.read_image()
        hu, uncertainty_hu = self.generator.generate(mr, uncertainty)
        sct = grid.planning_ct(hu, mr, self.settings.voxel_mm, self.settings.margin_mm)
        return Conversion(mr, _within_curve(sct, self.curve), uncertainty_hu)

    def _provenance(self, scan: Scan) -> Provenance:
        accepted = [finding for finding in scan.findings if finding.accepted]
        by_whom = group_by(accepted, lambda finding: scan.acceptances[finding.check])
        return Provenance(
            sequence=scan.detection.sequence.replace("OTHER", "MR"),
            accepted_checks=sorted({finding.check for finding in accepted}),
            acceptances=[
                " ".join([f"{who}:", *(f"[{f.check}] {f.observation}" for f in findings)])
                for who, findings in by_whom.items()
            ],
            model_sha256=self.generator.model_sha256,
            curve_name=self.curve.name,
            curve_sha256=self.curve.sha256,
            curve_hu=self.curve.hu,
            curve_spr=self.curve.spr,
        )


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


def _within_curve(sct: sitk.Image, curve: Curve) -> sitk.Image:
    """Whole HU between the curve's ends, beyond which planning systems disagree."""
    hu = np.rint(sitk.GetArrayViewFromImage(sct))
    hu.clip(math.ceil(curve.hu[0]), math.floor(curve.hu[-1]), out=hu)
    return grid.image_like(hu.astype(np.int16), sct)
