"""The commands that work on a study's files, without a node."""

import importlib
import json
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sctnode.cli import output
from sctnode.cli.options import AsJson, Calibration, Library, Method, SiteConfig, site_settings
from sctnode.config.errors import HeldError, SctError, SettingsError
from sctnode.config.names import Check, Companion
from sctnode.conversion.findings import Verdict

if TYPE_CHECKING:
    from sctnode.config.settings import Identity
    from sctnode.conversion.outcome import Outcome

commands = typer.Typer()


@commands.command()
def convert(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A DICOM folder or file, NIfTI, NRRD or MHA.")
    ],
    target: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="A new folder for DICOM, or a .nii.gz file.")
    ],
    accept: Annotated[
        list[Check] | None,
        typer.Option(metavar="CHECK", help="Convert despite this check, such as coverage."),
    ] = None,
    config: SiteConfig = None,
    destination: Annotated[
        str | None, typer.Option(metavar="AE", help="Use this destination's curve and identity.")
    ] = None,
    calibration: Calibration = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A model other than the shipped one.")
    ] = None,
    method: Method = None,
    t2: Annotated[
        Path | None, typer.Option("--t2", metavar="PATH", help="A T2 for the look-up method.")
    ] = None,
    library: Library = None,
    uncertainty: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new .nii.gz for the expected error.")
    ] = None,
    companion: Annotated[
        list[Companion] | None,
        typer.Option(metavar="KIND", help=f"Also write this: {', '.join(Companion)}."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Convert the best scan of one study."""
    site = site_settings(config, model=model, method=method, library=library)
    table, identity = site.curve_and_identity(destination)
    site = site.for_one_curve(calibration or table)
    if t2 and site.ct.method != "lookup":
        raise SettingsError("--t2 needs --method lookup")
    if (uncertainty or Companion.UNCERTAINTY in (companion or ())) and site.ct.method == "lookup":
        raise SettingsError("the look-up method gives no uncertainty")
    output.require_unused(target)
    if uncertainty:
        output.require_new_volume(uncertainty, other_than=target)
    with output.heavy_work("Converting", needs_mb=700):
        from sctnode.conversion.pipeline import Pipeline
        from sctnode.dicom_io.volumes import is_volume_file

        if companion and is_volume_file(target):
            raise SettingsError("--companion needs a folder for DICOM as OUTPUT")
        pipeline = Pipeline(site)
        _import_torch_meanwhile()
        policy = replace(pipeline.policy, accept=accept or ())
        outcome = pipeline.convert([source], policy, t2_path=t2)
        if outcome.ct:
            _save(outcome, target, identity, uncertainty, companion or [], site.ct.mask_shell_mm)
    if as_json:
        print(json.dumps([scan.as_json() for scan in outcome.scans], indent=2))
    checks = outcome.chosen.held_by if outcome.chosen else []
    if outcome.verdict == Verdict.HOLD and Check.UNREADABLE not in checks:
        advice = f"To convert all the same, add --accept {' --accept '.join(checks)}."
        if refused := sorted(site.never_accepted.intersection(checks)):
            advice = f"{', '.join(refused)} can never be accepted."
        raise HeldError(f"{outcome.reason} {advice}")
    if not outcome.ct:
        raise SctError(f"nothing to convert in {source}. {outcome.reason}")
    if not as_json:
        output.print_scans([scan.as_json() for scan in outcome.ct.sources])
        status = outcome.ct.provenance.commissioning or "NOT COMMISSIONED"
        print(f"Wrote {outcome.ct.hu.GetDepth()} slices to {target}. {status}.")


def _import_torch_meanwhile() -> None:
    """The import takes over a second, part of which can pass while the scans are checked."""
    sys.setswitchinterval(1e-4)  # Otherwise the checks would wait 5 ms after each call of numpy.
    threading.Thread(target=importlib.import_module, args=["torch"]).start()


def _save(
    outcome: "Outcome",
    target: Path,
    identity: "Identity",
    uncertainty: Path | None,
    companions: list[Companion],
    shell_mm: float,
) -> None:
    """Write a volume file or a DICOM folder, as `target`'s name asks, whole or not at all."""
    from pydicom.uid import ExplicitVRLittleEndian

    from sctnode.dicom_io.staging import staged
    from sctnode.dicom_io.volumes import is_volume_file, write_volume

    ct = outcome.ct
    assert ct
    with staged(target) as draft:
        if is_volume_file(target):
            write_volume(ct.image, draft)
        else:
            ct.write_dicom(draft, identity, ExplicitVRLittleEndian)
        if companions:
            from sctnode.companions.objects import write_companions

            write_companions(outcome, ct, draft, companions, shell_mm)
        if uncertainty:
            if ct.uncertainty is None:
                raise SctError("a 3D model gives no uncertainty")
            with staged(uncertainty) as draft:
                write_volume(ct.uncertainty, draft)


@commands.command()
def inspect(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Folders or files.")],
    config: SiteConfig = None,
    as_json: AsJson = False,
) -> None:
    """List each stack with its sequence, verdict and findings."""
    with output.heavy_work("Inspecting", needs_mb=250):
        from sctnode.conversion.pipeline import Pipeline
        from sctnode.conversion.selection import inspection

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
