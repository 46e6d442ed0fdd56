"""Where protons stop in the synthetic CT, against the real one. A positive shift is deeper."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.comparison.pair import Pair
from sctnode.dicom_io.rt.plan import Plan
from sctnode.imaging import grid
from sctnode.imaging.intensity import SKIN_HU
from sctnode.imaging.outline import fill_cavities
from sctnode.physics import beams
from sctnode.physics.beams import MARGINS, BeamRays
from sctnode.physics.calibration import Curve
from sctnode.physics.tracing import Medium, Rays, stopping_power, trace

HISTOGRAM_EDGES_MM = np.arange(0, 10.5, 0.5)
SHELL_BLUR_MM = 1.5

Values = NDArray[np.float64]


class RayShifts(NamedTuple):
    """One value for each ray. It is NaN if the ray enters where a scan ends, or misses the head."""

    shift_mm: Values
    r80_mm: Values  # From the skin, in the real CT.
    depth_difference_mm: Values  # Water-equivalent, at the ray's own point.
    real_end_mm: Values  # Along the ray, from its own point.
    stops: NDArray[np.bool_]  # Whether it stops within the patient in either CT.


def spread(values: NDArray[Any]) -> dict[str, float | None]:
    """Summarise the values that are not NaN."""
    values = values[np.isfinite(values)]
    if not values.size:
        return dict.fromkeys(("median", "mean", "iqr", "p95_abs", "max_abs"))
    return {
        "median": np.median(values),
        "mean": values.mean(),
        "iqr": np.ptp(np.percentile(values, [25, 75])),
        "p95_abs": np.percentile(np.abs(values), 95),
        "max_abs": np.abs(values).max(),
    }


class RangeComparison:
    """Traces protons through both CTs of a pair.

    Parameters
    ----------
    pair
        The two CTs.
    curve
        The calibration, which is the same for both.
    plan
        A plan in the real CT's frame of reference. Without one, the standard fan takes its place.
    """

    def __init__(self, pair: Pair, curve: Curve, plan: Plan | None) -> None:
        self._pair, self._curve, self._plan = pair, curve, plan
        self._real, self._synthetic = (Medium.of_ct(ct, curve) for ct in (pair.ct, pair.sct))
        axes = np.reshape(pair.ct.GetDirection(), (3, 3))
        slab_normal = None if pair.slab_axis is None else axes[:, pair.slab_axis]
        self._fan = beams.fan(pair.centre_mm, slab_normal)
        self._beams = [beams.rays_of_plan_beam(beam) for beam in plan.beams] if plan else self._fan

    def figures(self) -> dict[str, Any]:
        """Return the range figures that docs/evaluation.md describes."""
        by_beam = [self._shifts(beam.rays, beam.ranges_mm) for beam in self._beams]
        by_direction = self._shifts(beams.every_direction(self._pair.centre_mm))
        by_fan_beam = [self._shifts(beam.rays) for beam in self._fan] if self._plan else by_beam

        def joined(values: list[Values]) -> Values:
            return np.concatenate([np.empty(0), *values])  # An oblique slab has no beams.

        figures: dict[str, Any] = {
            "range_shift_mm": spread(joined([rays.shift_mm for rays in by_beam])),
            "range_shift_percent": spread(joined([_percent(rays) for rays in by_beam])),
            "depth_difference_mm": spread(joined([rays.depth_difference_mm for rays in by_beam])),
            "beams": list(map(_judge, self._beams, by_beam)),
            "standard_beams": list(map(_judge, self._fan, by_fan_beam)),
            "range_map": {
                "azimuth_deg": beams.AZIMUTHS,
                "elevation_deg": beams.ELEVATIONS,
                "shift_mm": by_direction.shift_mm.reshape(len(beams.ELEVATIONS), -1),
            },
        }

        # A beam's ten rays can pass beside an error, so the extremes are taken over every ray.
        every_ray = [by_direction, *by_beam, *by_fan_beam]
        names = [
            beams.direction_name(a, e)
            for e in beams.ELEVATIONS.tolist()
            for a in beams.AZIMUTHS.tolist()
        ]
        names += [beam.name for beam in (*self._beams, *self._fan) for _ in beam.rays.points_mm]
        if self._plan:
            figures["spots"] = _summarise_spots(joined([rays.shift_mm for rays in self._spots]))
            every_ray += self._spots
            names += [f"a spot of {b.name}" for b in self._plan.beams for _ in b.metersets]
        shifts_mm = joined([rays.shift_mm for rays in every_ray])
        for key, values in (
            ("range_shift_mm", shifts_mm),
            ("range_shift_percent", joined([_percent(rays) for rays in every_ray])),
            ("depth_difference_mm", joined([rays.depth_difference_mm for rays in every_ray])),
        ):
            figures[key]["max_abs"] = spread(values)["max_abs"]
        figures["worst_ray"] = None
        if np.isfinite(shifts_mm).any():
            worst = int(np.nanargmax(np.abs(shifts_mm)))
            figures["worst_ray"] = {"name": names[worst], "shift_mm": shifts_mm[worst]}
        return figures

    def spot_end_points(self) -> Values:
        """Return a row for each spot: its beam, its energy, and where it ends in both CTs."""
        assert self._plan
        tables = []
        for number, (beam, shifts) in enumerate(zip(self._plan.beams, self._spots, strict=True), 1):
            points_mm, directions = beam.rays(beam.positions_mm)
            places_mm = shifts.real_end_mm, shifts.real_end_mm + shifts.shift_mm
            ends_mm = [points_mm + directions * place_mm[:, None] for place_mm in places_mm]
            numbers = np.full(len(points_mm), number)
            tables.append(np.column_stack([numbers, beam.energies_mev, *ends_mm]))
        return np.concatenate(tables)

    def mask_effect(self, shell_mm: float) -> dict[str, Any]:
        """Measure the range shift from the real CT's devices, and from a shell in their place."""
        with_devices = Medium.of_ct(self._pair.ct_with_devices, self._curve)
        images = {"devices_shift_mm": (self._real, with_devices)}
        if shell_mm:
            sct = self._pair.sct
            with_shell = Medium(stopping_power(sct, self._curve) + _shell(sct, shell_mm))
            images["shell_shift_mm"] = self._synthetic, with_shell
            images["range_shift_mm"] = with_devices, with_shell
        effect: dict[str, Any] = {"shell_mm": shell_mm}
        for name, (before, after) in images.items():
            shifts_mm = []
            for beam in self._beams:
                first = trace(before, beam.rays, beam.ranges_mm, self._pair.scanned)
                ranges_mm = first.depth_mm if beam.ranges_mm is None else beam.ranges_mm
                second = trace(after, beam.rays, ranges_mm, self._pair.scanned)
                shifts_mm.append(second.end_mm - first.end_mm)
            effect[name] = spread(np.ravel(shifts_mm))
        return effect

    @cached_property
    def _spots(self) -> list[RayShifts]:
        """For each beam of the plan. A spot that leaves the patient in both CTs has no shift."""
        assert self._plan
        spots = []
        for beam in self._plan.beams:
            rays = self._shifts(Rays(*beam.rays(beam.positions_mm)), beams.residual_ranges_mm(beam))
            spots.append(rays._replace(shift_mm=np.where(rays.stops, rays.shift_mm, np.nan)))
        return spots

    def _shifts(self, rays: Rays, ranges_mm: Values | None = None) -> RayShifts:
        """Without ranges, each ray gets the range that takes it to its point in the real CT."""
        # The real CT alone decides which rays count, so that no error can take a ray out.
        real = trace(self._real, rays, ranges_mm, self._pair.scanned)
        synthetic = trace(self._synthetic, rays, real.depth_mm if ranges_mm is None else ranges_mm)
        r80_mm = np.maximum(real.end_mm - real.skin_mm, 1)
        # A ray that meets no tissue at all in the synthetic CT is off by at least its own range.
        finds_tissue = np.isfinite(synthetic.end_mm)
        return RayShifts(
            np.where(finds_tissue, synthetic.end_mm - real.end_mm, r80_mm),
            r80_mm,
            np.where(finds_tissue, synthetic.depth_mm, 0) - real.depth_mm,
            real.end_mm,
            real.stops | synthetic.stops,
        )


