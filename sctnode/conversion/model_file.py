"""A trained model on disk: safetensors weights, with their description in its metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from sctnode.config.errors import SctError
from sctnode.conversion.network import SliceNet

FORMAT_VERSION = 1
SHIPPED_MODEL = Path(__file__).parent / "models" / "head.safetensors"


def save_model(network: SliceNet, path: Path, training: dict[str, Any]) -> None:
    weights = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    description = {"format_version": FORMAT_VERSION, "widths": network.widths, "training": training}
    save_file(weights, path, metadata={"sctnode": json.dumps(description)})


def load_model(path: Path) -> tuple[SliceNet, str]:
    """Return the network and the SHA-256 of its file."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["sctnode"])
        if (version := description["format_version"]) != FORMAT_VERSION:
            raise SctError(f"model {path} has format {version}; expected {FORMAT_VERSION}")
        network = SliceNet(description["widths"])
        network.load_state_dict(load_file(path))
    except (OSError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise SctError(f"{path} is not a readable sctnode model: {error!r}") from error
    return network.eval(), hashlib.sha256(path.read_bytes()).hexdigest()
