"""The options that several commands share."""

import getpass
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sctnode.config import names
from sctnode.config.errors import SettingsError, one_line

if TYPE_CHECKING:
    from sctnode.config.settings import SiteSettings

DEFAULT_CONFIG = Path("sctnode.toml")
LONGEST_TEXT = 1000
Config = Annotated[
    Path, typer.Option(envvar="SCTNODE_CONFIG", metavar="FILE", help="The node's settings.")
]
SiteConfig = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use these settings, such as a node's.")
]
Calibration = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A table of CT number and stopping power.")
]
Method = Annotated[
    names.Method | None, typer.Option(help="The network (the default), or look-up tables.")
]
Library = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Look-up tables other than the shipped ones.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[str, typer.Option(metavar="NAME", help="Your name, beside your login.")]


def site_settings(config: Path | None, **ct_options: object) -> "SiteSettings":
    """The file's settings or the defaults, with the options that were given in place of [ct]'s."""
    from sctnode.config.loading import load_site_settings
    from sctnode.config.settings import SiteSettings

    site = load_site_settings(config) if config else SiteSettings()
    site = site.with_ct(**(given := {k: v for k, v in ct_options.items() if v is not None}))
    if "model" in given and site.ct.method == "lookup":
        raise SettingsError("--model names a network; look-up tables are named with --library")
    if "library" in given and site.ct.method != "lookup" and not site.checks.compare_with_lookup:
        raise SettingsError("--library needs --method lookup")
    return site


def short(text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise SettingsError(f"a name or a reason is limited to {LONGEST_TEXT} characters")
    return one_line(text)


def person(name: str) -> str:
    """Under sudo, the login is that of the person and not of the service."""
    try:
        login = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container can run under a number with no name
        login = f"user {os.getuid()}"
    return short(f"{name} ({login})" if name.strip() else login)
