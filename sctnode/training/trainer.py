"""The training loop. It imports no imaging library, so it runs on a bare GPU box."""

import logging
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from sctnode.conversion.model_file import save_model
from sctnode.conversion.network import SliceNet, best_device, has_fast_bfloat16
from sctnode.evaluation.image_error import ImageError, image_error
from sctnode.training.augmentation import Slice, augment

log = logging.getLogger(__name__)

BATCH = ("train",) * 7 + ("simulated",)
PEAK_RATE = 2e-3
WARM_UP_STEPS = 100
AVERAGE_DECAY = 0.98  # every ten steps
CHECKPOINT_STEPS = 1000
CLASS_EDGES_HU = (-500.0, 250.0)  # air | soft tissue | bone


def _slice(data: dict[str, Tensor], group: str, index: int) -> Slice:
    mr, ct, mask, brain = (data[f"{group}.{name}"][index].float() for name in Slice._fields[:4])
    return Slice(mr, ct, mask, brain, int(data[f"{group}.plane"][index]))


def _batch(data: dict[str, Tensor], rng: np.random.Generator) -> Tensor:
    picks = [(group, int(rng.integers(len(data[f"{group}.mr"])))) for group in BATCH]
    return torch.stack([augment(_slice(data, *pick), rng) for pick in picks])


def _loss(sct_hu: Tensor, logits: Tensor, ct_hu: Tensor, weight: Tensor) -> Tensor:
    classes = torch.bucketize(ct_hu[:, 0].contiguous(), ct_hu.new_tensor(CLASS_EDGES_HU))
    entropy = functional.cross_entropy(logits, classes, reduction="none")[:, None]
    return (weight * ((sct_hu - ct_hu).abs() / 1000 + 0.15 * entropy)).mean()


@torch.no_grad()
def _validate(network: SliceNet, data: dict[str, Tensor], device: torch.device) -> ImageError:
    errors = []
    for index in range(len(data["val.mr"])):
        case = _slice(data, "val", index)
        sct_hu = network.eval()(case.mr[None, None].to(device))[0][0, 0].cpu()
        errors.append(image_error(case.ct.numpy(), sct_hu.numpy(), case.mask.numpy()))
    return ImageError(*np.mean(errors, axis=0).tolist())


class _Optimiser:
    """Muon for the inner convolutions, which it fits in fewer steps, and AdamW for the rest."""

    def __init__(self, network: SliceNet) -> None:
        inner = [p for p in network.parameters() if p.ndim == 4 and min(p.shape[:2]) > 1]
        self.kernels = [p for p in inner if p is not network.head.weight]
        self.matrices = [self._as_matrix(kernel.detach()) for kernel in self.kernels]
        rest = [p for p in network.parameters() if all(p is not k for k in self.kernels)]
        self.parts = [
            torch.optim.Muon(self.matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, weight_decay=0.0),
        ]

    @staticmethod
    def _as_matrix(kernel: Tensor) -> Tensor:
        """Muon takes matrices. A channels-last kernel is one already, so this shares memory."""
        return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)

    def step(self, rate: float) -> None:
        for kernel, matrix in zip(self.kernels, self.matrices, strict=True):
            assert kernel.grad is not None
            matrix.grad = self._as_matrix(kernel.grad)
        for part in self.parts:
            part.param_groups[0]["lr"] = rate
            part.step()


def train(training_file: Path, model_path: Path, steps: int, seed: int = 0) -> ImageError:
    """Train from scratch. `model_path` holds the averaged weights of the latest checkpoint."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    data, device = load_file(training_file), best_device()
    network = SliceNet().channels_last().to(device)
    average = AveragedModel(
        network, multi_avg_fn=get_ema_multi_avg_fn(AVERAGE_DECAY), use_buffers=True
    )
    optimiser = _Optimiser(network)
    started = time.monotonic()
    for step in range(1, steps + 1):
        mr, ct_hu, weight = _batch(data, rng).to(device).split(1, dim=1)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            sct_hu, logits = network(mr)
        network.zero_grad()
        torch.autograd.backward(_loss(sct_hu, logits, ct_hu, weight))
        optimiser.step(PEAK_RATE * min(step / WARM_UP_STEPS, 1, 1.5 * (1 - (step - 1) / steps)))
        if step % 10 == 0 or step == steps:
            average.update_parameters(network)
        if step % CHECKPOINT_STEPS == 0 or step == steps:
            assert isinstance(average.module, SliceNet)
            error = _validate(average.module, data, device)
            save_model(average.module, model_path, {"steps": step, "seed": seed, **error._asdict()})
            minutes = (time.monotonic() - started) / 60
            log.info("step %d/%d, %.0f min: body %.1f, bone %.1f HU", step, steps, minutes, *error)
    return error
