"""The timings in docs/performance.md: `python benchmarks/speed.py DATA`, on a quiet machine."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pydicom
import SimpleITK as sitk

import sctnode
from sctnode.config.settings import SiteSettings
from sctnode.conversion.inspection import inspect
from sctnode.conversion.pipeline import Pipeline
from sctnode.conversion.rays import cranium_centre_mm
from sctnode.evaluation.pair import in_hu
from sctnode.training.demo_head import simulated_head, write_mr_series

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from clinic import Clinic
from proton_plans import write_plan

RUNS = 3


def report(name, runs):
    print(f"  {name}: {statistics.median(runs):.2f} s ({min(runs):.2f} to {max(runs):.2f})")


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def cold_run(*arguments):
    """A command's seconds and GB. GNU time gives the child's own peak memory."""
    command = ["time", "-f", "%e %M", sys.executable, "-m", "sctnode", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    elapsed, kilobytes = map(float, result.stderr.split()[-2:])
    return elapsed, kilobytes / 2**20


def time_command(*arguments, output=None):
    runs = []
    for _ in range(RUNS):
        runs.append(cold_run(*arguments))
        if output:
            shutil.rmtree(output)
    report(f"sctnode {arguments[0]}, {runs[-1][1]:.2f} GB", [run[0] for run in runs])


def time_node(study, scratch):
    stages = []
    for _ in range(RUNS):
        with Clinic(Path(tempfile.mkdtemp(dir=scratch))) as clinic:
            clinic.start_tps()
            clinic.start_node(quiet_seconds=1)
            receive = seconds(clinic.push, "-R", study)
            stages.append((receive, seconds(clinic.wait_for, "delivered") - 1))
    report("node, receiving", [stage[0] for stage in stages])
    report("node, from the end of the quiet time to delivery", [stage[1] for stage in stages])
    return clinic


def many_files(scratch, source, name, **attributes):
    """5,000 real files under new UIDs."""
    (folder := scratch / name).mkdir()
    images = [pydicom.dcmread(path) for path in sorted(source.iterdir())]
    for number in range(5000):
        image, series = images[number % len(images)], number // len(images)
        if series:
            image.update(attributes)
        image.SeriesInstanceUID, image.SOPInstanceUID = f"2.25.{series}", f"2.25.1.{number}"
        image.SeriesNumber = series + 1
        image.save_as(folder / str(number))
    return folder


def time_evaluation(data, scratch):
    for name in "head-phantom", "ramp-two-fields":
        shutil.unpack_archive(data / "rt" / f"{name}.tar.xz", scratch)
    pair, phantom = data / "paired-volume", scratch / "head-phantom"
    mr = sitk.ReadImage(pair / "mr.nii.gz")
    sitk.WriteImage(Pipeline(SiteSettings()).generate(mr).ct, sct := scratch / "sct.nii")
    print("A real head, 1 mm")
    time_command("evaluate", pair / "ct.nii.gz", sct)
    print("the same with 10,000 spots")
    spots = [(x, y) for x in range(-50, 50, 4) for y in range(-40, 40, 4)]
    centre_mm = cranium_centre_mm(in_hu(sitk.ReadImage(pair / "ct.nii.gz"), "the CT"), -400)
    layers = [(energy, spots) for energy in range(80, 140, 3)]
    plan = write_plan(scratch / "plan", layers, "HFS", centre_mm, gantry=70)
    time_command("evaluate", pair / "ct.nii.gz", sct, "--plan", plan)
    print("The head phantom against itself, 512 x 512 x 177 DICOM")
    time_command("evaluate", phantom, phantom)


def main(data, scratch):
    for name in "philips-t1", "xa-enhanced-t1":
        shutil.unpack_archive(data / "mr" / f"{name}.tar.xz", scratch)
    head = simulated_head()
    spacing_mm = (0.5, 0.5, 0.56)
    large = sitk.Resample(
        head,
        (512, 512, 400),
        outputOrigin=(-128, -128, head.GetOrigin()[2]),
        outputSpacing=spacing_mm,
    )
    write_mr_series(large, scratch / "512x512x400")
    for study in sorted(scratch.iterdir()):
        print(study.name)
        mr = inspect([study]).scans[0].read_image()
        sctnode.synthesize(mr)  # loads the model
        report("synthesize", [seconds(sctnode.synthesize, mr) for _ in range(RUNS)])
        with_doubt = sctnode.synthesize_with_uncertainty
        report("with uncertainty", [seconds(with_doubt, mr) for _ in range(RUNS)])
        time_command("inspect", study)
        time_command("convert", study, scratch / "ct", output=scratch / "ct")
        clinic = time_node(study, scratch)
    source = scratch / "philips-t1"
    for name, attributes in ("a T1 and fMRI", {"ScanningSequence": "EP"}), ("30 T1 scans", {}):
        print(f"5,000 files: {name}")
        time_command("inspect", many_files(scratch, source, name, **attributes))
    time_evaluation(data, scratch)
    print(f"on {os.cpu_count()} cores")
    time_command("--help")
    time_command("jobs", "--config", clinic.config)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
