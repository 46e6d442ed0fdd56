"""Rebuild the shipped model: `python -m sctnode.training DATA WORK_FOLDER`."""

import argparse
import logging
from pathlib import Path

from sctnode.training.trainer import train

SHIPPED_STEPS = 45_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds paired-slices and label-maps")
    parser.add_argument("work", type=Path, help="gets pairs.safetensors and head.safetensors")
    parser.add_argument("--steps", type=int, default=SHIPPED_STEPS)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    training_file = arguments.work / "pairs.safetensors"
    if not training_file.exists():
        from sctnode.training.pairs import write_training_file  # needs SimpleITK

        arguments.work.mkdir(parents=True, exist_ok=True)
        write_training_file(arguments.data, training_file)
    train(training_file, arguments.work / "head.safetensors", arguments.steps)


if __name__ == "__main__":
    main()
