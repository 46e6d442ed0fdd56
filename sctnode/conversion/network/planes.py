"""Running the 2D network over a volume: the slices of three planes, which then vote."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sctnode.conversion.network.hardware import for_each
from sctnode.conversion.network.slice_network import SliceNet
from sctnode.imaging.intensity import AIR_HU, POOL_MM, SIGNAL_THRESHOLD

AXIAL, CORONAL, SAGITTAL = range(3)  # the axis of [z, y, x] that each plane's slices stack along
MARGIN_MM = 8
SLICES_PER_WINDOW = 6
CPU_BATCH, GPU_BATCH = 6, 64  # Six slices fit a CPU's cache.
SLAB_VIEWS = 4
SURGERY_ERROR_HU = 400  # This is the least error to expect where surgery is certain.


class Vote(NamedTuple):
    """What the slices of one plane say about a volume."""

    hu: Tensor  # [HU] or [HU, its uncertainty], each [z, y, x]
    surgery: Tensor | None  # the probabilities of [a gap, an implant], at half the resolution


class Window(NamedTuple):
    """The part of one slice that the network sees."""

    number: int
    rows: slice
    columns: slice


def predict_planes(
    network: SliceNet,
    volume: Tensor,
    slab_plane: int | None = None,
    uncertainty: bool = False,
    batch: int | None = None,
) -> list[Tensor]:
    """Convert a [z, y, x] volume at 1 mm.

    Parameters
    ----------
    network
        The network, on the volume's device.
    volume
        The normalised MR.
    slab_plane
        The one plane to use, if the volume is too thin for three.
    uncertainty
        Whether to return more than the HU.
    batch
        How many slices to convert at once. It affects only the speed.

    Returns
    -------
    list of Tensor
        The HU. With `uncertainty`, the error to expect follows, and then the probabilities of a
        gap in the skull and of an implant, if the network marks surgery.
    """
    batch = batch or (GPU_BATCH if volume.is_cuda else CPU_BATCH)
    if slab_plane is None:
        votes = [_plane_vote(network, volume, plane, uncertainty, batch) for plane in range(3)]
        results = _vote_of_planes([vote.hu for vote in votes], volume.shape)
    else:
        views = range(SLAB_VIEWS)
        votes = [_slab_vote(network, volume, slab_plane, uncertainty, batch, n) for n in views]
        of_views = [vote.hu for vote in votes]
        results = _with_uncertainty(torch.stack(of_views)[:, 0].mean(dim=0), of_views)
    marks = [vote.surgery for vote in votes if vote.surgery is not None]
    if not marks:
        return results
    del votes
    hu, uncertainty_hu = results
    scale = [1 if axis == slab_plane else 2 for axis in range(3)]
    enlarged = functional.interpolate(torch.stack(marks).mean(dim=0)[None], scale_factor=scale)
    gap, implant = enlarged[0, :, : hu.shape[0], : hu.shape[1], : hu.shape[2]]
    least_error_hu = gap.maximum(implant).mul_(SURGERY_ERROR_HU)
    return [hu, uncertainty_hu.clamp_(min=least_error_hu), gap, implant]


def _vote_of_planes(even_slices: list[Tensor], shape: torch.Size) -> list[Tensor]:
    """The median lets the two planes that cross the skull outvote one that grazes it."""
    axial, coronal, sagittal = even_slices
    results = axial.new_empty(len(axial), *shape)
    # On a CPU, a few slices at a time stay in the cache.
    step = shape[0] if axial.is_cuda else 8

    def vote_on(first: int) -> None:
        part = results[:, first : first + step]
        end = first + part.shape[1]
        votes = [
            _with_odd_slices(axial[:, first // 2 : end // 2 + 1], AXIAL, part.shape),
            _with_odd_slices(coronal[:, first:end], CORONAL, part.shape),
            _with_odd_slices(sagittal[:, first:end], SAGITTAL, part.shape),
        ]
        a, b, c = (vote[0] for vote in votes)
        median = c.clamp(torch.minimum(a, b), torch.maximum(a, b))
        for result, values in zip(part, _with_uncertainty(median, votes), strict=True):
            result.copy_(values)

    for_each(vote_on, range(0, shape[0], step), axial.device)
    return list(results)


def _with_odd_slices(even: Tensor, plane: int, shape: torch.Size) -> Tensor:
    """Interpolate [channel, z, y, x] between its even slices. A last odd one repeats."""
    volume = even.new_empty(shape)
    slices, even = volume.movedim(plane + 1, 0), even.movedim(plane + 1, 0)
    slices[-1] = even[-1]
    slices[::2] = even[: (len(slices) + 1) // 2]
    torch.lerp(even[:-1], even[1:], 0.5, out=slices[1 : 2 * len(even) - 1 : 2])
    return volume


def _with_uncertainty(hu: Tensor, votes: list[Tensor]) -> list[Tensor]:
    """Each vote adds the error that it expects of itself, and its distance from the result."""
    if len(votes[0]) == 1:
        return [hu]
    errors_hu = [expected_hu.hypot(voted_hu - hu) for voted_hu, expected_hu in votes]
    return [hu, torch.stack(errors_hu).mean(dim=0)]


def _sweep(network: SliceNet, slices: Tensor, uncertainty: bool, batch: int) -> Vote:
    """Run the network on [slice, row, column]. Whatever has no signal nearby is air."""
    count, rows, columns = slices.shape
    hu = torch.zeros(2 if uncertainty else 1, count, rows, columns, device=slices.device)
    hu[0] = AIR_HU
    surgery = None
    if uncertainty and network.surgery_head is not None:
        surgery = hu.new_zeros(2, count, (rows + 1) // 2, (columns + 1) // 2)

    def convert(windows: list[Window]) -> None:
        output = network(torch.stack([slices[*window] for window in windows])[:, None], uncertainty)
        for sample, window in enumerate(windows):
            hu[0, *window] = output.hu[sample, 0]
            if output.uncertainty_hu is not None:
                hu[1, *window] = output.uncertainty_hu[sample, 0]
            if surgery is not None and output.surgery_logits is not None:
                marks = output.surgery_logits[sample].sigmoid()
                surgery[:, window.number, _halved(window.rows), _halved(window.columns)] = marks

    for_each(convert, _batches(slices, batch), slices.device)
    return Vote(hu, surgery)


def _halved(span: slice) -> slice:
    return slice(span.start // 2, (span.stop + 1) // 2)


def _batches(slices: Tensor, batch: int) -> Iterator[list[Window]]:
    """Group the windows of one size. A slice's window never depends on the size of the batch."""
    signal = (
        functional.avg_pool2d(slices.float(), POOL_MM, ceil_mode=True) > SIGNAL_THRESHOLD
    ).cpu()
    by_size: dict[tuple[int, int], list[Window]] = defaultdict(list)
    for numbers in torch.arange(len(slices)).split(SLICES_PER_WINDOW):
        if (shared := signal[numbers].any(dim=0)).any():
            rows = _span(shared.any(dim=1), slices.shape[1])
            columns = _span(shared.any(dim=0), slices.shape[2])
            size = rows.stop - rows.start, columns.stop - columns.start
            by_size[size] += [Window(number, rows, columns) for number in numbers.tolist()]
    for windows in by_size.values():
        for start in range(0, len(windows), batch):
            yield windows[start : start + batch]


