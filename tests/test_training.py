import numpy as np
import pytest
import SimpleITK as sitk
import torch

from sctnode.conversion.generator import Generator
from sctnode.evaluation.image_error import image_error
from sctnode.training import augmentation, pairs, trainer
from sctnode.training.demo_head import TISSUE_MAP
from sctnode.training.simulation import Tissue, simulate_ct, simulate_mr
from support import voxels


@pytest.fixture(scope="module")
def tissues():
    return voxels(sitk.ReadImage(TISSUE_MAP))[:, 110:130]


def test_the_error_counts_by_the_real_ct_inside_the_mask():
    ct, sct = np.array([-1000, 0, 0, 1000, 1000]), np.array([0, 10, -20, 700, 0])
    assert image_error(ct, sct, mask=np.array([1, 1, 1, 1, 0])) == (110, 300)


@pytest.mark.parametrize(
    ("sequence", "rising"),
    [
        ("T1", "FLUID GREY_MATTER WHITE_MATTER FAT"),
        ("T1C", "FLUID WHITE_MATTER BLOOD"),
        ("T2", "COMPACT_BONE WHITE_MATTER GREY_MATTER FLUID"),
        ("FLAIR", "FLUID MUSCLE GREY_MATTER"),
    ],
)
def test_simulated_contrasts(sequence, rising, tissues):
    mr = simulate_mr(tissues, sequence, np.random.default_rng(0))
    brightness = [np.median(mr[tissues == Tissue[name]]) for name in rising.split()]
    assert brightness == sorted(brightness)


@pytest.mark.parametrize("seed", range(30))
def test_augmentation_keeps_the_mr_on_its_ct(seed):
    y, x = torch.meshgrid(*[torch.arange(288.0) - 144] * 2, indexing="ij")
    head, brain = torch.hypot(x - 8, y) < 70, torch.hypot(x - 8, y) < 60
    source = augmentation.Slice(
        head.float(), head * 1000.0 - 1000, torch.ones(288, 288), brain.float(), seed % 3
    )
    mr, ct, _ = augmentation.augment(source, np.random.default_rng(seed))
    assert (mr[ct > -100] > 0.15).float().sum() >= 0.95 * (ct > -100).sum()
    assert (mr[ct < -900] < 0.3).float().mean() > 0.95


def test_training_learns_and_gives_a_model_that_runs(tissues, head, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    images = {"mr": simulate_mr(tissues, "T1", rng), "ct": simulate_ct(tissues, rng)}
    images["mask"] = np.ones_like(tissues)
    for group, index in ("train", 5), ("val", 15):
        (case := tmp_path / "paired-slices" / group / "case").mkdir(parents=True)
        for name, image in images.items():
            sitk.WriteImage(sitk.GetImageFromArray(image[:, [index]]), case / f"{name}.nii.gz")
    labels = np.zeros((40, 40, 40), np.int16)
    labels[5:35, 5:35, 5:35], labels[12:28, 12:28, 12:28] = 507, 515
    (tmp_path / "label-maps").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(labels), tmp_path / "label-maps" / "01.nii.gz")
    pairs.write_training_file(tmp_path, training_file := tmp_path / "pairs.safetensors")

    monkeypatch.setattr(trainer, "WARM_UP_STEPS", 1)
    monkeypatch.setattr(trainer, "AVERAGE_DECAY", 0.0)
    untrained = trainer.train(training_file, tmp_path / "model.safetensors", steps=1)
    trained = trainer.train(training_file, tmp_path / "model.safetensors", steps=50)
    assert trained.mae_body_hu < 0.8 * untrained.mae_body_hu
    sct = voxels(Generator(tmp_path / "model.safetensors").generate(head[:, 120:121, :]))
    assert sct.min() < -800 < -100 < sct.max()