def share_of_directions_within(range_map: dict[str, Any], limit_mm: float) -> float | None:
    """Return the percentage of the traced solid angle in which the shift stays within the limit."""
    shifts_mm = np.array(range_map["shift_mm"], float)
    solid_angles = np.cos(np.radians(range_map["elevation_deg"]))[:, None] * np.isfinite(shifts_mm)
    if not solid_angles.any():
        return None
    return float(100 * np.average(np.abs(shifts_mm) <= limit_mm, weights=solid_angles))


def _percent(rays: RayShifts) -> Values:
    return 100 * rays.shift_mm / rays.r80_mm


def _judge(beam: BeamRays, rays: RayShifts) -> dict[str, Any]:
    """A beam is judged by the mean over its slices, provided that most of them can be traced."""
    traced = np.isfinite(rays.shift_mm)
    row: dict[str, Any] = {"name": beam.name, "slices": int(traced.sum())}
    if traced.mean() <= 0.5:
        row |= dict.fromkeys(("r80_mm", "shift_mm", "shift_percent", "worst_slice_mm"))
        return row | {f"passes_{name}": None for name in MARGINS}
    shifts_mm, r80_mm = rays.shift_mm[traced], rays.r80_mm[traced].mean()
    row["r80_mm"], row["shift_mm"] = r80_mm, shifts_mm.mean()
    row["shift_percent"] = 100 * shifts_mm.mean() / r80_mm
    row["worst_slice_mm"] = shifts_mm[np.abs(shifts_mm).argmax()]
    for name, margin in MARGINS.items():
        row[f"passes_{name}"] = abs(shifts_mm.mean()) <= margin.at(r80_mm)
    return row


def _summarise_spots(shifts_mm: Values) -> dict[str, Any]:
    distances_mm = np.abs(shifts_mm[np.isfinite(shifts_mm)])
    counts, _ = np.histogram(distances_mm, [*HISTOGRAM_EDGES_MM, np.inf])
    summary = {
        "count": len(shifts_mm),
        "compared": len(distances_mm),
        "shift_mm": spread(shifts_mm),
        "histogram": {"from_mm": HISTOGRAM_EDGES_MM, "spots": counts},
    }
    for mm in 2, 6, 10:
        summary[f"within_{mm}_mm_percent"] = 100 * (distances_mm < mm).sum() / max(counts.sum(), 1)
    return summary


def _shell(ct: sitk.Image, thickness_mm: float) -> sitk.Image:
    """Return stopping powers that add up to this thickness wherever a ray crosses the skin."""
    spacing_mm = np.array(ct.GetSpacing()[::-1])
    body = fill_cavities(sitk.GetArrayViewFromImage(ct) > SKIN_HU).astype(np.float32)
    blurred = ndimage.gaussian_filter(body, SHELL_BLUR_MM / spacing_mm, mode="nearest")
    shell: sitk.Image = sitk.GradientMagnitude(grid.image_like(blurred, ct)) * thickness_mm
    return shell
