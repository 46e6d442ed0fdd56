"""Random changes to a training slice: its contrast, its place in the head, the scanner's flaws."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy.interpolate import CubicSpline
from torch import Tensor
from torch.nn import functional

from sctnode.conversion.intensity import BRIGHTEST, TISSUE_THRESHOLD

CROP_MM = 160
AXIAL, CORONAL, SAGITTAL = range(3)
REPAINTED_SHARE = 0.35
REVOLVED_SHARE = 0.12

# A curve gives the new brightness at these multiples of the brain's median T1 brightness.
_KNOTS = (0.0, 0.3, 0.55, 0.85, 1.15, 1.6, 2.5)
_BRAIN_CURVES = {
    "T2": (2.3, 2.6, 2.0, 1.2, 0.8, 0.7, 0.5),
    "FLAIR": (0.1, 0.2, 0.7, 1.2, 0.95, 0.9, 0.6),
    "T1": _KNOTS,
}
_OUTSIDE_BRAIN_CURVES = {
    "bright fat": (0.0, 0.2, 0.35, 0.55, 1.0, 1.8, 2.6),
    "dull fat": (0.0, 0.2, 0.35, 0.5, 0.7, 1.0, 1.3),
    "suppressed fat": (0.0, 0.3, 0.55, 0.7, 0.55, 0.35, 0.25),
}


class Slice(NamedTuple):
    """Images are [row, column] at 1 mm."""

    mr: Tensor
    ct: Tensor
    mask: Tensor
    brain: Tensor
    plane: int


def augment(source: Slice, rng: Generator) -> Tensor:
    """Return a random crop as [MR, HU, loss weight]."""
    mr = source.mr
    points = _tilted_crop(source.plane, rng)
    if source.brain.any():  # only real slices have this mask, and only they lack variety
        if rng.random() < REPAINTED_SHARE:
            mr = _repaint(source, rng)
        if rng.random() < REVOLVED_SHARE:
            points = _revolved_crop(source, rng)
    # Shifted so that the zeros beyond the slice mean no signal, air and a known truth.
    stack = torch.stack([mr, source.ct + 1000, 1 - source.mask])
    grid = (points / (mr.shape[0] / 2))[None]
    mr, ct, unknown = functional.grid_sample(stack[None], grid, "bicubic", align_corners=False)[0]
    return torch.stack([_scanner_flaws(mr.clamp(min=0), rng), ct - 1000, (unknown < 0.5).float()])


@cache
def _spline_basis(size: int, knots: int) -> Tensor:
    spline = CubicSpline(np.arange(knots), np.eye(knots))
    return torch.from_numpy(spline(np.linspace(0, knots - 1, size))).float()


def _smooth_field(size: int, knots: int, rng: Generator) -> Tensor:
    basis = _spline_basis(size, knots)
    return basis @ torch.from_numpy(rng.standard_normal((knots, knots), np.float32)) @ basis.T


def _direction(angle: float) -> Tensor:
    return torch.tensor([math.cos(angle), math.sin(angle)])


def _crop_points(angle: float, warp_mm: float, shift_mm: float, rng: Generator) -> Tensor:
    """[row, column, (x, y)] in mm from the centre: a turned, stretched and warped square."""
    line = torch.arange(CROP_MM) - (CROP_MM - 1) / 2
    x, y = (
        axis * rng.lognormal(0, 0.08)
        + warp_mm * _smooth_field(CROP_MM, 5, rng)
        + rng.uniform(-shift_mm, shift_mm)
        for axis in torch.meshgrid(line, line, indexing="xy")
    )
    return x[..., None] * _direction(angle) + y[..., None] * _direction(angle + math.pi / 2)


def _tilted_crop(plane: int, rng: Generator) -> Tensor:
    # Small turns only, and no back-to-front mirror: the head's orientation is information.
    points = _crop_points(math.radians(rng.normal(0, 12)), 2, 55, rng)
    if plane != SAGITTAL and rng.random() < 0.5:
        points[..., 0] *= -1
    return points


def _revolved_crop(source: Slice, rng: Generator) -> Tensor:
    """Spin the slice about a line through the brain, and cut that solid off centre.

    Central slices cross the skull squarely. This shows the network real skull and scalp cut
    at a glancing angle, as they are at the top and sides of a whole head.
    """
    angle = rng.uniform(0, 2 * math.pi if source.plane == AXIAL else math.pi)
    outward, along = _direction(angle), _direction(angle + math.pi / 2)
    brain_xy = source.brain.nonzero().flip(1) - source.brain.shape[0] / 2
    centre = brain_xy.mean(dim=0)
    skull_mm = float(((brain_xy - centre) @ outward).max())
    offset_mm = skull_mm + rng.uniform(-25, 16)
    u, v = _crop_points(rng.uniform(0, 2 * math.pi), 5, 30, rng).unbind(-1)
    return centre + u[..., None] * along + (offset_mm**2 + v**2).sqrt()[..., None] * outward


def _through_curve(relative: Tensor, curve: tuple[float, ...], rng: Generator) -> Tensor:
    levels = np.array(curve) * rng.lognormal(0, 0.13, len(curve)) * rng.lognormal(0, 0.15)
    return torch.from_numpy(np.interp(relative.numpy(), _KNOTS, levels)).float()


def _repaint(source: Slice, rng: Generator) -> Tensor:
    """Give a T1 slice the look of another sequence. Anatomy and truth stay real."""
    relative = source.mr / source.mr[source.brain > 0].median().clamp(min=TISSUE_THRESHOLD)
    brain_curve = _BRAIN_CURVES[rng.choice(list(_BRAIN_CURVES), p=(0.5, 0.35, 0.15))]
    other_curve = _OUTSIDE_BRAIN_CURVES[rng.choice(list(_OUTSIDE_BRAIN_CURVES), p=(0.5, 0.3, 0.2))]
    # The edge is soft and wanders, or it would give away the CT's inner table.
    blurred = functional.avg_pool2d(source.brain[None], 5, stride=1, padding=2)[0]
    edge = 0.6 + 0.12 * _smooth_field(len(blurred), 24, rng)
    in_brain = ((blurred - edge.clamp(0.3, 0.75)) * 2 + 0.5).clamp(0, 1)
    mr = torch.lerp(
        _through_curve(relative, other_curve, rng),
        _through_curve(relative, brain_curve, rng),
        in_brain,
    )
    return mr / mr[mr > TISSUE_THRESHOLD].mean().nan_to_num(1)


def _scanner_flaws(mr: Tensor, rng: Generator) -> Tensor:
    """Contrast, gain, bias field, thick slices, ghosts and Rician noise."""
    mr = mr ** rng.lognormal(0, 0.15) * rng.lognormal(0, 0.15)
    mr = mr * (rng.uniform(0, 0.25) * _smooth_field(CROP_MM, 3, rng)).exp()
    if rng.random() < 0.3:
        voxel_mm = rng.permutation([rng.uniform(1.2, 3.8), rng.choice([1, 2])])
        size = [round(CROP_MM / mm) for mm in voxel_mm]
        coarse = functional.interpolate(mr[None, None], size, mode="bilinear", antialias=True)
        mr = functional.interpolate(coarse, CROP_MM, mode="bilinear")[0, 0]
    if rng.random() < 0.15:
        mr = mr + rng.uniform(0, 0.06) * mr.roll(int(rng.integers(CROP_MM)), int(rng.integers(2)))
    if rng.random() < 0.5:
        noise = rng.exponential(0.035) * rng.standard_normal((2, *mr.shape), np.float32)
        real, imaginary = torch.from_numpy(noise)
        mr = torch.hypot(mr + real, imaginary)
    return mr.clamp(0, BRIGHTEST)
