"""A synthetic CT against the real one: image, range, spots and dose."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.comparison import dose_error, regions
from sctnode.comparison.criteria import judge_one_ct
from sctnode.comparison.image_comparison import Tally, compare_images
from sctnode.comparison.pair import Pair, align
from sctnode.comparison.range_error import RangeComparison
from sctnode.comparison.recalculation import recalculate
from sctnode.comparison.reporting.plain import plain
from sctnode.config.errors import SctError
from sctnode.config.tolerances import Tolerances
from sctnode.dicom_io.rt.dose import Dose
from sctnode.dicom_io.rt.plan import Plan
from sctnode.dicom_io.rt.structures import Structure
from sctnode.imaging import grid
from sctnode.physics.calibration import CONSENSUS_HEAD, Curve


@dataclass(frozen=True)
class Request:
    """How to compare two CTs. The plan, the structures and the mask belong to the real one.

    Parameters
    ----------
    curve
        The calibration, which is applied to both CTs.
    register
        Whether to register them rigidly first.
    mask_shell_mm
        The water-equivalent thickness of the immobilisation mask, whose effect is then reported.
    mask
        A volume outside which the image figures are not taken.
    frame_of_reference
        That of the real CT, if it is DICOM. The plan, structures and first dose must share it.
    plan, structures
        The plan whose beams and spots are traced, and the structures that get a DVH.
    target, prescription_gy
        These override the target and the prescription that are found in the files.
    doses
        The planning system's doses on the real CT and on the synthetic one.
    recalculate
        Whether to calculate the plan's dose on both CTs instead.
    tolerances
        What the verdict is based on.
    """

    curve: Curve = CONSENSUS_HEAD
    register: bool = True
    mask_shell_mm: float = 0
    mask: sitk.Image | None = None
    frame_of_reference: str = ""
    plan: Plan | None = None
    structures: Sequence[Structure] = ()
    target: str | None = None
    prescription_gy: float | None = None
    doses: tuple[Dose, Dose] | None = None
    recalculate: bool = False
    tolerances: Tolerances = field(default_factory=Tolerances)
    # The dose on the real CT is calculated only once, so use a request for one real CT only.
    real_dose: list[sitk.Image] = field(default_factory=list, init=False)

    @property
    def patient_ids(self) -> dict[str, str]:
        """The patient IDs of the plan and the doses, by the names that messages give them."""
        ids = {"the plan": self.plan.patient_id} if self.plan else {}
        for name, dose in zip(("first", "second"), self.doses or (), strict=False):
            ids[f"the {name} dose"] = dose.patient_id
        return ids


@dataclass(frozen=True)
class Evaluation:
    """The figures as plain JSON, the two CTs on one grid, and the end points of a plan's spots."""

    figures: dict[str, Any]
    pair: Pair
    spots: NDArray[np.float64] | None = None


def evaluate(ct: sitk.Image, sct: sitk.Image, request: Request) -> Evaluation:
    """Compare a synthetic CT with the real one. docs/evaluation.md explains each figure.

    Parameters
    ----------
    ct, sct
        The real and the synthetic CT, in HU.
    request
        The curve, the tolerances, and whatever else there is to compare.
    """
    return evaluate_pair(align(ct, sct, request.register), request)


def evaluate_pair(pair: Pair, request: Request) -> Evaluation:
    """Compare two CTs that are aligned. The caller need not keep the original images in memory."""
    _require_one_frame(request)
    target = dose_error.find_target(request.structures, request.target)
    figures = _image_figures(pair, request.mask)
    figures["worst_errors"] = regions.worst_errors(pair, request.curve)
    figures["outside_patient_cc"] = regions.matter_outside_patient_cc(pair)
    ranges = RangeComparison(pair, request.curve, request.plan)
    figures |= ranges.figures()
    figures["mask"] = ranges.mask_effect(request.mask_shell_mm)
    spots = None
    if request.plan:
        spots = ranges.spot_end_points()
        figures["given_range_shifters_mm"] = dict(request.plan.given_shifters_mm)
        if not figures["spots"]["compared"]:
            raise SctError("no spot of the plan stops where both images show the patient")
    if request.doses or request.recalculate:
        figures["dose"] = _compare_doses(pair, request, target)
    figures["registration"] = pair.registration
    figures["curve"] = {"name": request.curve.name, "sha256": request.curve.sha256}
    figures = plain(figures)
    return Evaluation(plain(judge_one_ct(figures, request.tolerances)) | figures, pair, spots)


def _image_figures(pair: Pair, mask: sitk.Image | None) -> dict[str, Any]:
    compared = pair.compared
    if mask is not None:
        compared &= grid.resample_mask(mask, pair.ct) > 0
    by_region = regions.tally_regions(pair, compared)
    whole = Tally(*np.sum(by_region, axis=0))
    if not whole.voxels.any():
        raise SctError("the mask does not overlap the patient")
    patient_voxels = np.count_nonzero(sitk.GetArrayViewFromImage(pair.patient))
    return compare_images(pair, compared, whole) | {
        "compared_percent": 100 * whole.voxels.sum() / patient_voxels,
        "regions": regions.errors_by_region(pair, by_region),
    }


def _require_one_frame(request: Request) -> None:
    """Check the frames of reference, and not the references by UID, which are often broken."""
    frames = {"the CT": request.frame_of_reference}
    frames["the plan"] = request.plan.frame_of_reference if request.plan else ""
    frames["the first dose"] = request.doses[0].frame_of_reference if request.doses else ""
    frames |= {f"the structure {s.name}": s.frame_of_reference for s in request.structures}
    known = [name for name, frame in frames.items() if frame]
    for name in known[1:]:
        if frames[name] != frames[known[0]]:
            raise SctError(f"{name} is not in the frame of reference of {known[0]}")


def _compare_doses(pair: Pair, request: Request, target: Structure | None) -> dict[str, Any]:
    prescription_gy = request.prescription_gy or (request.plan and request.plan.prescription_gy)
    if request.doses:
        first, second = request.doses
        if first.kind != second.kind:
            raise SctError(
                f"one dose is {first.kind} and the other {second.kind}; export them alike"
            )
        real, synthetic = first.gy, second.gy
        if second.frame_of_reference != first.frame_of_reference:
            synthetic = sitk.TransformGeometry(synthetic, pair.ct_to_sct)
        if first.kind.startswith("BEAM"):  # The plan's prescription is for all beams together.
            prescription_gy = request.prescription_gy
        prescription_gy = prescription_gy or dose_error.typical_target_dose(real, target)
    else:
        assert request.plan
        if not request.real_dose:
            request.real_dose.append(recalculate(pair.ct, request.plan, request.curve))
        real, synthetic = request.real_dose[0], recalculate(pair.sct, request.plan, request.curve)
        typical = dose_error.typical_target_dose(real, target)
        if not typical > 0:
            raise SctError("there is no dose in the target; check that the plan belongs to this CT")
        prescription_gy = prescription_gy or 100
        real, synthetic = (dose * (prescription_gy / typical) for dose in (real, synthetic))
    source = {"source": "planning system" if request.doses else "pyRadPlan"}
    return source | dose_error.compare_doses(
        pair, (real, synthetic), request.structures, target, prescription_gy
    )
