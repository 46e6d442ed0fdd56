"""Real and simulated MR/CT slices, packed into the one tensor file that the trainer reads.

The file has the groups `train`, `val` and `simulated`. Each holds [slice, row, column] arrays
named `<group>.mr`, `.ct`, `.mask` and `.brain`, and the numpy axis of each slice as `.plane`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from rich.progress import track
from safetensors.numpy import save_file
from scipy import ndimage

from sctnode.conversion.intensity import TISSUE_THRESHOLD, normalise
from sctnode.training import simulation

CANVAS_MM = 288
SIMULATED_SLICES_PER_PLANE = 7
DEMO_LABEL_MAP = "02.nii.gz"  # the demo's head, kept out of training


class Pair(NamedTuple):
    mr: NDArray[Any]
    ct: NDArray[Any]
    mask: NDArray[Any]  # where the CT is a truth for the MR
    brain: NDArray[Any]
    plane: int


def read_array(path: Path) -> NDArray[Any]:
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))


def _brain(ct: NDArray[Any]) -> NDArray[Any]:
    """The largest stretch of brain-like HU, grown back out to the skull."""
    smooth = ndimage.gaussian_filter(ct.astype(np.float32), 1)
    parts, _ = ndimage.label(ndimage.binary_erosion((smooth > -15) & (smooth < 75), iterations=6))
    largest = parts == 1 + np.bincount(parts.ravel(), minlength=2)[1:].argmax()
    return np.asarray(ndimage.binary_dilation(largest, iterations=12, mask=np.abs(ct - 80) < 170))


def _without_what_mr_cannot_see(pair: Pair) -> Pair:
    """Turn the headrest and the face mask into air, and take air far from the body as known."""
    body = ndimage.binary_opening(ndimage.binary_fill_holes(pair.ct > -400), iterations=2)
    near_signal = ndimage.binary_dilation(pair.mr > TISSUE_THRESHOLD, iterations=3)
    outside = ~ndimage.binary_dilation(body, iterations=2) & ~near_signal
    # Just beyond the mask may lie a removed face or neck, which is not air in the patient.
    known = pair.mask | (outside & ~ndimage.binary_dilation(body, iterations=14))
    return pair._replace(ct=np.where(outside, -1000, pair.ct), mask=known)


def _real_pairs(folder: Path) -> Iterator[Pair]:
    for case in track(sorted(folder.iterdir()), f"Reading {folder.name}"):
        mr, ct, mask = (read_array(case / f"{name}.nii.gz") for name in ("mr", "ct", "mask"))
        plane, ct = mr.shape.index(1), _on_canvas(ct, -1000)
        yield Pair(_on_canvas(normalise(mr), 0), ct, _on_canvas(mask, 0) > 0, _brain(ct), plane)


def _simulated_pairs(folder: Path, rng: np.random.Generator) -> Iterator[Pair]:
    paths = [path for path in sorted(folder.glob("*.nii.gz")) if path.name != DEMO_LABEL_MAP]
    for path in track(paths, "Simulating"):
        tissues = simulation.tissues_from_labels(read_array(path), rng)
        ct = simulation.simulate_ct(tissues, rng)
        head_voxels = np.nonzero(tissues)
        for sequence in simulation.SEQUENCES:
            mr = normalise(simulation.simulate_mr(tissues, sequence, rng))
            for plane, indices in enumerate(head_voxels):
                for index in rng.integers(indices.min(), indices.max(), SIMULATED_SLICES_PER_PLANE):
                    mr_slice = _on_canvas(mr.take(index, plane), 0)
                    ct_slice = _on_canvas(ct.take(index, plane), -1000)
                    everywhere = np.ones(mr_slice.shape, bool)
                    yield Pair(mr_slice, ct_slice, everywhere, ~everywhere, plane)


def _on_canvas(image: NDArray[Any], fill: int) -> NDArray[Any]:
    image = image.squeeze()
    spare = CANVAS_MM - np.array(image.shape)
    return np.pad(image, np.stack([spare // 2, spare - spare // 2], axis=1), constant_values=fill)


def write_training_file(data: Path, path: Path) -> None:
    """`data` holds `paired-slices/train`, `paired-slices/val` and `label-maps`."""
    groups = {
        "train": map(_without_what_mr_cannot_see, _real_pairs(data / "paired-slices" / "train")),
        "val": _real_pairs(data / "paired-slices" / "val"),
        "simulated": _simulated_pairs(data / "label-maps", np.random.default_rng(0)),
    }
    arrays: dict[str, NDArray[Any]] = {}
    for group, pairs in groups.items():
        mr, ct, mask, brain, plane = zip(*pairs, strict=True)
        arrays |= {
            f"{group}.mr": np.array(mr, np.float16),
            f"{group}.ct": np.array(ct, np.int16),
            f"{group}.mask": np.array(mask),
            f"{group}.brain": np.array(brain),
            f"{group}.plane": np.array(plane),
        }
    save_file(arrays, path)
