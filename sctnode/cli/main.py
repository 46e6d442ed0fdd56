"""The commands. Each imports its heavy modules itself, so that the light ones answer at once."""

import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sctnode.cli import evaluation, node, output, training
from sctnode.cli.options import AsJson, Calibration, SiteConfig, site_settings
from sctnode.config.errors import HeldError, SctError, SettingsError, one_line
from sctnode.config.names import NEVER_ACCEPTED, Check, Companion
from sctnode.conversion.findings import Verdict
from sctnode.node.logs import quiet_libraries

if TYPE_CHECKING:
    from sctnode.conversion.pipeline import Outcome

FAILED, WRONG_USAGE, HELD = 1, 2, 3

app = typer.Typer(
    help="Synthetic CT from head MR. Research software, not a medical device.",
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage or settings, 3 held.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, and so patients
    rich_markup_mode=None,
)
app.add_typer(node.commands)
app.add_typer(training.commands)
app.add_typer(evaluation.commands)


@app.command()
def demo(
    mr_folder: Annotated[
        Path | None, typer.Argument(help="One DICOM study. Default: a simulated head.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--output", help="A new folder. Default: below sctnode-demo.")
    ] = None,
) -> None:
    """Push a head through a node to a receiver on loopback; keep the CT and a picture."""
    with output.progress("Loading"):
        from sctnode.cli.demo import run_demo
    run_demo(mr_folder, folder)


@app.command()
def convert(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A DICOM folder or file, NIfTI, NRRD or MHA.")
    ],
    target: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="A new folder for DICOM, or a .nii.gz file.")
    ],
    accept: Annotated[
        list[Check] | None, typer.Option(metavar="CHECK", help="Convert despite this check.")
    ] = None,
    config: SiteConfig = None,
    calibration: Calibration = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A model other than the shipped one.")
    ] = None,
    uncertainty: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new .nii.gz for the expected error.")
    ] = None,
    companion: Annotated[
        list[Companion] | None, typer.Option(help="Also write this object into a DICOM folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Convert the best scan of one study."""
    site = site_settings(config, calibration=calibration, model=model)
    output.require_unused(target)
    if uncertainty:
        output.require_new_volume(uncertainty, other_than=target)
    with output.progress("Converting"):
        from sctnode.conversion.pipeline import Pipeline
        from sctnode.dicom_io.volumes import is_volume_file

        if companion and is_volume_file(target):
            raise SettingsError("--companion needs a folder for DICOM as OUTPUT")
        pipeline = Pipeline(site)
        outcome = pipeline.convert([source], replace(pipeline.policy, accept=accept or ()))
        if outcome.ct:
            _save(outcome, target, uncertainty, companion or [], site.ct.mask_shell_mm)
    if as_json:
        print(json.dumps([scan.as_json() for scan in outcome.scans], indent=2))
    if outcome.verdict == Verdict.HOLD and not outcome.is_unreadable:
        refused = ", ".join(sorted(NEVER_ACCEPTED.intersection(accept or ())))
        raise HeldError(outcome.reason + (f" {refused} can never be accepted." if refused else ""))
    if not (outcome.ct and outcome.chosen):
        raise SctError(f"nothing to convert in {source}. {outcome.reason}")
    if not as_json:
        output.print_scans([outcome.chosen.as_json()])
        status = outcome.ct.provenance.commissioning or "NOT COMMISSIONED"
        print(f"Wrote {outcome.ct.hu.GetDepth()} slices to {target}. {status}.")


def _save(
    outcome: "Outcome",
    target: Path,
    uncertainty: Path | None,
    companions: list[Companion],
    shell_mm: float,
) -> None:
    """A volume file or a DICOM folder, by the name of `target`, whole or not at all."""
    from pydicom.uid import ExplicitVRLittleEndian

    from sctnode.config.settings import Identity
    from sctnode.dicom_io.staging import staged
    from sctnode.dicom_io.volumes import is_volume_file, write_volume

    ct = outcome.ct
    assert ct
    with staged(target) as draft:
        if is_volume_file(target):
            write_volume(ct.image, draft)
        else:
            ct.write_dicom(draft, Identity(), ExplicitVRLittleEndian)
        if companions:
            from sctnode.evaluation.companions import write_companions

            write_companions(outcome, ct, draft, companions, shell_mm)
        if uncertainty:
            if (doubt := ct.uncertainty) is None:
                raise SctError("a 3D model gives no uncertainty")
            with staged(uncertainty) as draft:
                write_volume(doubt, draft)


@app.command()
def inspect(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Folders or files.")],
    config: SiteConfig = None,
    as_json: AsJson = False,
) -> None:
    """List each stack with its sequence, verdict and findings."""
    with output.progress("Inspecting"):
        from sctnode.conversion import inspection
        from sctnode.conversion.pipeline import Pipeline

        result = inspection.inspect(paths, Pipeline(site_settings(config)).policy)
    scans = [scan.as_json() for scan in result.scans]
    if as_json:
        print(json.dumps(scans, indent=2))
    else:
        output.print_scans(scans)
    skipped = f"{result.not_dicom} file(s) are not DICOM"
    if not scans:
        raise SctError("found no DICOM files" + (f"; {skipped}" if result.not_dicom else ""))
    if result.not_dicom:
        print(f"{skipped}.", file=sys.stderr)


def main() -> None:
    # torch's threads would spin while they wait, which is ten times slower beside other work.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # pyRadPlan brings a telemetry one
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    quiet_libraries()
    try:
        app()
    except (SctError, OSError) as error:
        held = isinstance(error, HeldError)
        print(f"{'Held' if held else 'Error'}: {one_line(error)}", file=sys.stderr)
        sys.exit(HELD if held else WRONG_USAGE if isinstance(error, SettingsError) else FAILED)
