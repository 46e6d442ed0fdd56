"""A library's tables for a physicist to read: two pictures, and the T1 tables as CSV."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sctnode.conversion.lookup.atlas import Region, Tissue
from sctnode.conversion.lookup.tables import BIN_UNITS, NO_T2, T1_BINS, T2_BINS
from sctnode.training.lookup.binning import Tables

T1_UNITS = BIN_UNITS * (np.arange(T1_BINS) + 0.5)
WINDOWS_HU = dict.fromkeys(Tissue, (-150, 350)) | {
    Tissue.BONE: (-200, 1500),
    Tissue.SKIN: (-500, 500),
    Tissue.AIR: (-1100, 0),
}


def _name(member: Tissue | Region) -> str:
    return member.name.lower().replace("_", " ")


def _panels(title: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(20, 10.5))
    panels = figure.subplots(len(Tissue), len(Region), sharex=True, sharey="row")
    figure.subplots_adjust(0.06, 0.06, 0.96, 0.92, 0.08, 0.12)
    figure.suptitle(title)
    panels[0, 0].set_xticks([0, 1500, 3000])
    figure.supxlabel("T1, with white matter at 1500")
    figure.supylabel(y_label, x=0.005)
    for tissue, region in itertools.product(Tissue, Region):
        panels[tissue, 0].set_ylabel(_name(tissue))
        panels[0, region].set_title(_name(region), size=10)
    return figure, panels


def save_tables(tables: Tables, folder: Path) -> None:
    alone, curves = _panels("The tables for T1 alone, and the voxels that each is from", "HU")
    both, maps = _panels("The tables for T1 with T2", "T2, with white matter at 300")
    extent = 0, BIN_UNITS * T1_BINS, 0, BIN_UNITS * T2_BINS
    cells = list(itertools.product(Tissue, Region))
    for (tissue, region), origin in zip(cells, tables.origins, strict=True):
        table, window = tables.hu[tissue, region], WINDOWS_HU[tissue]
        curves[tissue, region].plot(T1_UNITS, table[:, NO_T2], linewidth=1)
        curves[tissue, region].set_ylim(window)
        picture = maps[tissue, region].imshow(
            table[:, :NO_T2].T, origin="lower", extent=extent, aspect="auto", clim=window
        )
        for panels, key, colour in (curves, "t1", "black"), (maps, "t2", "white"):
            panel = panels[tissue, region]
            panel.text(0.04, 0.88, origin[key], size=8, color=colour, transform=panel.transAxes)
        if region == len(Region) - 1:
            both.colorbar(picture, ax=maps[tissue], label="HU", fraction=0.03, pad=0.005)
    alone.savefig(folder / "tables-t1.png", dpi=80)
    both.savefig(folder / "tables-t1-t2.png", dpi=80)
    columns = np.column_stack([T1_UNITS, *tables.hu[..., NO_T2].reshape(-1, T1_BINS)])
    heading = ",".join(["T1", *(f"{_name(tissue)} in {_name(region)}" for tissue, region in cells)])
    np.savetxt(folder / "tables-t1.csv", columns, "%d", ",", header=heading, comments="")
