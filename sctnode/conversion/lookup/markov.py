"""A Markov random field, in which neighbours tend to agree: a Potts model, by mean field."""

import torch
from torch import Tensor

from sctnode.conversion.lookup.atlas import Tissue
from sctnode.conversion.network.hardware import for_each

COUPLING = 2.0  # The log-odds of a tissue rise by this much if all neighbours have it.
ROUNDS = 4
SLAB = 24  # This many slices are labelled at a time, to spare memory.


def likeliest_tissues(evidence: Tensor) -> Tensor:
    """Label each voxel, given each tissue's odds at each voxel alone as [tissue, z, y, x]."""
    labels = torch.full(evidence.shape[1:], Tissue.AIR, dtype=torch.uint8)
    is_open = evidence[: Tissue.AIR].amax(dim=0) > 0  # Air that is certain stays air.

    def label_slab(start: int) -> None:
        below = min(start, ROUNDS)  # A belief travels one voxel in each round.
        slab = slice(start - below, start + SLAB + ROUNDS)
        if not is_open[slab].any():
            return
        rows, columns = (_around(is_open[slab].any(dim=(0, other))) for other in (2, 1))
        belief = _beliefs(evidence[:, slab, rows, columns])[:, below : below + SLAB]
        labels[start : start + SLAB, rows, columns] = belief.max(dim=0).indices

    for_each(label_slab, range(0, len(labels), SLAB), labels.device)
    return labels


def _around(marked: Tensor) -> slice:
    first, last = marked.nonzero()[[0, -1], 0].tolist()
    return slice(max(first - 1, 0), last + 2)


def _beliefs(evidence: Tensor) -> Tensor:
    belief = evidence / evidence.sum(dim=0)
    votes = torch.empty_like(belief)
    axes = [axis for axis in (1, 2, 3) if belief.shape[axis] > 1]
    for _ in range(ROUNDS):
        votes.zero_()
        for axis in axes:
            inner = belief.shape[axis] - 1
            votes.narrow(axis, 1, inner).add_(belief.narrow(axis, 0, inner))
            votes.narrow(axis, 0, inner).add_(belief.narrow(axis, 1, inner))
        torch.mul(votes.mul_(COUPLING / (2 * len(axes))).exp_(), evidence, out=belief)
        belief /= belief.sum(dim=0)
    return belief
