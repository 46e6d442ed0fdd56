"""The verdict on a synthetic CT, from the patient's own CT or cone-beam CT."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import SimpleITK as sitk

from sctnode.comparison import criteria
from sctnode.comparison.ct_series import ImageSeries, describe_pair, differing_patients
from sctnode.comparison.image_comparison import errors_in_hu, tally_errors
from sctnode.comparison.pair import Pair
from sctnode.comparison.range_error import RangeComparison, share_of_directions_within, spread
from sctnode.comparison.reporting.plain import plain
from sctnode.comparison.verification.alignment import Aligned, align_to_synthetic
from sctnode.comparison.verification.differences import find_differences
from sctnode.comparison.verification.findings import Difference, Effect
from sctnode.comparison.verification.skull import DOUBTFUL_SKULL_MM, SAME_SKULL_MM
from sctnode.config.errors import SctError
from sctnode.config.settings import SiteSettings
from sctnode.dicom_io.rt.plan import Plan
from sctnode.physics.calibration import CONSENSUS_HEAD, Curve

Figures = dict[str, Any]

MOST_NOTES = 8
NEAR_BEAM_MM = 15  # This allows for the width of a spot, and for the error of the set-up.
USUAL_BRAIN_HU = 10, 55
LEAST_TRACED_SHARE = 1 / 3
LEAST_COMPARED_PERCENT = 30


@dataclass(frozen=True)
class Request:
    """How to verify a synthetic CT.

    Parameters
    ----------
    site
        The settings, with the tolerances.
    curve
        The calibration, which is applied to both CTs.
    plan
        A plan that was made on the synthetic CT. Without one, the standard beams are traced.
    is_cone_beam
        Whether the CT is known to be a cone-beam CT.
    """

    site: SiteSettings = field(default_factory=SiteSettings)
    curve: Curve = CONSENSUS_HEAD
    plan: Plan | None = None
    is_cone_beam: bool = False


@dataclass(frozen=True)
class Verification:
    """The figures as plain JSON, the compared pair, and the whole CT once it is registered."""

    figures: Figures
    pair: Pair
    registered: sitk.Image


def header_mismatch(synthetic: ImageSeries, real: ImageSeries, plan: Plan | None) -> str:
    """Say what in the headers shows two patients, without quoting it, or return an empty string."""
    ids = {"the CT": real.patient_id, "the synthetic CT": synthetic.patient_id}
    mismatch = differing_patients(ids | {"the plan": plan.patient_id if plan else ""})
    for keyword, name in ("PatientBirthDate", "dates of birth"), ("PatientSex", "sexes"):
        # An anonymiser writes the sex as O, for other.
        if (
            not mismatch
            and len({ct.attribute(keyword) for ct in (real, synthetic)} - {"", "O"}) > 1
        ):
            mismatch = f"the CT and the synthetic CT give different {name}"
    return mismatch


def verify_series(
    synthetic: ImageSeries, real: ImageSeries, request: Request, by: str, settings: str
) -> Verification:
    """Verify one series against another, and add `about`. See `header_mismatch` beforehand.

    Parameters
    ----------
    synthetic, real
        The synthetic CT, and the patient's CT or cone-beam CT.
    request
        The tolerances, the curve and the plan.
    by, settings
        Who verifies, and with which settings, for the head of the report.
    """
    if real.is_synthetic:
        raise SctError(
            "the CT to verify against is itself synthetic, and so is no evidence; give the "
            "synthetic CT first and the patient's own CT second"
        )
    frames = {synthetic.frame_of_reference, request.plan.frame_of_reference if request.plan else ""}
    if len(frames - {""}) > 1:
        raise SctError(
            "the plan is not in the frame of reference of the synthetic CT; for a plan on the "
            "real CT, use `sctnode evaluate`"
        )
    is_labelled = request.is_cone_beam or real.is_cone_beam
    request = replace(request, is_cone_beam=is_labelled)
    result = verify(synthetic.read_image(), real.read_image(), request)
    mismatch = header_mismatch(synthetic, real, request.plan)
    about = describe_pair(real, synthetic, request.curve, mismatch, by, settings)
    if result.figures["cone_beam"] and not is_labelled:
        about["cautions"].append("The CT's numbers are not HU, so it counts as a cone-beam CT.")
    return replace(result, figures={"about": about} | result.figures)


def verify(sct: sitk.Image, ct: sitk.Image, request: Request) -> Verification:
    """Compare a synthetic CT with the patient's own CT. docs/verification.md explains the figures.

    Parameters
    ----------
    sct, ct
        The synthetic CT in HU, and the CT or cone-beam CT.
    request
        The tolerances, the curve and the plan.

    Raises
    ------
    NoCranium
        If the CT shows another part of the body.
    """
    aligned = align_to_synthetic(sct, ct, request.is_cone_beam)
    del sct, ct  # A planning CT can take hundreds of megabytes.
    figures: Figures = {
        "cone_beam": aligned.is_cone_beam,
        "same_patient": aligned.skull.is_same,
        "skull_distance_mm": aligned.skull.distance_mm,
        "compared_percent": aligned.compared_percent,
        "vault_compared_percent": aligned.skull.vault_percent,
        "synthetic_brain_hu": aligned.brain_hu,
        "registration": aligned.registration,
        "curve": {"name": request.curve.name, "sha256": request.curve.sha256},
    }
    if aligned.skull.is_same:
        figures = plain(figures | _compare(aligned, request))
        verdict = _judge(figures, request)
    else:
        verdict = _another_skull(aligned)
    return Verification(plain(verdict | figures), aligned.pair, aligned.registered)


def _compare(aligned: Aligned, request: Request) -> Figures:
    pair, plan = aligned.pair, request.plan
    figures = RangeComparison(pair, request.curve, plan).figures()
    shifts_mm = np.array([beam["shift_mm"] for beam in figures["standard_beams"]], float)
    figures["mean_shift_mm"] = spread(shifts_mm)["mean"]
    if not aligned.is_cone_beam:
        figures |= errors_in_hu(*tally_errors(pair, pair.compared))
    differences = find_differences(pair, aligned.head, request.site.verification.outline_mm)
    if plan:
        figures["given_range_shifters_mm"] = dict(plan.given_shifters_mm)
        differences = [_weighed_by_plan(difference, plan) for difference in differences]
    differences.sort(key=lambda each: (-list(Effect).index(each.effect), -each.place.size_mm))
    weighty = sum(difference.effect != Effect.NOTE for difference in differences)
    return figures | {"findings": [each.as_json() for each in differences[: weighty + MOST_NOTES]]}


def _weighed_by_plan(difference: Difference, plan: Plan) -> Difference:
    """What no beam of the plan comes near needs no review."""
    assert difference.place.points_mm is not None
    if difference.effect != Effect.REVIEW:
        return difference
    if any(beam.passes_near(difference.place.points_mm, NEAR_BEAM_MM) for beam in plan.beams):
        return difference
    return replace(difference, effect=Effect.NOTE)


def _judge(figures: Figures, request: Request) -> Figures:
    tolerances = request.site.tolerances
    traced = [beam for beam in figures["beams"] if beam["shift_mm"] is not None]
    # A beam that enters beyond a field of view is no fault of the synthetic CT.
    patients = [[figures | {"beams": traced}]]
    if request.plan:  # The standard beams may have a few outside the margin. A plan's may not.
        tolerances = tolerances.model_copy(update={"beams_percent": 100})
    judged = [] if figures["cone_beam"] else list(criteria.image_criteria(patients, tolerances))
    if traced:
        judged.append(criteria.beam_criterion(patients, tolerances))
    if request.plan and figures["spots"]["compared"]:
        judged.append(criteria.spot_criterion(patients, tolerances))

    def messages(effect: Effect) -> list[str]:
        return [each["message"] for each in figures["findings"] if each["effect"] == effect]

    to_review = [*messages(Effect.REVIEW), *_reasons_to_review(figures, request, len(traced))]
    return criteria.verdict_from(judged, to_review, messages(Effect.FAIL))


def _reasons_to_review(figures: Figures, request: Request, traced: int) -> Iterator[str]:
    tolerances, beams = request.site.tolerances, figures["beams"]
    if figures["skull_distance_mm"] > DOUBTFUL_SKULL_MM:
        yield "The skulls match only loosely. Make sure of the patient, and look for distortion."
    brain_hu = figures["synthetic_brain_hu"]
    if figures["cone_beam"] and not USUAL_BRAIN_HU[0] <= brain_hu <= USUAL_BRAIN_HU[1]:
        yield f"The synthetic brain has an unusual {brain_hu:.0f} HU, which only a CT can check."
    for key, part in ("compared_percent", "patient"), ("vault_compared_percent", "vault"):
        if figures[key] < LEAST_COMPARED_PERCENT:
            yield f"Only {figures[key]:.0f}% of the synthetic CT's {part} was compared."
    if traced < len(beams) * (1 if request.plan else LEAST_TRACED_SHARE):
        yield f"{len(beams) - traced} of {len(beams)} beams miss what both CTs show of the skin."
    if request.plan:
        return
    outside = criteria.failed_beams(figures, tolerances)
    if outside:
        beam = max(outside, key=lambda beam: abs(beam["shift_mm"]))
        yield f"The worst beam outside the margin is {beam['name']}, at {beam['shift_mm']:+.1f} mm."
    share = share_of_directions_within(figures["range_map"], tolerances.large_shift_mm)
    if share is not None and share < tolerances.directions_percent:
        worst = figures["worst_ray"]
        yield (
            f"{100 - share:.1f}% of all directions are off by over {tolerances.large_shift_mm:g} "
            f"mm. The worst is {worst['name']}, at {worst['shift_mm']:+.1f} mm."
        )


def _another_skull(aligned: Aligned) -> Figures:
    """Differences between two people say nothing of the synthetic CT, so none are listed."""
    distance_mm = aligned.skull.distance_mm
    observation = (
        f"The CT seems to be of another person. The two skulls lie {distance_mm:.1f} mm apart, "
        f"and those of one patient within {SAME_SKULL_MM:g} mm"
    )
    finding = Difference.of_patient(observation, distance_mm, aligned.head.whole_head())
    verdict = criteria.verdict_from([], [], [finding.message])
    return verdict | {"findings": [finding.as_json()], "beams": [], "mean_shift_mm": None}
