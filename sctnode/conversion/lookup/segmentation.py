"""Steps 2 to 4 of the method: white-matter scaling, six tissues and eleven regions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from sctnode.config.errors import SctError
from sctnode.conversion.lookup import atlas
from sctnode.conversion.lookup.atlas import Region, Tissue
from sctnode.conversion.lookup.markov import likeliest_tissues
from sctnode.conversion.lookup.mixture import Mixture, typical_t1
from sctnode.conversion.lookup.placement import SURPRISE, Evidence, Placement, posed
from sctnode.conversion.network.hardware import for_each
from sctnode.imaging import grid
from sctnode.imaging.head import slab_axis
from sctnode.imaging.intensity import SIGNAL_THRESHOLD, TISSUE_THRESHOLD
from sctnode.imaging.masks import dilate, erode, largest_parts
from sctnode.imaging.outline import fill_cavities
from sctnode.imaging.rays import mean_above_face_mm
from sctnode.imaging.registration import NODS_DEGREES

VOXEL_MM = 1.0, 1.0, 1.0
WHITE_MATTER_UNITS = 1500, 300  # These are for T1 and for T2.
POINTS, AFFINE_POINTS = 60_000, 6000
LOWEST_AIR_MM = -20
AIR_MARGIN_MM = 6
BRAIN_RADIUS_MM = 70
AFFINE_ROUNDS, WARP_ROUNDS, MIXTURE_STEPS = 4, 3, 3


@dataclass(frozen=True)
class Segmentation:
    """Arrays are [z, y, x] on the T1's grid."""

    units: NDArray[np.float32]  # This is [scan, z, y, x], with NaN where the T2 has no data.
    tissues: NDArray[np.uint8]
    regions: NDArray[np.uint8]
    above_palate: NDArray[np.bool_]


class _Fit(NamedTuple):
    placement: Placement
    mixture: Mixture
    shading: Tensor  # This is white matter's log intensity as a polynomial, [scan, term].


def segment(
    t1: sitk.Image, t2: sitk.Image | None = None, scanned: sitk.Image | None = None
) -> Segmentation:
    """Label normalised scans that lie on one grid of 1 mm. What is not `scanned` is air."""
    scans = torch.from_numpy(np.stack([sitk.GetArrayFromImage(s) for s in (t1, t2) if s]))
    head, solid = _mask_head(scans[0].numpy())
    if scanned:
        head &= torch.from_numpy(sitk.GetArrayFromImage(scanned) > 0)
    places = head.flatten().nonzero()[:, 0]
    values, rng = scans.flatten(1), np.random.default_rng(0)
    some = places[np.sort(rng.choice(len(places), min(POINTS, len(places)), replace=False))]
    points_mm = _points_mm(t1, some)
    tissue_mm = points_mm[values[0, some] > TISSUE_THRESHOLD]
    centre_mm = torch.from_numpy(mean_above_face_mm(tissue_mm.numpy()))
    points_mm -= centre_mm
    # Lower down, air around the head may be a cut neck or a removed face.
    sure = solid.flatten()[some] | (points_mm[:, 2] > LOWEST_AIR_MM)
    placement, mixture, shading = _fit(points_mm[sure], values[:, some[sure]], slab_axis(t1))

    units = torch.zeros_like(scans)
    belief = torch.zeros(len(Tissue), *head.shape)
    belief[Tissue.AIR] = 1
    regions = torch.full(head.shape, Region.REST, dtype=torch.uint8)
    above_palate = torch.zeros_like(head)

    def examine(at: Tensor) -> None:
        mm = _points_mm(t1, at) - centre_mm
        units.flatten(1)[:, at] = scaled = values[:, at] / (shading @ _terms(mm)).exp()
        prior = atlas.sample(atlas.load_prior(), placement.warped(mm)) + SURPRISE
        belief.flatten(1)[:, at] = prior * mixture.likelihood(scaled)
        atlas_mm = placement.affine(mm)
        regions.flatten()[at] = atlas.sample(atlas.load_regions(), atlas_mm, "nearest")[0].byte()
        above_palate.flatten()[at] = atlas_mm[:, 2] > atlas.HARD_PALATE_MM

    for_each(examine, places.split(2**15), places.device)  # Such a part fits the processor's cache.
    tissues = likeliest_tissues(belief)
    for scan, white in zip(units, WHITE_MATTER_UNITS, strict=False):
        median = scan[tissues == Tissue.WHITE_MATTER].nanmedian()
        if not median > 0:
            raise SctError("the look-up method finds no white matter; it needs a T1 of a head")
        scan *= white / median
    return Segmentation(units.numpy(), tissues.numpy(), regions.numpy(), above_palate.numpy())


