"""The settings, as the TOML file gives them. docs/configuration.md explains each."""

from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator


def _dicom_text(longest: int) -> AfterValidator:
    def check(text: str) -> str:
        # ASCII is part of every DICOM character set, so it fits whichever the MR uses.
        text = text.strip()
        if not (0 < len(text) <= longest and text.isascii() and text.isprintable()) or "\\" in text:
            raise ValueError(f"use 1 to {longest} ASCII characters, with no backslash")
        return text

    return AfterValidator(check)


def _beside_settings_file(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""), path.expanduser())


ShortText = Annotated[str, _dicom_text(16)]
LongText = Annotated[str, _dicom_text(64)]
Port = Annotated[int, Field(ge=1, le=65535, strict=True)]
SettingsPath = Annotated[Path, AfterValidator(_beside_settings_file)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Identity(Table):
    """The scanner that the CT claims to come from. A planning system picks its curve by this."""

    manufacturer: LongText = "sctnode"
    model: LongText = "sctnode synthetic CT"
    station: ShortText = "SCTNODE"
    protocol: LongText = "Synthetic CT head"
    kvp: float = Field(default=120, ge=1, le=1000)
    kernel: ShortText = "SYNTHETIC"


class CtSettings(Table):
    voxel_mm: float = Field(default=1, ge=0.5, le=3)
    margin_mm: float = Field(default=20, ge=0, le=100)
    calibration: SettingsPath | None = None
    model: SettingsPath | None = None
    tile_memory_mb: float = Field(default=4000, gt=0)


class NodeSettings(Table):
    ae_title: ShortText
    port: Port
    data_dir: SettingsPath
    host: IPv4Address = IPv4Address("127.0.0.1")
    quiet_seconds: float = Field(default=20, gt=0, le=86_400)


class Source(Table):
    ae_title: ShortText
    address: IPv4Address | None = None


class Destination(Table):
    ae_title: ShortText
    host: Annotated[str, _dicom_text(253)]
    port: Port
    identity: Identity = Identity()


class Settings(Table):
    format_version: Literal[1] = 1
    node: NodeSettings
    sources: list[Source] = Field(min_length=1)
    destinations: list[Destination] = Field(min_length=1)
    ct: CtSettings = CtSettings()

    @model_validator(mode="after")
    def _peers_are_unambiguous(self) -> Self:
        titles = [destination.ae_title for destination in self.destinations]
        if len(set(titles)) < len(titles):
            raise ValueError("destinations: give each one its own ae_title")
        # An AE title is no secret: beyond loopback, anyone could claim it.
        if not self.node.host.is_loopback and any(s.address is None for s in self.sources):
            raise ValueError("sources: give each an address, as node.host is open to the network")
        return self
