"""The shipped model's figures in docs/model-card.md: `python benchmarks/accuracy.py DATA`."""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import sctnode
from sctnode.evaluation.image_error import BODY_ABOVE_HU, BONE_ABOVE_HU, image_error

voxels = sitk.GetArrayFromImage


def validation(folder):
    errors = defaultdict(list)
    for case in sorted(folder.iterdir()):
        mr, ct, mask = (sitk.ReadImage(case / f"{name}.nii.gz") for name in ("mr", "ct", "mask"))
        ct, sct, mask = voxels(ct), voxels(sctnode.synthesize(mr)), voxels(mask)
        biases = [
            (sct - ct)[(mask > 0) & (ct > hu)].mean() for hu in (BODY_ABOVE_HU, BONE_ABOVE_HU)
        ]
        for group in "all", case.name.split("-")[1]:
            errors[group].append([*image_error(ct, sct, mask), *biases])
    for group, rows in errors.items():
        line = "val, {}: MAE body {:.1f}, bone {:.1f} HU; bias body {:.0f}, bone {:.0f} HU"
        print(line.format(group, *np.mean(rows, axis=0)))


def paired_volume(folder):
    mr = sitk.ReadImage(folder / "mr.nii.gz")
    mr_to_ct = sitk.ReadTransform(folder / "reference-registration.tfm")
    ct = sitk.ReadImage(folder / "ct.nii.gz")
    ct = voxels(sitk.Resample(ct, mr, mr_to_ct, sitk.sitkLinear, -1000))
    error = image_error(ct, voxels(sctnode.synthesize(mr)), np.ones_like(ct))
    print("paired volume: MAE body {:.0f}, bone {:.0f} HU".format(*error))


def agreement(folder):
    scans = {name: sitk.ReadImage(folder / f"{name}.nii.gz") for name in ("t1", "t2", "flair")}
    scts = {name: voxels(sctnode.synthesize(mr))[4:-4] for name, mr in scans.items()}
    inside = np.all([voxels(mr)[4:-4] != 0 for mr in scans.values()], axis=0)
    inside &= scts["t1"] > BODY_ABOVE_HU
    t1 = scts["t1"][inside]
    for name in "t2", "flair":
        other = scts[name][inside]
        bones = np.array([t1, other]) > BONE_ABOVE_HU
        dice = 2 * bones.all(axis=0).sum() / bones.sum()
        difference = np.abs(other - t1).mean()
        print(f"{folder.name}, {name} against t1: {difference:.0f} HU, bone Dice {dice:.2f}")


if __name__ == "__main__":
    data = Path(sys.argv[1])
    validation(data / "paired-slices" / "val")
    paired_volume(data / "paired-volume")
    for patient in sorted((data / "multi-sequence").iterdir()):
        agreement(patient)
