"""The timings of `prepare` and `train`: `python benchmarks/training_speed.py DATA`."""

import sys
import tempfile
from pathlib import Path

from speed import cold_run


def timed(name, *arguments):
    print("{}: {:.0f} s, {:.1f} GB".format(name, *cold_run(*arguments)), flush=True)


def main(data, scratch):
    for patients in 2, 20:
        (site := scratch / f"site-{patients}").mkdir()
        for number in range(patients):
            (site / str(number)).symlink_to(data / "paired-volume")
        timed(f"prepare, {patients} patients", "prepare", site, scratch / f"pairs-{patients}")
    for patients in 2, 20:
        paths = scratch / f"pairs-{patients}", scratch / f"run-{patients}"
        timed(f"200 steps, {patients} patients", "train", *paths, "--fine-tune", "--steps", 200)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).absolute(), Path(folder))
