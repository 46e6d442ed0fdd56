"""The physicist's commands: the calibration curve, evaluation, commissioning and approval."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sctnode.cli import evaluation_output, output
from sctnode.cli.options import (
    DEFAULT_CONFIG,
    AsJson,
    By,
    Calibration,
    Config,
    Library,
    Method,
    SiteConfig,
    describe_settings,
    person,
    site_settings,
)
from sctnode.config.errors import SctError, SettingsError

if TYPE_CHECKING:
    from sctnode.config.settings import SiteSettings

commands = typer.Typer()
Register = Annotated[bool, typer.Option(help="Register the two rigidly.")]
MaskShell = Annotated[
    float | None,
    typer.Option(min=0, max=10, help="The immobilisation mask's water-equivalent thickness."),
]
RangeShifters = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[ID=]MM",
        help="The water-equivalent thickness of a range shifter that has none in the plan.",
    ),
]
DifferentPatients = Annotated[
    bool, typer.Option("--different-patients", help="Compare although the headers name two people.")
]
MAX_SHIFTER_MM = 300


def _file(help_text: str) -> Any:
    return typer.Option(metavar="FILE", help=help_text)


def with_curve(site: "SiteSettings", table: Path | None) -> "SiteSettings":
    """Use the given table, or else the one with which every destination gets its CTs."""
    from sctnode.config.settings import Settings

    destinations = site.destinations if isinstance(site, Settings) else []
    delivered = {peer.calibration or site.ct.calibration for peer in destinations}
    active = delivered.pop() if len(delivered) == 1 else site.ct.calibration
    return site.with_ct(calibration=table or active)


def shifters_mm(options: list[str] | None) -> dict[str, float]:
    """Return the thicknesses by Range Shifter ID. One without an ID has the empty key."""
    thicknesses_mm = {}
    for option in options or ():
        shifter_id, _, number = option.rpartition("=")
        if not re.fullmatch(r"\d+(\.\d+)?", number) or not 0 < float(number) <= MAX_SHIFTER_MM:
            raise SettingsError(
                f"--range-shifter-mm is {option}; expected up to {MAX_SHIFTER_MM} mm, "
                "written as 34.3 or ID=34.3"
            )
        thicknesses_mm[shifter_id] = float(number)
    return thicknesses_mm


def require_one_patient(mismatch: str, is_overridden: bool) -> None:
    if mismatch and not is_overridden:
        raise SctError(f"{mismatch}. If they are of one person, add --different-patients")


@commands.command()
def calibration(
    table: Annotated[
        Path | None, typer.Argument(help="A table to check. Default: the active one.")
    ] = None,
    destination: Annotated[
        str | None, typer.Option(metavar="AE", help="Print this destination's curve and identity.")
    ] = None,
    config: SiteConfig = None,
    as_json: AsJson = False,
) -> None:
    """Print the curve and identity for a planning system."""
    from sctnode.physics.calibration import load_curve

    active, identity = site_settings(config).curve_and_identity(destination)
    curve = load_curve(table or active)
    if as_json:
        print(
            json.dumps(
                {"identity": identity.model_dump(), "sha256": curve.sha256} | vars(curve), indent=2
            )
        )
        return
    print(f"# Curve {curve.name}; SHA-256 {curve.sha256}")
    print(f"# Settings: {describe_settings(config)}\n# Enter it for this CT scanner:")
    for keyword, value in identity.by_keyword().items():
        print(f"#   {keyword} = {value}")
    print("CT number (HU),Stopping-power ratio")
    print(*(f"{hu:.10g},{spr:.10g}" for hu, spr in zip(curve.hu, curve.spr, strict=True)), sep="\n")


@commands.command()
def evaluate(
    ct: Annotated[Path, typer.Argument(help="The real CT: a DICOM folder or a volume file.")],
    sct: Annotated[Path, typer.Argument(help="The synthetic CT, likewise.")],
    register: Register = True,
    plan: Annotated[Path | None, _file("An RT Ion Plan on the real CT.")] = None,
    range_shifter_mm: RangeShifters = None,
    doses: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="ON_CT ON_SCT", help="Two RT Doses from the planning system."),
    ] = None,
    recalculate: Annotated[
        bool, typer.Option("--recalculate", help="Calculate the plan's dose on both.")
    ] = False,
    structures: Annotated[Path | None, _file("An RT Structure Set on the real CT.")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the first CTV.")
    ] = None,
    prescription_gy: Annotated[float | None, typer.Option(min=0.01, max=1000)] = None,
    mask: Annotated[Path | None, _file("A volume that limits the image figures.")] = None,
    mask_shell_mm: MaskShell = None,
    different_patients: DifferentPatients = False,
    calibration: Calibration = None,
    config: SiteConfig = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A new folder for plots and tables.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare with a real CT: image, proton range and dose."""
    if recalculate and (doses or not plan):
        raise SettingsError("--recalculate needs --plan, and takes the place of --doses")
    if (structures or target or prescription_gy) and not (doses or recalculate):
        raise SettingsError("structures, target and prescription need --doses or --recalculate")
    if range_shifter_mm and not plan:
        raise SettingsError("--range-shifter-mm needs --plan")
    if report:
        output.require_unused(report)
    site = with_curve(site_settings(config, mask_shell_mm=mask_shell_mm), calibration)
    with output.heavy_work("Evaluating", needs_mb=500):
        from sctnode.comparison.ct_series import describe_pair, differing_patients, find_ct
        from sctnode.comparison.pair import align
        from sctnode.dicom_io.rt.dose import read_dose
        from sctnode.dicom_io.rt.plan import read_plan
        from sctnode.dicom_io.rt.structures import read_structures
        from sctnode.dicom_io.staging import staged
        from sctnode.dicom_io.volumes import read_volume
        from sctnode.evaluation import evaluate as evaluation
        from sctnode.physics.calibration import load_curve

        real, synthetic = find_ct(ct), find_ct(sct)
        request = evaluation.Request(
            curve=load_curve(site.ct.calibration),
            register=register,
            mask_shell_mm=site.ct.mask_shell_mm,
            mask=read_volume(mask) > 0 if mask else None,
            frame_of_reference=real.frame_of_reference,
            plan=read_plan(plan, shifters_mm(range_shifter_mm)) if plan else None,
            structures=read_structures(structures) if structures else (),
            target=target,
            prescription_gy=prescription_gy,
            doses=(read_dose(doses[0]), read_dose(doses[1])) if doses else None,
            recalculate=recalculate,
            tolerances=site.tolerances,
        )
        mismatch = differing_patients(
            {"the CT": real.patient_id, "the synthetic CT": synthetic.patient_id}
            | request.patient_ids
        )
        require_one_patient(mismatch, different_patients)
        pair = align(real.read_image(), synthetic.read_image(), register)
        result = evaluation.evaluate_pair(pair, request)
        about = describe_pair(
            real, synthetic, request.curve, mismatch, person(""), describe_settings(config)
        )
        result = replace(result, figures={"about": about} | result.figures)
        if report:
            from sctnode.evaluation.reports import write_evaluation

            with staged(report) as draft:
                write_evaluation(result, draft)
    if as_json:
        print(json.dumps(result.figures, indent=2))
    else:
        evaluation_output.print_evaluation(result.figures)
        print(f"Plots: {report / 'report.html'}" if report else "--report FOLDER draws the plots.")


