"""Safetensors files with a versioned description: models, training files and checkpoints."""

import json
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from sctnode.config.errors import SctError
from sctnode.dicom_io.staging import staged

Kind = Literal["model", "training file", "checkpoint"]
_METADATA_KEYS = {
    "model": "sctnode",
    "training file": "sctnode.pairs",
    "checkpoint": "sctnode.checkpoint",
}


def write_tensors(
    path: Path, kind: Kind, tensors: dict[str, Tensor], description: dict[str, Any]
) -> None:
    packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with staged(path) as draft:
        save_file(packed, draft, metadata={_METADATA_KEYS[kind]: json.dumps(description)})


def read_tensors(
    path: Path, kind: Kind, newest_version: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are mapped from the disk, so the file may be larger than memory."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[_METADATA_KEYS[kind]])
        if not 1 <= (version := description["format_version"]) <= newest_version:
            raise SctError(f"{kind} {path} has format {version}; expected up to {newest_version}")
        return load_file(path), description
    except KeyError as error:
        raise SctError(f"{path} is not an sctnode {kind}") from error
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise SctError(f"{path} is not a readable {kind}: {error}") from error
