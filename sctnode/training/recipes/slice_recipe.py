"""How the default network is trained: its mix of data, its loss and its optimisers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from torch.optim import AdamW, Muon, Optimizer

from sctnode.conversion.network.hardware import ProductsInFloat32, has_fast_bfloat16
from sctnode.conversion.network.slice_network import SliceNet, SliceOutput
from sctnode.training.augmentation.sampling import random_crop
from sctnode.training.data.cases import Pair, Truth
from sctnode.training.data.gaps import real_gap
from sctnode.training.options import Options

BATCH = 8
SHARES: dict[Truth, float] = {
    "real": 0.69,
    "simulated": 0.07,
    "painted": 0.1,
    "model-labelled": 0.14,
}
GAP_ODDS = 3  # A slice with a real gap in the skull is drawn this many times as often as another.
PEAK_RATE, FINE_TUNING_RATE = 2e-3, 3e-4
WARM_UP_STEPS = 100
OBJECTIVE = "L1 and tissue class"
CLASS_EDGES_HU = (-500.0, 250.0)  # air | soft tissue | bone
BONE_WEIGHT, GAP_WEIGHT, LOCAL_MEAN_WEIGHT, SURGERY_WEIGHT = 2.0, 3.5, 0.5, 0.6


class SliceRecipe:
    """Muon fits the inner convolutions in fewer steps than AdamW, which takes the rest."""

    prepares_on_device = False

    def __init__(self, network: SliceNet, options: Options) -> None:
        self.network, self.options = network.channels_last(), options
        self.peak_rate = options.peak_rate or (
            FINE_TUNING_RATE if options.start_from else PEAK_RATE
        )
        self.average_decay = max(1 - 200 / options.total_steps, 0)  # over a twentieth of the run
        self.description: dict[str, Any] = {"peak_rate": self.peak_rate, "objective": OBJECTIVE}
        inner = [p for p in network.parameters() if p.ndim == 4 and min(p.shape[:2]) > 1]
        self._kernels = [p for p in inner if p is not network.head.weight]
        self._matrices = [_as_matrix(kernel.detach()) for kernel in self._kernels]
        rest = [p for p in network.parameters() if all(p is not k for k in self._kernels)]
        self.optimisers: Sequence[Optimizer] = [
            Muon(self._matrices, weight_decay=0.1, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
            AdamW(rest, weight_decay=0.0),
        ]

    def batch(self, pairs: list[Pair], rng: Generator) -> Tensor:
        counts = Counter(pair.case.truth for pair in pairs)
        odds = np.array([SHARES[pair.case.truth] / counts[pair.case.truth] for pair in pairs])
        odds *= [1 if real_gap(pair.case) is None else GAP_ODDS for pair in pairs]
        picks = rng.choice(len(pairs), self.options.batch or BATCH, p=odds / odds.sum())
        return torch.stack([random_crop(pairs[pick], rng).channels() for pick in picks])

    def loss(self, output: SliceOutput, truth: Tensor) -> Tensor:
        assert output.logits is not None and output.uncertainty_hu is not None
        ct_hu, known, gap, implant = truth.split(1, dim=1)
        classes = torch.bucketize(ct_hu[:, 0].contiguous(), ct_hu.new_tensor(CLASS_EDGES_HU))
        entropy = functional.cross_entropy(output.logits, classes, reduction="none")[:, None]
        difference_hu = output.hu - ct_hu
        error_hu = difference_hu.abs()
        # Plain L1 erases a thin bone wherever its place is uncertain, and it overlooks the few
        # pixels of a gap.
        emphasis = torch.where(classes[:, None] == 2, BONE_WEIGHT, 1 + (GAP_WEIGHT - 1) * gap)
        # This is the likelihood of a Laplace distribution. It is best when the uncertainty equals
        # the mean absolute error.
        likelihood = (error_hu.detach() + 2) / output.uncertainty_hu + output.uncertainty_hu.log()
        loss: Tensor = (
            known * (emphasis * (error_hu / 1000 + 0.15 * entropy) + 0.02 * likelihood)
        ).mean()
        # A proton's range depends on the sum along its path. This term keeps that sum right where
        # the exact place of a bone cannot be told.
        local_mean_hu = functional.avg_pool2d(functional.avg_pool2d(known * difference_hu, 4), 3, 1)
        loss = loss + LOCAL_MEAN_WEIGHT * local_mean_hu.abs().mean() / 1000
        if output.surgery_logits is None:
            return loss
        marks = functional.avg_pool2d(torch.cat([gap, implant], dim=1), 2)
        return loss + SURGERY_WEIGHT * functional.binary_cross_entropy_with_logits(
            output.surgery_logits, marks, known[..., ::2, ::2], pos_weight=marks.new_tensor(3)
        )

    def step(self, step: int) -> None:
        for kernel, matrix in zip(self._kernels, self._matrices, strict=True):
            assert kernel.grad is not None
            matrix.grad = _as_matrix(kernel.grad)
        steps = self.options.total_steps
        rising, falling = step / min(WARM_UP_STEPS, steps / 10), 1.5 * (1 - (step - 1) / steps)
        # Muon computes in bfloat16, whatever the hardware.
        with nullcontext() if has_fast_bfloat16(matrix.device) else ProductsInFloat32():
            for optimiser in self.optimisers:
                optimiser.param_groups[0]["lr"] = self.peak_rate * min(rising, 1, falling)
                optimiser.step()


def _as_matrix(kernel: Tensor) -> Tensor:
    """Muon takes matrices. A channels-last kernel is one already, so this shares memory."""
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
