import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from safetensors.torch import load_file

import sctnode as api
from sctnode.config.errors import SctError, SettingsError
from sctnode.conversion.network.hardware import ProductsInFloat32
from sctnode.conversion.network.model_file import SHIPPED_MODEL, load_model, save_model
from sctnode.conversion.network.slice_network import SliceNet
from sctnode.imaging.intensity import normalise
from sctnode.training import trainer
from sctnode.training.augmentation import sampling, surgery
from sctnode.training.augmentation.crop import Crop
from sctnode.training.data.cases import Case, Pair, read_cases, write_cases
from sctnode.training.data.gaps import real_gap
from sctnode.training.data.pairs import make_case
from sctnode.training.options import Options
from sctnode.training.progress import train_with_progress
from sctnode.training.trainer import train
from site_data import simulated
from support import run, sctnode, voxels
from tools import reference_data as shipped
from tools.rebuild_model import rebuild

QUICK = Options(steps=6, batch=2, checkpoint_steps=3)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Two coronal slices of the simulated head, each in two sequences."""
    ct, scans = voxels(simulated("CT")), {s: normalise(voxels(simulated(s))) for s in ("T1", "T2")}
    cases = [
        make_case(
            split, "real", ct[:, [y]], ct[:, [y]] > -900, [(s, scans[s][:, [y]]) for s in scans]
        )
        for split, y in (("train", 115), ("val", 125))
    ]
    write_cases(path := tmp_path_factory.mktemp("pairs") / "pairs.safetensors", cases)
    return path


def same_weights(first, second):
    tensors = (load_file(folder / "checkpoint.safetensors") for folder in (first, second))
    return all(map(torch.equal, *([each[name] for name in sorted(each)] for each in tensors)))


@pytest.mark.parametrize("seed", range(40))
def test_augmentation_keeps_the_mr_on_its_ct(seed, monkeypatch):
    monkeypatch.setattr(sampling, "OPERATED_SHARE", 0)
    monkeypatch.setattr(sampling, "REPAINTED_SHARE", 0)  # Both can take all signal from tissue.
    shape = [150, 170, 160]
    if seed % 4 < 3:
        shape[seed % 4] = 1
    z, y, x = np.ogrid[tuple(slice(-(side // 2), side - side // 2) for side in shape)]
    radius = torch.from_numpy(np.sqrt((x - 8 * (shape[2] > 1)) ** 2 + y**2 + z**2))
    head = radius < 66
    case = Case("train", "real", head * 1000 - 1000, torch.ones_like(head), radius < 56, [])
    crop = sampling.random_crop(Pair(case, "T1", head.half()), np.random.default_rng(seed))
    mr, ct, known = crop.mr, crop.ct_hu, crop.known
    assert (mr[ct > -100] > 0.1).sum() >= 0.95 * (ct > -100).sum()
    assert (mr[ct < -900] < 0.4).float().mean() > 0.9
    assert known.all()


def round_head():
    """A brain of 60 mm radius, under 6 mm of dark bone and 6 mm of scalp."""
    radius_mm = torch.from_numpy(np.linalg.norm(np.indices((160, 160)) - 79.5, axis=0))
    layer = torch.bucketize(radius_mm, torch.tensor([60, 66, 72]))
    mr, ct_hu = torch.tensor([1, 0.05, 1.2, 0])[layer], torch.tensor([30.0, 1200, 0, -1000])[layer]
    nothing = torch.zeros_like(mr)
    return Crop(mr, ct_hu, nothing + 1, (layer == 0).float(), nothing, nothing)


@pytest.mark.parametrize("operation", surgery.OPERATIONS)
def test_simulated_surgery_changes_the_mr_and_the_ct_alike(operation, monkeypatch):
    monkeypatch.setattr(surgery, "OPERATIONS", {operation: 1})
    for seed in range(10):
        crop = round_head()
        surgery.operate(crop, np.random.default_rng(seed))
        assert crop.channels().isfinite().all()
        assert not torch.equal(crop.mr, round_head().mr)
        assert crop.mr[crop.ct_hu < -999].max() < 0.01
        without_metal = crop.implant == 0
        assert crop.mr[(crop.ct_hu > 1190) & without_metal].median() < 0.1
        if operation in (surgery.cavity, surgery.implant):
            assert not crop.gap.any()
            assert crop.implant.any() == (operation is surgery.implant)
        else:
            assert crop.ct_hu[(crop.gap > 0.4) & without_metal].nanmedian().nan_to_num() < 250
            assert crop.gap.sum() > 3


def test_a_real_gap_is_found_and_a_removed_face_is_none():
    crop = round_head()
    crop.ct_hu[130:, 75:85] = crop.ct_hu[130:, 75:85].clamp(max=30)
    crop.ct_hu[:120, :30], crop.known[:120, :30] = -1000, 0
    arrays = (array[:, None] for array in (crop.ct_hu.short(), crop.known > 0, crop.brain > 0))
    rows, columns = real_gap(Case("train", "real", *arrays, [])).nonzero().T
    assert 135 < rows.min() < rows.max() < 148
    assert 73 < columns.min() < columns.max() < 86


def test_training_from_scratch_learns_each_sequence(pairs, head, tmp_path):
    first, *_, last = train([pairs], tmp_path, Options(steps=60, batch=4, checkpoint_steps=10))
    assert last["loss"] < first["loss"]
    for sequence in "T1", "T2":
        before, after = (entry["validation"][sequence]["mae_body_hu"] for entry in (first, last))
        assert after < 0.8 * before
    sct = voxels(api.synthesize(head[:, 120:121, :], tmp_path / "model.safetensors"))
    assert sct.min() < -800 < -100 < sct.max()


def stop_at(last_step):
    def on_step(status):
        if status.step == last_step:
            raise KeyboardInterrupt

    return on_step


def test_a_stopped_run_resumes_exactly_even_if_workers_now_feed_it(pairs, tmp_path):
    whole = train([pairs], tmp_path / "whole", QUICK)
    for last_step in 1, 4:
        with pytest.raises(KeyboardInterrupt):
            train([pairs], tmp_path / "stopped", QUICK, stop_at(last_step))
    assert not same_weights(tmp_path / "whole", tmp_path / "stopped")
    seen = []
    resumed = train([pairs], tmp_path / "stopped", QUICK, lambda s: seen.append(s.step), workers=2)
    assert resumed == whole
    assert seen == [3, 4, 5, 6]
    assert same_weights(tmp_path / "whole", tmp_path / "stopped")
    with pytest.raises(SettingsError, match="holds a run with other seed"):
        train([pairs], tmp_path / "stopped", replace(QUICK, seed=1))


def test_the_checkpoint_that_validates_best_is_kept(pairs, tmp_path, monkeypatch):
    errors_hu = iter([90, 80, 60, 70])
    monkeypatch.setattr(trainer, "validate", lambda *_: {"T1": {"mae_body_hu": next(errors_hu)}})
    train([pairs], tmp_path, Options(steps=3, batch=2, checkpoint_steps=1))
    assert load_model(tmp_path / "model.safetensors").training["step"] == 2


def test_a_fine_tuning_that_began_with_an_earlier_shipped_model_resumes(
    pairs, tmp_path, monkeypatch
):
    save_model(SliceNet(), tmp_path / "old", {"sequences": ["FLAIR", "T1", "T1C", "T2"]})
    with pytest.raises(KeyboardInterrupt):
        train([pairs], tmp_path / "run", replace(QUICK, start_from=tmp_path / "old"), stop_at(4))
    monkeypatch.setattr(trainer, "SHIPPED_BEFORE", [load_model(tmp_path / "old").sha256])
    history = train([pairs], tmp_path / "run", replace(QUICK, start_from=SHIPPED_MODEL))
    assert [entry["step"] for entry in history] == [3, 6]


def test_a_model_without_its_run_is_never_overwritten(pairs, tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    with pytest.raises(SettingsError, match="holds a model"):
        train([pairs], tmp_path, QUICK)


def test_fine_tuning_from_the_command_line(pairs, tmp_path):
    result = sctnode(
        "train", pairs.parent, tmp_path, "--fine-tune", "--steps", 4, "--sequence", "t2"
    )
    assert result.returncode == 0, result.stderr
    assert "Scans: 1 real T2." in result.stdout
    assert "Before training, validation MAE in body/bone, HU: T1 " in result.stdout
    assert "Step 4/4; validation MAE in body/bone, HU: T1 " in result.stdout
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    training = load_model(tmp_path / "model.safetensors").training
    assert training["start_from"] == load_model(SHIPPED_MODEL).sha256
    assert training["sequences"] == ["FLAIR", "T1", "T1C", "T2"]
    assert training["validation"]["T2"]["mae_body_hu"] < 100


def test_a_fine_tuning_that_does_harm_says_so(pairs, tmp_path, capsys):
    harmful = Options(steps=3, batch=2, start_from=SHIPPED_MODEL, peak_rate=0.01)
    train_with_progress([pairs], tmp_path, harmful)
    assert "No checkpoint beats the start" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--sequence", "FLAIR"], "no FLAIR scan"),
        (["--loss", "l1"], "--loss needs --paper"),
        (["--paper", "--fine-tune"], "3D model to start from"),
        (["--paper", "--patch", 100, 64, 64], "multiple of 64"),
        (["--paper", "--features", 4], "needs whole heads"),
    ],
)
def test_options_that_cannot_work_are_refused(arguments, cause, pairs, tmp_path):
    result = sctnode("train", pairs, tmp_path, *arguments)
    assert result.returncode == 2
    assert cause in result.stderr


def test_a_model_is_no_training_file():
    with pytest.raises(SctError, match="not an sctnode training file"):
        read_cases([SHIPPED_MODEL])


def torchrun(processes, *arguments):
    launch = "--nproc-per-node", processes, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    return run(
        sys.executable, "-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1", *arguments
    )


def test_two_processes_share_their_gradients_and_resume_exactly(pairs, tmp_path):
    options = "--steps", 6, "--batch", 2, "--checkpoint-steps", 3
    result = torchrun(2, "-m", "sctnode", "train", pairs, tmp_path / "two", *options)
    assert result.stdout.count("in 2 process(es)") == 1
    # The first process draws what a lone one would, so only the second's samples can differ.
    lone = sctnode("train", pairs, tmp_path / "one", *options, environment={"OMP_NUM_THREADS": "1"})
    assert lone.returncode == 0
    assert not same_weights(tmp_path / "one", tmp_path / "two")

    (script := tmp_path / "stop.py").write_text(
        "import os, sys; from pathlib import Path\n"
        "from sctnode.training.trainer import Options, train\n"
        "train([Path(sys.argv[1])], Path(sys.argv[2]), Options(6, batch=2, checkpoint_steps=3),\n"
        "      lambda status: status.step == 4 and os._exit(9))\n"
    )
    with pytest.raises(Exception, match="non-zero exit status"):
        torchrun(2, script, pairs, tmp_path / "stopped")
    result = torchrun(2, "-m", "sctnode", "train", pairs, tmp_path / "stopped", *options)
    assert "From step 3" in result.stdout
    assert same_weights(tmp_path / "stopped", tmp_path / "two")


def test_the_gpu_script_converts_and_trains_without_any_imaging_library():
    absent = ["SimpleITK", "pydicom", "pydantic", "rich", "typer", "matplotlib", "huggingface_hub"]
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({absent}))
runpy.run_path({str(script)!r}, run_name="__main__")"""
    printed = run(sys.executable, "-c", code, "--small").stdout
    assert printed.count("; agrees") == 2
    assert "samples a second" in printed


