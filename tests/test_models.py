"""Model files, and pointing the product at one."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from clinic import SMALL_HEAD_CHECKS, Clinic
from sctnode.config.errors import SctError
from sctnode.config.settings import CtSettings, SiteSettings
from sctnode.conversion.network.generator import Generator
from sctnode.conversion.network.model_file import SHIPPED_MODEL, load_model, save_model
from sctnode.conversion.network.slice_network import SliceNet
from sctnode.conversion.pipeline import Pipeline
from sctnode.conversion.policy import Policy
from sctnode.imaging.head import standard_image
from support import sctnode


def site_model(path, sequences=("T1",)):
    save_model(load_model(SHIPPED_MODEL).network, path, {"sequences": sequences})
    return path


def rewritten(path, **changes):
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["sctnode"]) | changes
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights, path, metadata={"sctnode": json.dumps(description)})


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def with_other_widths(path):
    network = SliceNet((8, 16))
    network.shape = {"widths": [8, 24]}
    save_model(network, path, {})


def with_nan(path):
    network = SliceNet((8, 16))
    network.head.bias.data[0] = torch.nan
    save_model(network, path, {})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "not a readable model"),
        (lambda path: path.unlink(), "not a readable model"),
        (lambda path: torch.save({}, path), "not a readable model"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "not an sctnode model"),
        (flip_a_bit, "does not match its hash"),
        (lambda path: rewritten(path, training={"sequences": ["T2"]}), "does not match its hash"),
        (lambda path: rewritten(path, format_version=3), "format 3; expected 2"),
        (lambda path: rewritten(path, format_version=1), "format 1; expected 2"),
        (with_other_widths, "does not match its description"),
        (with_nan, "not numbers"),
    ],
)
def test_a_damaged_or_mismatched_model_is_refused(damage, cause, tmp_path):
    damage(path := site_model(tmp_path / "model.safetensors"))
    with pytest.raises(SctError, match=cause):
        load_model(path)


def test_a_model_as_version_0_4_0_wrote_it_still_converts(head, tmp_path):
    network = SliceNet((8, 16))
    network.shape = {"widths": [8, 16]}
    save_model(network, tmp_path / "old", {"sequences": ["T1"]})
    result = Generator(tmp_path / "old").generate(standard_image(head[:, 120:121]), True)
    assert result.uncertainty_hu.IsSameImageGeometryAs(result.hu)
    assert result.skull_gap is result.implant is None


def test_the_node_refuses_to_start_with_a_damaged_model(tmp_path):
    flip_a_bit(site_model(tmp_path / "site.safetensors"))
    (clinic := Clinic(tmp_path)).configure('[ct]\nmodel = "site.safetensors"')
    result = sctnode("serve", "--config", clinic.config)
    assert result.returncode == 2
    assert "site.safetensors is damaged" in result.stderr


def test_a_running_pipeline_keeps_its_model_and_records_it(small_series, tmp_path):
    path = site_model(tmp_path / "site.safetensors")
    sha256, pipeline = load_model(path).sha256, Pipeline(SiteSettings(ct=CtSettings(model=path)))
    save_model(SliceNet((8, 16)), path, {"sequences": ["T1"]})
    outcome = pipeline.convert([small_series], Policy(accept=SMALL_HEAD_CHECKS))
    assert outcome.ct.provenance.model_sha256 == sha256
    assert Pipeline(SiteSettings(ct=CtSettings(model=path))).methods.network.model_sha256 != sha256


def test_a_sequence_that_a_model_never_saw_is_held(head_series, tmp_path):
    model = site_model(tmp_path / "t2.safetensors", sequences=["T2"])
    result = sctnode("convert", head_series, tmp_path / "ct", "--model", model)
    assert result.returncode == 3
    assert "[sequence] The sequence is T1" in result.stderr
    assert "the model knows: T2." in result.stderr