def _points_mm(image: sitk.Image, places: Tensor) -> Tensor:
    indices = np.unravel_index(places.numpy(), image.GetSize()[::-1])
    return torch.from_numpy(grid.points_mm(image, np.column_stack(indices[::-1]))).float()


def _mask_head(t1: NDArray[np.float32]) -> tuple[Tensor, Tensor]:
    """Two masks of the head with its cavities: one with some air around it, and one without."""
    tissue = largest_parts(ndimage.uniform_filter(t1, 3) > SIGNAL_THRESHOLD)
    head = fill_cavities(dilate(tissue, AIR_MARGIN_MM))
    return torch.from_numpy(head), torch.from_numpy(erode(head, AIR_MARGIN_MM))


def _fit(points_mm: Tensor, values: Tensor, thin: int | None) -> _Fit:
    """Fit the atlas, the mixture and the shading in turn, each to the other two."""
    deep = (points_mm - torch.tensor([0, 0, 15])).norm(dim=1) < 50
    scaled = values / values[:, deep].nanquantile(0.7, dim=1, keepdim=True)
    mixture, prior, terms = typical_t1(), atlas.load_prior(blur_mm=3), _terms(points_mm)
    few = slice(None, None, len(points_mm) // AFFINE_POINTS + 1)
    starts = [posed((nod, 0, 0)) for nod in NODS_DEGREES]
    for side in -1, 1:
        if thin is None:  # A head may lean or be turned, and a slab may lie beside the centre.
            starts += [posed((0, 20 * side, 0)), posed((0, 0, 45 * side))]
        else:
            starts.append(posed(shift_mm=np.eye(3)[thin] * 15 * side))
    for number in range(AFFINE_ROUNDS + WARP_ROUNDS):
        if number < AFFINE_ROUNDS:
            evidence = Evidence(prior, points_mm[few], mixture.likelihood(scaled[:, few]))
            placement = evidence.fit_affine(starts, steps=25)
            starts = [placement]
        else:
            # Each round sees other points, so that the rounds see all of them between them.
            few = slice(number % WARP_ROUNDS, None, WARP_ROUNDS) if thin is None else slice(None)
            evidence = Evidence(prior, points_mm[few], mixture.likelihood(scaled[:, few]))
            placement, prior = evidence.fit_warp(placement, steps=12), atlas.load_prior()
        atlas_mm = placement.warped(points_mm)
        here = atlas.sample(prior, atlas_mm) + SURPRISE
        cranial = atlas_mm[:, 2] > atlas.HARD_PALATE_MM  # Jaw and neck follow no atlas.
        for _ in range(MIXTURE_STEPS):
            belief = here * mixture.likelihood(scaled)
            white = belief[Tissue.WHITE_MATTER] / belief.sum(dim=0)
            shading = torch.stack([_shading(terms, scan, white) for scan in values])
            scaled = values / (shading @ terms).exp()
            mixture = mixture.refitted(scaled[:, cranial], here[:, cranial])
    return _Fit(placement, mixture, shading)


def _terms(points_mm: Tensor) -> Tensor:
    """The terms of a quadratic in x, y and z that stays level beyond the brain."""
    x, y, z = points_mm.T / points_mm.norm(dim=1).clamp(min=BRAIN_RADIUS_MM)
    return torch.stack([torch.ones_like(x), x, y, z, x * x, y * y, z * z, x * y, x * z, y * z])


def _shading(terms: Tensor, scan: Tensor, white: Tensor) -> Tensor:
    white = white * (scan > 0)
    weighted = terms * white / white.sum()
    ridge = 0.003 * torch.diag(torch.arange(len(terms)) > 0)
    logs = scan.log().nan_to_num(0, 0, 0)
    return torch.as_tensor(torch.linalg.solve(weighted @ terms.T + ridge, weighted @ logs))
