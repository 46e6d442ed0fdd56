"""MR and CT simulated from a whole-head tissue map, [z, y, x] at 1 mm."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage


class Tissue(IntEnum):
    AIR = 0
    FLUID = 1
    GREY_MATTER = 2
    WHITE_MATTER = 3
    COMPACT_BONE = 4
    SPONGY_BONE = 5
    MUSCLE = 6
    FAT = 7
    SKIN = 8
    MUCOSA = 9
    BLOOD = 10


class Properties(NamedTuple):
    proton_density: float
    t1_ms: float
    t2_ms: float
    hu: float
    mr_texture: float  # relative standard deviation
    ct_texture_hu: float


# Round values of the right order for 1.5 to 3 T. Each simulated scan varies them.
PROPERTIES = {
    Tissue.AIR: Properties(0.0, 1000, 50, -1000, 0, 0),
    Tissue.FLUID: Properties(1.0, 4000, 1500, 12, 0.08, 0),
    Tissue.GREY_MATTER: Properties(0.82, 1300, 95, 38, 0.04, 0),
    Tissue.WHITE_MATTER: Properties(0.70, 780, 72, 28, 0.03, 0),
    Tissue.COMPACT_BONE: Properties(0.10, 700, 45, 1150, 0.5, 120),
    Tissue.SPONGY_BONE: Properties(0.40, 550, 75, 520, 0.25, 100),
    Tissue.MUSCLE: Properties(0.70, 1200, 42, 48, 0.12, 5),
    Tissue.FAT: Properties(0.92, 330, 110, -90, 0.12, 10),
    Tissue.SKIN: Properties(0.62, 1000, 55, 50, 0.12, 0),
    Tissue.MUCOSA: Properties(0.80, 1250, 110, 35, 0.15, 0),
    Tissue.BLOOD: Properties(0.55, 1600, 50, 48, 0.2, 0),
}
SEQUENCES = ("T1", "T1C", "T2", "FLAIR")

# The SynthSeg maps: FreeSurfer's numbers in the brain, model-labelled ones from 500 up.
_LABELS = {
    Tissue.AIR: (0,),
    Tissue.FLUID: (4, 5, 14, 15, 24, 43, 44, 72, 506, 512),
    Tissue.WHITE_MATTER: (2, 7, 16, 28, 41, 46, 60, 85, 508, 530),
    Tissue.COMPACT_BONE: (515,),
    Tissue.SPONGY_BONE: (516,),
    Tissue.MUSCLE: (507,),
    Tissue.SKIN: (511,),
    Tissue.MUCOSA: (509,),
    Tissue.BLOOD: (502, 514),
}
_EYE_LABELS = (506, 530)


def _smooth_noise(
    shape: tuple[int, ...], sigma_mm: float | tuple[float, ...], rng: np.random.Generator
) -> NDArray[np.float32]:
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma_mm, mode="wrap")
    return np.asarray(noise / noise.std())


def tissues_from_labels(labels: NDArray[Any], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Merge labels into tissues. The maps have no fat, so it is drawn in where fat lies."""
    tissues = np.full(labels.shape, Tissue.GREY_MATTER, np.uint8)
    for tissue, numbers in _LABELS.items():
        tissues[np.isin(labels, numbers)] = tissue
    head = ndimage.median_filter(labels > 0, 3)
    tissues[~head] = Tissue.AIR
    for axial_slice in head:
        axial_slice[:] = ndimage.binary_fill_holes(axial_slice)
    depth_mm = ndimage.distance_transform_edt(head)
    under_skin = depth_mm < rng.uniform(5, 8) + 1.2 * _smooth_noise(labels.shape, 6, rng)
    between_muscles = np.abs(_smooth_noise(labels.shape, (9, 4, 4), rng)) < 0.22
    orbit = ndimage.binary_dilation(np.isin(labels, _EYE_LABELS), iterations=9)
    soft = np.isin(tissues, (Tissue.MUSCLE, Tissue.SKIN)) & (depth_mm > 2)
    tissues[soft] = np.where(
        (under_skin | between_muscles | orbit)[soft], Tissue.FAT, Tissue.MUSCLE
    )
    return tissues


def _signal(sequence: str, rng: np.random.Generator) -> NDArray[np.float64]:
    """Each tissue's brightness, from the spin echo and inversion recovery equations."""
    table = np.array([PROPERTIES[tissue][:3] for tissue in Tissue])
    density, t1_ms, t2_ms = (table * rng.lognormal(0, 0.07, table.shape)).T
    if sequence == "T1C":
        t1_ms[[Tissue.BLOOD, Tissue.MUCOSA]] = 200, 450
    if sequence == "FLAIR":
        inversion_ms, echo_ms = t1_ms[Tissue.FLUID] * 0.58, rng.uniform(85, 125)
        recovered = np.abs(1 - 2 * np.exp(-inversion_ms / t1_ms) + np.exp(-9000 / t1_ms))
    elif sequence == "T2":
        recovered, echo_ms = 1 - np.exp(-rng.uniform(2500, 6000) / t1_ms), rng.uniform(80, 130)
    else:
        recovered, echo_ms = (1 - np.exp(-500 / t1_ms)) ** rng.uniform(1, 1.5), 4.0
    signal = density * recovered * np.exp(-echo_ms / t2_ms)
    return np.asarray(signal / signal[Tissue.WHITE_MATTER])


def simulate_mr(
    tissues: NDArray[np.uint8], sequence: str, rng: np.random.Generator
) -> NDArray[np.float32]:
    """A magnitude image with white matter near 1."""
    texture = np.array([PROPERTIES[tissue].mr_texture for tissue in Tissue], np.float32)
    mr = _signal(sequence, rng).astype(np.float32)[tissues]
    mr *= 1 + texture[tissues] * _smooth_noise(tissues.shape, 1.2, rng)
    real, imaginary = 0.02 * rng.standard_normal((2, *tissues.shape), np.float32)
    return np.asarray(np.hypot(ndimage.gaussian_filter(mr, 0.65) + real, imaginary))


def simulate_ct(tissues: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.float32]:
    hu = np.array([PROPERTIES[tissue].hu for tissue in Tissue], np.float32)
    texture_hu = np.array([PROPERTIES[tissue].ct_texture_hu for tissue in Tissue], np.float32)
    ct = hu[tissues] + texture_hu[tissues] * _smooth_noise(tissues.shape, 2, rng)
    return np.asarray(ndimage.gaussian_filter(ct, 0.8))