def test_the_rebuild_runs_its_rounds_on_the_reference_data(data, tmp_path, monkeypatch):
    small = tmp_path / "data"
    slices = "paired-slices/train/*-coronal", "paired-slices/val/*-coronal"
    for pattern in *slices, "multi-sequence":
        source = min(data.glob(pattern))
        (link := small / source.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    # A sliver of each volume is enough, and far quicker.
    for name, part in ("label-maps/03", np.s_[118:138]), ("head-ct/jaw-and-neck", np.s_[90:110]):
        (small / name).parent.mkdir()
        sitk.WriteImage(sitk.ReadImage(data / f"{name}.nii.gz")[part], small / f"{name}.nii.gz")
    monkeypatch.setattr(shipped, "MULTI_SEQUENCE_PATIENTS", ["patient01"])
    monkeypatch.setattr(shipped, "STUDIES", {})
    monkeypatch.setattr(shipped, "PAINTED_CTS", ["jaw-and-neck"])
    rebuild(small, tmp_path, SHIPPED_MODEL, [Options(steps=2, batch=4)])
    model = load_model(tmp_path / "head.safetensors")
    assert model.network.surgery_head is not None
    assert model.training["start_from"] == load_model(tmp_path / "start.safetensors").sha256
    kinds = {"real T1", "simulated FLAIR", "painted T2", "model-labelled FLAIR"}
    assert kinds <= model.training["scans"].keys()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_training_on_a_gpu_learns(pairs, tmp_path):
    devices = set()
    options = Options(steps=100, checkpoint_steps=20)
    first, *_, last = train([pairs], tmp_path, options, lambda s: devices.add(s.device.type))
    assert devices == {"cuda"}
    assert last["loss"] < first["loss"]


def test_products_by_way_of_float32_are_those_of_bfloat16():
    torch.manual_seed(0)
    first, second = torch.randn(2, 16, 16).bfloat16()
    expected = torch.addmm(first, first @ second, second, beta=2, alpha=3)
    with ProductsInFloat32():
        product = torch.addmm(first, first @ second, second, beta=2, alpha=3)
    torch.testing.assert_close(product, expected, rtol=0.02, atol=0.5)
