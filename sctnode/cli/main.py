"""The commands. Each imports its heavy modules itself, so that the light ones answer at once."""

import json
import logging
import os
import signal
import sys
import threading
import warnings
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from sctnode.cli import output, training
from sctnode.config.errors import HeldError, SctError, SettingsError, one_line
from sctnode.conversion.findings import NEVER_ACCEPTED, Check, Verdict

FAILED, WRONG_USAGE, HELD = 1, 2, 3

app = typer.Typer(
    help="Synthetic CT from head MR. Research software, not a medical device.",
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage or settings, 3 held.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, and so patients
    rich_markup_mode=None,
)
app.add_typer(training.commands)
NodeConfig = Annotated[
    Path, typer.Option(envvar="SCTNODE_CONFIG", metavar="FILE", help="The node's settings.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DEFAULT_CONFIG = Path("sctnode.toml")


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
def serve(config: NodeConfig = DEFAULT_CONFIG) -> None:
    """Run the node until Ctrl-C or SIGTERM."""
    from sctnode.config.loading import load_settings

    settings = load_settings(config)
    from sctnode.node.service import running_node

    os.umask(0o077)  # what the node stores is for its own user alone
    logging.getLogger("sctnode").setLevel(logging.INFO)
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    with running_node(settings):
        stop.wait()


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
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use the [ct] settings of a node.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of CT number and stopping power.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A model other than the shipped one.")
    ] = None,
    uncertainty: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new .nii.gz for the expected error.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Convert the best scan of one study."""
    from sctnode.config.loading import load_settings
    from sctnode.config.settings import CtSettings

    settings = load_settings(config).ct if config else CtSettings()
    files = {"calibration": calibration, "model": model}
    settings = settings.model_copy(update={name: path for name, path in files.items() if path})
    output.require_unused(target)
    if uncertainty:
        output.require_new_volume(uncertainty, other_than=target)
    with output.progress("Converting"):
        from sctnode.conversion.pipeline import Pipeline

        outcome = Pipeline(settings).convert([source], accept or (), bool(uncertainty))
        if outcome.ct:
            outcome.ct.save(target, uncertainty)
    if as_json:
        print(json.dumps([scan.as_json() for scan in outcome.scans], indent=2))
    if outcome.verdict == Verdict.HOLD and not outcome.is_unreadable:
        refused = ", ".join(sorted(NEVER_ACCEPTED.intersection(accept or ())))
        raise HeldError(outcome.reason + (f" {refused} can never be accepted." if refused else ""))
    if not (outcome.ct and outcome.chosen):
        raise SctError(f"nothing to convert in {source}. {outcome.reason}")
    if not as_json:
        output.print_scans([outcome.chosen.as_json()])
        print(f"Wrote {outcome.ct.image.GetDepth()} slices to {target}, NOT COMMISSIONED.")


@app.command()
def inspect(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Folders or files.")],
    as_json: AsJson = False,
) -> None:
    """List each stack with its sequence, verdict and findings."""
    with output.progress("Inspecting"):
        from sctnode.conversion import inspection

        result = inspection.inspect(paths)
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


@app.command()
def jobs(config: NodeConfig = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """List the queue of a running or stopped node."""
    from sctnode.config.loading import load_settings
    from sctnode.node.store import QUEUE_FILE, Store

    data_dir = load_settings(config).node.data_dir
    queue = []
    if (data_dir / QUEUE_FILE).exists():
        with closing(Store(data_dir)) as store:
            queue = store.jobs()
    if as_json:
        print(json.dumps(queue, indent=2))
    else:
        output.print_jobs(queue)


def _set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # The DICOM libraries quote header values, and the scheduler reports every busy tick.
    warnings.filterwarnings("ignore", module=r"pydicom|pynetdicom")
    for library in "pydicom", "pynetdicom":
        logging.getLogger(library).propagate = False
    logging.getLogger("apscheduler").setLevel(logging.ERROR)


def main() -> None:
    _set_up_logging()
    try:
        app()
    except (SctError, OSError) as error:
        held = isinstance(error, HeldError)
        print(f"{'Held' if held else 'Error'}: {one_line(error)}", file=sys.stderr)
        sys.exit(HELD if held else WRONG_USAGE if isinstance(error, SettingsError) else FAILED)
