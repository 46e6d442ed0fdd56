"""All that a run needs to go on exactly where it stopped."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sctnode.config.errors import SettingsError
from sctnode.conversion.tensor_file import read_tensors, write_tensors

FORMAT_VERSION = 1
History = list[dict[str, Any]]  # one entry for each checkpoint


class Checkpoint:
    """`run` describes the options and the data. Only the same run may resume."""

    def __init__(
        self, path: Path, run: dict[str, Any], networks: nn.Module, optimisers: Sequence[Optimizer]
    ) -> None:
        self.path, self.run, self.networks, self.optimisers = path, run, networks, optimisers

    def save(self, history: History) -> None:
        tensors = {f"networks/{name}": value for name, value in self.networks.state_dict().items()}
        for number, optimiser in enumerate(self.optimisers):
            for parameter, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{number}/{parameter}.{name}": value for name, value in state.items()}
        description = {"format_version": FORMAT_VERSION, "run": self.run, "history": history}
        write_tensors(self.path, "checkpoint", tensors, description)

    def restore(self) -> History:
        if not self.path.exists():
            return []
        tensors, description = read_tensors(self.path, "checkpoint", FORMAT_VERSION)
        if changed := [key for key, value in self.run.items() if description["run"][key] != value]:
            raise SettingsError(
                f"{self.path.parent} holds a run with other {', '.join(changed)}; "
                "repeat its command to resume it, or name a new folder"
            )
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            part, name = key.split("/")
            parts[part][name] = tensor.clone()
        self.networks.load_state_dict(parts["networks"])
        for number, optimiser in enumerate(self.optimisers):
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, tensor in parts[str(number)].items():
                parameter, name = key.split(".")
                state[int(parameter)][name] = tensor
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return list(description["history"])
