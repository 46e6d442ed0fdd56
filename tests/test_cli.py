import json
import re
import shutil
import sys

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from browser import Visitor, page_alone
from sctnode.dicom_io.staging import staged
from support import dciodvfy_errors, read_ct, run, sctnode, small_scan, voxels


def assert_refused(result, status, cause):
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert result.returncode == status


def test_bad_input_gets_one_line_and_leaves_nothing(ct_series, head_series, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(head_series, tmp_path / "cut")
    content = (head_series / "MR0050.dcm").read_bytes()
    (tmp_path / "cut" / "MR0050.dcm").write_bytes(content[:-5000])
    (tmp_path / "header.dcm").write_bytes(content[:400])
    (tmp_path / "broken.nii.gz").write_bytes(b"nonsense")
    before = set(tmp_path.iterdir())
    for source, cause in [
        (tmp_path / "empty", "no DICOM files"),
        (tmp_path / "absent", "does not exist"),
        (ct_series, "CT Image Storage"),
        (tmp_path / "cut", "MR0050.dcm are truncated"),
        (tmp_path / "header.dcm", "header.dcm is truncated"),
        (tmp_path / "broken.nii.gz", "broken.nii.gz is truncated"),
    ]:
        assert_refused(sctnode("convert", source, tmp_path / "out"), 1, cause)
        assert set(tmp_path.iterdir()) == before


def test_wrong_usage_is_status_2(head_series, ct_series, tmp_path):
    assert_refused(sctnode("convert", head_series, ct_series), 2, "not an empty folder")
    assert_refused(sctnode("serve", "--config", tmp_path / "absent.toml"), 2, "absent.toml")
    result = sctnode("convert", head_series, tmp_path / "out", "--accept", "everything")
    assert (result.returncode, "'coverage'" in result.stderr) == (2, True)


def test_a_gap_is_held_whatever_is_accepted(tmp_path):
    small_scan(tmp_path / "mr")[3].unlink()
    result = sctnode(
        "convert", tmp_path / "mr", tmp_path / "ct", "--json", "--accept", "slice-positions"
    )
    assert_refused(result, 3, "1 slice(s) are missing")
    assert json.loads(result.stdout) == json.loads(sctnode("inspect", tmp_path, "--json").stdout)
    assert not (tmp_path / "ct").exists()


def test_a_cut_volume_converts_once_accepted_and_says_so(head, tmp_path):
    sitk.WriteImage(head[::2, ::2, 85::2], mr := tmp_path / "t1.nrrd")
    assert_refused(sctnode("convert", mr, tmp_path / "ct"), 3, "[coverage]")
    assert sctnode("convert", mr, tmp_path / "ct", "--accept", "coverage").returncode == 0
    image = pydicom.dcmread(first := tmp_path / "ct" / "CT0001.dcm")
    assert "Accepted findings: coverage." in image.DerivationDescription
    assert dciodvfy_errors(first) == []


def test_nifti_output_is_the_same_ct_with_its_uncertainty(head_series, ct_series, tmp_path):
    option = "--uncertainty", tmp_path / "uncertainty.nii.gz"
    result = sctnode("convert", head_series, tmp_path / "ct.nii.gz", "--json", *option)
    (entry,) = json.loads(result.stdout)
    assert (entry["sequence"], entry["verdict"]) == ("T1", "convert")
    assert entry["series_uid"] == pydicom.dcmread(head_series / "MR0001.dcm").SeriesInstanceUID
    nifti, dicom = sitk.ReadImage(tmp_path / "ct.nii.gz"), read_ct(ct_series)
    assert nifti.IsSameImageGeometryAs(dicom, 1e-3, 1e-6)
    np.testing.assert_array_equal(voxels(nifti), voxels(dicom))

    uncertainty = sitk.ReadImage(option[1])
    assert uncertainty.IsSameImageGeometryAs(nifti)
    in_bone, in_brain = (
        np.median(voxels(uncertainty)[abs(voxels(nifti) - hu) < 10]) for hu in (700, 30)
    )
    assert in_bone > 5 * in_brain > 0
    assert sctnode("convert", head_series, tmp_path / "other", *option).returncode == 2


def test_inspect_lists_a_ct_counts_stray_files_and_prints_no_control_codes(ct_series, tmp_path):
    small_scan(tmp_path, SeriesDescription="t1 \x1b[2J")
    (tmp_path / "notes.txt").write_text("not DICOM")
    result = sctnode("inspect", tmp_path, ct_series)
    assert result.returncode == 0
    assert "ignore  OTHER" in result.stdout
    assert "\x1b" not in result.stdout
    assert result.stderr.startswith("1 file(s) are not DICOM.\n")


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("sctnode.cli.main", {"torch", "SimpleITK", "numpy", "pydicom"}),
        ("sctnode.node.queue.decisions", {"torch", "SimpleITK", "numpy", "pydicom"}),
        ("sctnode.node.service", {"torch", "SimpleITK"}),
        ("sctnode.conversion.pipeline", {"torch"}),
    ],
)
def test_light_commands_import_nothing_heavy(module, heavy):
    loaded = run(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)").stdout
    assert not heavy & set(loaded.split())


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match="disk full"), staged(tmp_path / "ct") as draft:
        draft.mkdir()
        (draft / "slice").touch()
        raise OSError("disk full")
    assert list(tmp_path.iterdir()) == []


def test_the_demo_leaves_a_ct_and_a_picture_and_tells_how_to_open_the_page(clinic, tmp_path):
    result = sctnode("demo", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    (folder,) = (tmp_path / "sctnode-demo").iterdir()
    assert 400_000 < (voxels(read_ct(folder / "ct")) > 300).sum() < 1_000_000
    assert sitk.ReadImage(folder / "picture.png").GetWidth() > 500

    told = r"--config (\S+)\nThen open http://localhost:(\d+) and sign in as (\w+), .* (\w+)$"
    config, port, *account = re.search(told, result.stdout).groups()
    clinic.config = tmp_path / config
    with page_alone(clinic) as address:
        assert address.endswith(port)
        visitor = Visitor(address)
        assert "delivered" in visitor.sign_in(*account).words
        ct = re.search(r'data-ct="(.*?)"', visitor.get("job-1").text)[1]
        assert visitor.get(ct).status == 200


def test_the_demo_reports_a_held_study(tmp_path):
    small_scan(tmp_path / "mr")[3].unlink()
    result = sctnode("demo", tmp_path / "mr", "--output", tmp_path / "out")
    assert (result.returncode, "[slice-positions]" in result.stderr) == (3, True)
    assert not (tmp_path / "out").exists()