@commands.command()
def commission(
    cohort: Annotated[
        Path,
        typer.Argument(
            exists=True, file_okay=False, help="A folder of patients, or a node's data_dir."
        ),
    ],
    target: Annotated[Path, typer.Argument(metavar="[OUTPUT]", help="A new folder.")] = Path(
        "commissioning"
    ),
    model: Annotated[
        Path | None, _file("The model to commission. Default: the configured one.")
    ] = None,
    method: Method = None,
    library: Library = None,
    compare: Annotated[list[Path] | None, _file("Another model to compare it with.")] = None,
    register: Register = True,
    dose: Annotated[
        bool, typer.Option(help="Recalculate plans, if pyRadPlan is installed.")
    ] = True,
    trained_on: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, metavar="FOLDER", help="Patients to leave out."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="AE", help="Apply the accepted checks and rules of this source."),
    ] = None,
    range_shifter_mm: RangeShifters = None,
    mask_shell_mm: MaskShell = None,
    calibration: Calibration = None,
    config: SiteConfig = None,
) -> None:
    """Judge a model on your own patients, and write the report."""
    output.require_unused(target)
    site = site_settings(
        config, method=method, model=model, library=library, mask_shell_mm=mask_shell_mm
    )
    site = with_curve(site, calibration)
    from sctnode.comparison.recalculation import can_recalculate
    from sctnode.dicom_io.memory import reuse_freed_memory
    from sctnode.dicom_io.staging import staged
    from sctnode.evaluation.commissioning import Commissioning, Options
    from sctnode.evaluation.reports import write_commissioning
    from sctnode.training.simulation.demo_head import simulated_head

    options = Options(
        site,
        rivals=compare or (),
        register=register,
        recalculate=dose and can_recalculate(),
        trained_on=trained_on,
        source=source,
        shifters_mm=shifters_mm(range_shifter_mm),
        simulate_head=simulated_head,
        about={
            "cohort": str(cohort.absolute()),
            "by": person(""),
            "settings": describe_settings(config),
        },
    )
    reuse_freed_memory()
    run = Commissioning(options)
    # The folder is staged first, so that a place that cannot be written fails before the work.
    with staged(target) as draft, _patient_folders(cohort) as patients:
        report = run.run(patients, partial(output.track, activity="Evaluating"))
        write_commissioning(report, run.plots, draft)
    evaluation_output.print_commissioning(report, target)


@contextmanager
def _patient_folders(cohort: Path) -> Iterator[Path]:
    """Yield the cohort itself or, for a node's data directory, links to the pairs that it holds."""
    from sctnode.node.queue.data_dir import QUEUE_FILE

    if not (cohort / QUEUE_FILE).exists():
        yield cohort
        return
    from sctnode.node.queue.store import Store
    from sctnode.node.verification.pairs import export_pairs

    with tempfile.TemporaryDirectory() as links:
        with closing(Store(cohort, create=False)) as store:
            exported = export_pairs(store, Path(links), os.symlink)
        for line in exported.left_out:
            print(line, file=sys.stderr)
        yield Path(links)


@commands.command()
def approve(
    report: Annotated[Path, typer.Argument(exists=True, help="What `commission` wrote.")],
    sequence: Annotated[list[str] | None, typer.Option(help="Only these. Default: all.")] = None,
    by: By = "",
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Sign off a passing report, which lifts NOT COMMISSIONED."""
    from sctnode.conversion.approvals import add_approval
    from sctnode.evaluation.approving import approval_of

    site = site_settings(config)
    assert site.ct.approvals
    sequences = [name.upper() for name in sequence or ()]
    approval = approval_of(report, sequences, person(by), site.tolerances)
    add_approval(site.ct.approvals, approval)
    evaluation_output.print_approval(approval, site.ct.approvals)
