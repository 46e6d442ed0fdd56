"""A study's path from MR files to a CT. `convert` and `serve` both take it."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk
from pydicom.uid import UID, ExplicitVRLittleEndian

from sctnode.config.errors import SctError, SettingsError
from sctnode.config.settings import CtSettings, Identity
from sctnode.conversion import grid
from sctnode.conversion.calibration import Curve, load_curve
from sctnode.conversion.findings import Check, Finding, Verdict
from sctnode.conversion.header_checks import check_one_patient
from sctnode.conversion.inspection import MODEL_SEQUENCES, Scan, inspect
from sctnode.conversion.result_checks import check_result
from sctnode.dicom_io.ct_header import Provenance, anonymous_ct_header, ct_header
from sctnode.dicom_io.stacks import Stack
from sctnode.dicom_io.staging import staged
from sctnode.dicom_io.volumes import is_volume_file, write_volume
from sctnode.dicom_io.writing import write_series

if TYPE_CHECKING:
    from sctnode.conversion.generator import Generator


@dataclass(frozen=True)
class SyntheticCt:
    image: sitk.Image  # int16 HU on an axial grid
    source: Stack | Path
    provenance: Provenance
    uncertainty_hu: sitk.Image | None = None  # on the same grid

    def write_dicom(self, folder: Path, identity: Identity, transfer_syntax: UID) -> UID:
        """Write the series into a new folder, and return its UID."""
        if isinstance(self.source, Stack):
            header = ct_header(self.source, identity, self.provenance)
        else:
            content_hash = hashlib.sha256(self.source.read_bytes()).hexdigest()
            header = anonymous_ct_header(content_hash, identity, self.provenance)
        folder.mkdir()
        return write_series(header, self.image, folder, transfer_syntax)

    def save(self, target: Path, uncertainty_file: Path | None = None) -> None:
        """Write a volume file or a DICOM folder, by the name of `target`, whole or not at all."""
        with staged(target) as draft:
            if is_volume_file(target):
                write_volume(self.image, draft)
            else:
                self.write_dicom(draft, Identity(), ExplicitVRLittleEndian)
            if uncertainty_file and self.uncertainty_hu is not None:
                with staged(uncertainty_file) as draft:
                    write_volume(self.uncertainty_hu, draft)


@dataclass(frozen=True)
class Outcome:
    scans: list[Scan]
    chosen: Scan | None  # the scan that came nearest to conversion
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
    def __init__(self, settings: CtSettings) -> None:
        self.settings = settings
        self.curve = load_curve(settings.calibration)
        self.site_sequences = self.generator.sequences if settings.model else None

    @cached_property
    def generator(self) -> "Generator":
        """Loaded once: a file that changes later does not change a running node."""
        from sctnode.conversion.generator import cached_generator  # a held study needs no torch

        try:
            return cached_generator(self.settings.model, self.settings.tile_memory_mb)
        except SctError as error:
            raise SettingsError(str(error)) from error

    def convert(
        self, paths: Collection[Path], accept: Collection[Check] = (), uncertainty: bool = False
    ) -> Outcome:
        """Make one CT from the best scan of one study, unless a check holds it."""
        scans = inspect(paths, accept).scans
        if self.site_sequences is not None:
            for each in scans:
                _hold_unless_trained_on(each, self.site_sequences)
        _require_one_study([scan for scan in scans if scan.verdict != Verdict.IGNORE])
        scan = min(scans, key=_rank, default=None)
        if scan is None or scan.verdict != Verdict.CONVERT:
            return Outcome(scans, scan)

        mr, generator = scan.read_image(), self.generator
        prediction = generator.generate(mr, uncertainty)
        sct = grid.planning_ct(prediction.hu, mr, self.settings.voxel_mm, self.settings.margin_mm)
        sct = _within_curve(sct, self.curve)
        scan.add(check_result(sct))
        if scan.obstacles:
            return Outcome(scans, scan)

        provenance = Provenance(
            sequence=scan.detection.sequence.replace("OTHER", "MR"),
            accepted_checks=sorted({f.check for f in scan.findings if f.accepted}),
            model_sha256=generator.model_sha256,
            curve_name=self.curve.name,
            curve_sha256=self.curve.sha256,
            curve_hu=self.curve.hu,
            curve_spr=self.curve.spr,
        )
        doubt = prediction.uncertainty_hu
        doubt = None if doubt is None else grid.resample(doubt, sct, outside=0)
        return Outcome(scans, scan, SyntheticCt(sct, scan.source, provenance, doubt))


def _hold_unless_trained_on(scan: Scan, trained_on: list[str]) -> None:
    """A site's model may know fewer sequences than the shipped one. T1 covers T1C."""
    sequence, known = scan.detection.sequence, {name.rstrip("C") for name in trained_on}
    if sequence in MODEL_SEQUENCES and sequence.rstrip("C") not in known:
        message = (
            f"The sequence is {sequence}, and the model was trained on {', '.join(trained_on)}."
        )
        scan.add([Finding(Check.SEQUENCE, message)])


def _require_one_study(scans: list[Scan]) -> None:
    if (studies := len({scan.attribute("StudyInstanceUID") for scan in scans})) > 1:
        frames = (scan.source.first for scan in scans if isinstance(scan.source, Stack))
        if not (mixed := list(check_one_patient(frames))):
            raise SctError(f"the input holds {studies} MR studies; convert one at a time")
        for scan in scans:
            scan.add(mixed)


def _rank(scan: Scan) -> tuple[object, ...]:
    """Lower is better: fit for planning, needing no acceptance, the best sequence, the finest."""
    sequence = scan.detection.sequence
    return (
        list(Verdict).index(scan.verdict),
        any(finding.accepted for finding in scan.findings),
        MODEL_SEQUENCES.index(sequence) if sequence in MODEL_SEQUENCES else len(MODEL_SEQUENCES),
        scan.attribute("ImageType").startswith("DERIVED"),
        round(scan.voxel_mm3, 2),
        # A scan is repeated when the patient moved, so the later one is the better.
        -scan.source.first.number("SeriesNumber") if isinstance(scan.source, Stack) else 0,
    )


def _within_curve(sct: sitk.Image, curve: Curve) -> sitk.Image:
    """Whole HU between the curve's ends, beyond which planning systems disagree."""
    hu = np.rint(sitk.GetArrayViewFromImage(sct))
    hu.clip(math.ceil(curve.hu[0]), math.floor(curve.hu[-1]), out=hu)
    return grid.image_like(hu.astype(np.int16), sct)
