"""One page on a study that needs no real CT: its verdict, its findings and its pictures."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray

from sctnode.companions.picture import draw_direction_map, draw_mr_and_ct, draw_place
from sctnode.companions.review import located_findings
from sctnode.config.errors import one_line
from sctnode.config.names import Check
from sctnode.conversion.outcome import Outcome
from sctnode.conversion.selection.scan import JudgedScan
from sctnode.conversion.synthetic_ct import SyntheticCt
from sctnode.physics import beams
from sctnode.physics.tracing import Medium, along, stopping_power

UNCERTAIN_MM = 5.0
AIR_BELOW_HU = -990
PAGE_WIDTH_INCHES, DOTS_AN_INCH, LINE_LENGTH = 8.27, 150, 112
LINE_INCHES, FINDING_INCHES, OVERVIEW_INCHES, MAP_INCHES = 0.17, 1.75, 4.5, 2.8
BLANK_INCHES = 0.1
MOST_PICTURED_FINDINGS = 6
LONGEST_TEXT = 10_000


def uncertain_depth_mm(
    ct: SyntheticCt, centre_mm: NDArray[np.float64]
) -> NDArray[np.float64] | None:
    """By direction: the depth error from skin to centre, if all expected errors had one sign."""
    if ct.uncertainty is None:
        return None
    lighter = stopping_power(ct.hu - ct.uncertainty, ct.curve)
    denser = stopping_power(ct.hu + ct.uncertainty, ct.curve)
    in_patient = sitk.Mask((denser - lighter) / 2, ct.hu > AIR_BELOW_HU)
    depths_mm = along(Medium(in_patient), beams.every_direction(centre_mm))
    return depths_mm.reshape(len(beams.ELEVATIONS), -1)


def draw_quality_report(
    outcome: Outcome, ct: SyntheticCt | None, made: str
) -> tuple[NDArray[np.uint8], str]:
    """Return the page as RGB pixels, and its text.

    Parameters
    ----------
    outcome
        What became of the study.
    ct
        The CT that the page goes with, or None for a study that is held.
    made
        The date and time at which that CT, or else this page, was made.
    """
    scan = outcome.chosen
    assert scan
    depth_mm = uncertain_depth_mm(ct, scan.head.centre_mm) if ct else None
    title = _verdict(scan, ct)
    texts = *_identity(scan, ct, made), *_findings(scan, ct), *_directions(depth_mm)

    # The page grows with its findings, so that their pictures keep their size.
    pictured = located_findings(scan)[:MOST_PICTURED_FINDINGS]
    heights = [FINDING_INCHES] * len(pictured)
    heights.append(OVERVIEW_INCHES if outcome.conversion else BLANK_INCHES)
    heights.append(BLANK_INCHES if depth_mm is None else MAP_INCHES)
    page = text_page(title, texts, ct is None, heights)
    *places, overview, directions = page.parts
    sct = outcome.conversion.ct if outcome.conversion else None
    for number, (row, finding) in enumerate(zip(places, pictured, strict=True), start=1):
        assert finding.place
        heading = f"{number} {finding.check}: {finding.place.words}"
        draw_place(row, scan.image, sct, finding.place, heading)
    if outcome.conversion:
        draw_mr_and_ct(overview, scan.image, sct)
    if depth_mm is not None:
        label, limits = "Uncertain depth (mm)", (0, 2.5 * UNCERTAIN_MM)
        draw_direction_map(directions.subplots(), depth_mm, label, "YlOrRd", limits)
    return page_pixels(page), page.text


class Page(NamedTuple):
    figure: Figure
    parts: list[SubFigure]  # These lie under the text, and are still empty.
    text: str


def text_page(title: str, texts: Sequence[str], is_alarm: bool, heights: Sequence[float]) -> Page:
    """Begin a page with a title and paragraphs, and parts of these heights in inches below."""
    paragraphs = [
        one_line(text).replace("°", " deg").replace("³", "3").replace("²", "2") for text in texts
    ]
    paragraphs.append("Research software, not a medical device.")
    lines = [
        line
        for text in paragraphs
        for line in textwrap.wrap(text, LINE_LENGTH, subsequent_indent="    ")
    ]
    heights = [0.9 + LINE_INCHES * len(lines), *heights]
    figure = Figure((PAGE_WIDTH_INCHES, sum(heights)), DOTS_AN_INCH, layout="constrained")
    rows = figure.add_gridspec(len(heights), height_ratios=heights)
    words, *parts = (figure.add_subfigure(rows[n]) for n in range(len(heights)))
    _write(words, title, "firebrick" if is_alarm else "black", lines, heights[0])
    return Page(figure, parts, "\r\n".join([title, *paragraphs])[:LONGEST_TEXT])


def page_pixels(page: Page) -> NDArray[np.uint8]:
    canvas = FigureCanvasAgg(page.figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3].copy()


def readable_date(dicom_date: str) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", dicom_date) or "unknown"


def _write(part: SubFigure, title: str, colour: str, lines: list[str], inches: float) -> None:
    part.text(0.04, 1 - 0.2 / inches, title, size=15, weight="bold", va="top", color=colour)
    body = "\n".join(lines)
    part.text(0.04, 1 - 0.65 / inches, body, size=8.5, va="top", linespacing=1.4, parse_math=False)


def _verdict(scan: JudgedScan, ct: SyntheticCt | None) -> str:
    if ct is None:
        return "HELD: no synthetic CT was made"
    if any(finding.accepted for finding in scan.findings):
        return "Synthetic CT: made despite accepted findings"
    return "Synthetic CT: passed its checks"


def _identity(scan: JudgedScan, ct: SyntheticCt | None, made: str) -> Iterator[str]:
    if scan.frames:
        name = scan.attribute("PatientName").replace("^", " ")
        born, scanned = (
            readable_date(scan.attribute(k)) for k in ("PatientBirthDate", "StudyDate")
        )
        yield f"Patient: {name}, ID {scan.attribute('PatientID')}, born {born}. Study: {scanned}."
    else:
        yield "Patient: unidentified, as the scan came as a volume file."
    yield f"Scan: {scan.name}, by {scan.detection.evidence}. {scan.choice}"
    yield f"Made by sctnode {version('sctnode')}, dated {made}."
    if ct:
        provenance = ct.provenance
        yield (
            f"{provenance.commissioning or 'NOT COMMISSIONED'}. "
            f"Model {provenance.model_sha256[:12]}; "
            f"curve {provenance.curve_name} ({provenance.curve_sha256[:12]})."
        )


def _findings(scan: JudgedScan, ct: SyntheticCt | None) -> Iterator[str]:
    for finding in sorted(scan.findings, key=lambda finding: finding.is_note):
        if finding.accepted:
            yield f"{scan.acceptances[finding.check]}: [{finding.check}] {finding.message}"
        else:
            yield f"{'Noted' if finding.is_note else 'HOLDS'} [{finding.check}] {finding.message}"
    if ct:
        yield "No other check found anything."
        if all(finding.check != Check.AGREEMENT for finding in scan.findings):
            yield "Agreement: the study has no second usable sequence to compare with."
    elif not scan.is_broken:
        yield "A physicist can release the study at the node."


def _directions(depth_mm: NDArray[np.float64] | None) -> Iterator[str]:
    if depth_mm is None:
        return
    by_beam = {
        beams.direction_name(azimuth, elevation): depth_mm[
            elevation == beams.ELEVATIONS, azimuth == beams.AZIMUTHS
        ][0]
        for azimuth, elevation in beams.FAN
    }
    worst = sorted(by_beam.items(), key=lambda beam: -beam[1])[:6]
    named = "; ".join(f"{name}: {mm:.1f} mm" for name, mm in worst if mm > UNCERTAIN_MM)
    yield (
        f"Beams to the centre of the head with over {UNCERTAIN_MM:g} mm of uncertain depth: "
        f"{named or f'none of {len(by_beam)} standard directions'}. The map shows all directions."
    )