def _span(signal: Tensor, length: int) -> slice:
    """Return the pixels that hold a line of pooled signal, with a margin."""
    first, last = (POOL_MM * signal.nonzero()[[0, -1], 0]).tolist()
    start = max(first - MARGIN_MM, 0)
    # A CPU's convolutions are compiled for each size, so there should be few different ones.
    size = 16 * math.ceil((last + POOL_MM + MARGIN_MM - start) / 16)
    return slice(start, min(start + size, length))


def _plane_vote(
    network: SliceNet, volume: Tensor, plane: int, uncertainty: bool, batch: int
) -> Vote:
    """Every second slice is enough, because the other planes see what lies between two."""
    hu, surgery = _sweep(network, volume.movedim(plane, 0)[::2].contiguous(), uncertainty, batch)
    return Vote(
        hu.movedim(1, plane + 1), None if surgery is None else surgery.movedim(1, plane + 1)
    )


def _slab_vote(
    network: SliceNet, slab: Tensor, plane: int, uncertainty: bool, batch: int, view: int
) -> Vote:
    """A slab has one plane, so its votes come from mirroring left and right, and from shifts."""
    mirror = [-1] if view % 2 else []
    z, y, x = (0 if axis == plane else view for axis in range(3))
    moved = functional.pad(slab.flip(mirror), (x, 0, y, 0, z, 0))
    hu, surgery = _sweep(network, moved.movedim(plane, 0), uncertainty, batch)
    hu = hu.movedim(1, plane + 1)[:, z:, y:, x:].flip(mirror)
    # The marks of surgery are too coarse to be shifted back, so the unmoved view alone gives them.
    return Vote(hu, None if surgery is None or view else surgery.movedim(1, plane + 1))
