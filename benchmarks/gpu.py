"""Check and time the GPU path on a bare box: `python benchmarks/gpu.py [--small]`.

It needs a checkout, torch, numpy, scipy and safetensors, and no data: the head is simulated. The
exit status is 1 if a result differs from the CPU's by more than its tolerance.
"""

import argparse
import copy
import gzip
import statistics
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # The package need not be installed.

from sctnode.conversion.network.hardware import best_device
from sctnode.conversion.network.loaded_model import LoadedModel
from sctnode.conversion.network.model_file import (
    SHIPPED_MODEL,
    load_model,
    save_model,
)
from sctnode.conversion.network.paper_network import PaperNet
from sctnode.conversion.network.prediction import predict
from sctnode.imaging.intensity import BODY_ABOVE_HU, normalise
from sctnode.training.data.cases import Case, write_cases
from sctnode.training.options import Options, PaperOptions
from sctnode.training.simulation.tissues import Tissue, simulate_ct, simulate_mr
from sctnode.training.trainer import train

PUBLISHED_VOLUME = 192, 256, 256
# The mean difference in the body from float32 on the CPU. The 3D network's weights are random,
# and its output spans 5,000 HU, of which it gets half a percent.
TOLERANCE_HU = {"default": 2, "published": 25}
TIMING_SECONDS, TRAINING_SECONDS = 10, 30


def simulated_case(small):
    """Read the demo's tissue map, which is a NIfTI file of bytes, and simulate its MR and CT."""
    nifti = gzip.decompress((ROOT / "sctnode/training/simulation/demo_tissues.nii.gz").read_bytes())
    size, (offset,) = struct.unpack_from("<3h", nifti, 42), struct.unpack_from("<f", nifti, 108)
    tissues = np.frombuffer(nifti, np.uint8, offset=int(offset)).reshape(size[::-1])
    if small:
        tissues = tissues[-64:, 64:128, :96]
    rng = np.random.default_rng(3)
    mr, ct = normalise(simulate_mr(tissues, "T1", rng)), simulate_ct(tissues, rng)
    brain = np.isin(tissues, (Tissue.FLUID, Tissue.GREY_MATTER, Tissue.WHITE_MATTER))
    arrays = ct.astype(np.int16), np.ones(ct.shape, bool), brain
    scans = [("T1", torch.from_numpy(mr).half())]
    return mr, Case("train", "simulated", *map(torch.from_numpy, arrays), scans)


def on_device(path, device):
    model = LoadedModel(path, device)
    if model.gpu_failure:
        sys.exit(f"The GPU failed: {model.gpu_failure}")
    return model


def agrees(name, path, mr, device):
    """Compare the product's way of running a model with plain float32 on the CPU."""
    model = on_device(path, device)
    with torch.inference_mode():
        expected = predict(load_model(path).network, torch.from_numpy(mr))[0].numpy()
    difference = np.abs(model.convert(mr)[0] - expected)[expected > BODY_ABOVE_HU]
    is_close = difference.mean() <= TOLERANCE_HU[name] and not model.gpu_failure
    print(
        f"The {name} network on {model.hardware}, against float32 on the CPU: mean "
        f"{difference.mean():.2f} HU, 99.9th percentile {np.percentile(difference, 99.9):.0f} HU; "
        + ("agrees" if is_close else f"DIFFERS by over {TOLERANCE_HU[name]} HU")
    )
    return is_close


def median_seconds(action, limit_seconds):
    """The first run loads the kernels, and does not count."""
    action()
    runs = []
    while not runs or (len(runs) < 20 and sum(runs) < limit_seconds):
        started = time.perf_counter()
        action()
        runs.append(time.perf_counter() - started)
    return statistics.median(runs)


def time_whole_head(mr, published, device, small):
    """Both times include the copies to the device and back, but not the steps in ITK."""
    model, published = on_device(SHIPPED_MODEL, device), copy.deepcopy(published).to(device)
    volume = torch.rand(1, 1, *(published.patch if small else PUBLISHED_VOLUME))
    limit = 0 if small else TIMING_SECONDS
    with torch.inference_mode():
        theirs = median_seconds(lambda: published(volume.to(device)).cpu(), limit)
    ours = median_seconds(lambda: model.convert(normalise(mr)), limit)
    with_maps = median_seconds(lambda: model.convert(normalise(mr), uncertainty=True), limit)
    print(
        f"A head of {mr.shape} voxels on {model.hardware}: {ours:.3f} s, or {with_maps:.3f} s with "
        f"the uncertainty. The published network in float32: {theirs:.3f} s, {theirs / ours:.1f} "
        "times as long"
    )


class TimeIsUp(Exception):
    pass


def time_training(case, folder, device, batch, workers, seconds):
    """Run the real trainer for a while, and count the steps of the second half."""
    times = []

    def on_step(status):
        times.append(time.perf_counter())
        if len(times) > 4 and times[-1] > times[0] + seconds:
            raise TimeIsUp

    options = Options(steps=10**6, start_from=SHIPPED_MODEL, batch=batch, checkpoint_steps=10**6)
    try:
        train([case], folder, options, on_step, workers=workers)
    except TimeIsUp:
        later = times[len(times) // 2 :]
        rate = batch * (len(later) - 1) / (later[-1] - later[0])
        fed_by = "the default" if workers is None else workers
        print(f"Training on {device}, batch {batch}, {fed_by} workers: {rate:.0f} samples a second")


def main(small):
    device = best_device()
    name = torch.cuda.get_device_name() if device.type == "cuda" else "No GPU, so all is on the CPU"
    print(f"{name}; torch {torch.__version__}, {torch.get_num_threads()} CPU threads")
    mr, case = simulated_case(small)
    torch.manual_seed(0)
    paper = PaperOptions(patch=(32, 32, 32), levels=3, features=8) if small else PaperOptions()
    published = PaperNet(paper.widths, paper.patch, (1, 1, 1)).eval()
    with tempfile.TemporaryDirectory() as scratch:
        paper_file, cases_file = Path(scratch, "published"), Path(scratch, "cases")
        save_model(published, paper_file, {"sequences": ["T1"]})
        one_tile = mr[-paper.patch[0] :, : paper.patch[1], : paper.patch[2]].copy()
        results = [
            agrees("default", SHIPPED_MODEL, mr, device),
            agrees("published", paper_file, one_tile, device),
        ]
        time_whole_head(mr, published, device, small)

        middle = slice(None), slice(32, 33)
        parts = (array[middle] for array in (case.ct, case.mask, case.brain))
        validation = Case("val", "simulated", *parts, [("T1", case.scans[0][1][middle])])
        write_cases(cases_file, [case, validation])
        settings = [(8, 0), (8, None), (64, None)] if device.type == "cuda" else [(8, 0), (8, 1)]
        for number, (batch, workers) in enumerate(settings):
            seconds = 0 if small else TRAINING_SECONDS
            time_training(cases_file, Path(scratch, str(number)), device, batch, workers, seconds)
    return all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only try the script, on tiny inputs")
    sys.exit(0 if main(parser.parse_args().small) else 1)
