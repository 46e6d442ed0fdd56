"""The commands that check a synthetic CT against the patient's own CT."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sctnode.cli import evaluation_output, output
from sctnode.cli.decisions import open_queue
from sctnode.cli.evaluation import (
    DifferentPatients,
    RangeShifters,
    require_one_patient,
    shifters_mm,
    with_curve,
)
from sctnode.cli.options import (
    DEFAULT_CONFIG,
    AsJson,
    Calibration,
    Config,
    SiteConfig,
    describe_settings,
    person,
    site_settings,
)
from sctnode.config.errors import SettingsError, one_line
from sctnode.config.names import PAIR_WITHIN_DAYS

if TYPE_CHECKING:
    from sctnode.comparison.ct_series import ImageSeries

commands = typer.Typer()


@commands.command()
def verify(
    sct: Annotated[
        Path, typer.Argument(help="The synthetic CT: a DICOM folder, a volume or a job's number.")
    ],
    ct: Annotated[Path, typer.Argument(help="The patient's CT or cone-beam CT.")],
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An RT Ion Plan on the synthetic CT.")
    ] = None,
    range_shifter_mm: RangeShifters = None,
    cone_beam: Annotated[
        bool, typer.Option("--cone-beam", help="It is a cone-beam CT, though it does not say so.")
    ] = False,
    different_patients: DifferentPatients = False,
    calibration: Calibration = None,
    config: SiteConfig = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A new folder for the printable page.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a synthetic CT against the patient's own CT or cone-beam CT."""
    if range_shifter_mm and not plan:
        raise SettingsError("--range-shifter-mm needs --plan")
    if report:
        output.require_unused(report)
    site = with_curve(site_settings(config), calibration)
    with output.heavy_work("Verifying", needs_mb=500):
        from sctnode.comparison.ct_series import find_ct
        from sctnode.comparison.verification.verify import Request, header_mismatch, verify_series
        from sctnode.dicom_io.rt.plan import read_plan
        from sctnode.dicom_io.staging import staged
        from sctnode.physics.calibration import load_curve

        is_job = re.fullmatch(r"[0-9]{1,15}", str(sct)) and not sct.exists()
        synthetic = _ct_of_job(int(str(sct)), config or DEFAULT_CONFIG) if is_job else find_ct(sct)
        real = find_ct(ct)
        thicknesses_mm = site.verification.range_shifters_mm | shifters_mm(range_shifter_mm)
        request = Request(
            site,
            load_curve(site.ct.calibration),
            read_plan(plan, thicknesses_mm) if plan else None,
            cone_beam,
        )
        require_one_patient(header_mismatch(synthetic, real, request.plan), different_patients)
        result = verify_series(synthetic, real, request, person(""), describe_settings(config))
        if report:
            from sctnode.comparison.verification.report import write_verification

            with staged(report) as draft:
                write_verification(result, draft)
    if as_json:
        print(json.dumps(result.figures, indent=2))
    else:
        evaluation_output.print_verification(result.figures)
        print(f"Page: {report / 'report.html'}" if report else "--report FOLDER writes the page.")


def _ct_of_job(job_id: int, config: Path) -> "ImageSeries":
    from sctnode.node.verification.tasks import job_ct
    from sctnode.node.verification.worker import read_job_ct

    with open_queue(config) as (store, _), store.transaction(writes=False) as db:
        ct = job_ct(db, job_id)
    return read_job_ct(store.data_dir, ct)


@commands.command()
def export(
    folder: Annotated[Path, typer.Argument(help="A new folder, or one from an earlier export.")],
    within_days: Annotated[
        int, typer.Option(min=0, help="The longest time between an MR and its CT.")
    ] = PAIR_WITHIN_DAYS,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Write the node's pairs of MR and CT as a cohort for `commission` and `prepare`."""
    from sctnode.node.verification.pairs import export_pairs

    with open_queue(config) as (store, _):
        track = partial(output.track, activity="Exporting")
        exported = export_pairs(store, folder, shutil.copyfile, within_days, track)
    for line in exported.left_out:
        print(one_line(line))
    print(
        f"{exported.new} pair(s) are new in {folder}, and {exported.known} were there already. "
        "They name their patients."
    )
