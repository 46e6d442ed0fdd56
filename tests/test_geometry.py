"""A mirrored or shifted head is the fatal fault. An asymmetric marker must stay where it is."""

import tempfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid
from pydicom.uid import ExplicitVRLittleEndian
from scipy import ndimage
from scipy.spatial.transform import Rotation

from sctnode.config.settings import Identity, SiteSettings
from sctnode.conversion.network.generator import Generator
from sctnode.conversion.pipeline import Pipeline
from sctnode.conversion.policy import Policy
from sctnode.conversion.selection.inspection import inspect
from sctnode.dicom_io.writing.series import write_series
from sctnode.imaging import grid
from sctnode.imaging.head import standard_image
from sctnode.training.simulation.demo_head import TISSUE_MAP
from sctnode.training.simulation.tissues import Tissue, simulate_mr
from support import ORIENTATIONS, read_ct, voxels, write_scan

POSITIONS = {"prone": "HFP", "feet first": "FFS"}
TOWARDS_LUMP = np.array([0.70, -0.45, 0.55])  # left, anterior, superior


def all_points_mm(image):
    """For an axial image only, as [z, y, x, (x, y, z)]."""
    assert image.GetDirection() == (1, 0, 0, 0, 1, 0, 0, 0, 1)
    indices = np.moveaxis(np.indices(image.GetSize()[::-1], np.float32)[::-1], 0, -1)
    return indices * np.float32(image.GetSpacing()) + np.float32(image.GetOrigin())


@pytest.fixture(scope="module")
def head_with_lump():
    atlas = sitk.ConstantPad(sitk.ReadImage(TISSUE_MAP), (8, 8, 0), (8, 8, 8))
    tissues, points = voxels(atlas), all_points_mm(atlas)
    skin = points[tissues > 0][np.argmax(points[tissues > 0] @ TOWARDS_LUMP)]
    lump = (np.linalg.norm(points - skin, axis=-1) < 14) & (tissues == Tissue.AIR)
    tissues[lump] = Tissue.FAT
    mr = 500 * simulate_mr(tissues, "T1", np.random.default_rng(0))
    return mr, atlas.GetOrigin(), points[tissues > 0], skin


@pytest.mark.parametrize("name", ORIENTATIONS)
def test_a_lump_on_the_left_forehead_stays_there(name, head_with_lump, tmp_path, monkeypatch):
    mr, origin, body_mm, skin = head_with_lump
    accepted = []
    if name != "oblique":  # The network always gets an axial grid, so one orientation tests it.
        monkeypatch.setattr(Generator, "convert", lambda _, mr, *__: [1000 * mr.clip(max=1) - 1000])
        accepted = ["skull", "skull-defect"]

    def sample(points):
        return ndimage.map_coordinates(mr, np.moveaxis(points - origin, -1, 0)[::-1], order=1)

    position = POSITIONS.get(name, "HFS")
    shape, spacing_mm = (140, 170, 190), (2.0, 1.7, 1.5)
    write_scan(
        tmp_path / "mr", sample, ORIENTATIONS[name], shape, spacing_mm, PatientPosition=position
    )
    outcome = Pipeline(SiteSettings()).convert([tmp_path / "mr"], Policy(accept=accepted))
    assert outcome.ct, outcome.reason
    outcome.ct.write_dicom(tmp_path / "ct", Identity(), ExplicitVRLittleEndian)

    def lump_centre(points):
        return points[(points - skin) @ TOWARDS_LUMP > 3].mean(axis=0)

    ct = read_ct(tmp_path / "ct")
    found = lump_centre(all_points_mm(ct)[voxels(ct) > -500])
    assert np.linalg.norm(found - lump_centre(body_mm)) < 1.5
    header = pydicom.dcmread(tmp_path / "ct" / "CT0001.dcm")
    assert header.PatientPosition == position
    assert list(map(str, header.ImageOrientationPatient)) == ["1", "0", "0", "0", "1", "0"]


@given(
    angles=st.tuples(*[st.floats(-180, 180)] * 3),
    spacing_mm=st.tuples(*[st.floats(0.5, 2.5)] * 3),
    centre_mm=st.tuples(*[st.floats(-300, 300)] * 3),
    voxel_mm=st.floats(0.7, 2),
)
def test_a_marker_keeps_its_place_from_mr_files_to_ct_files(
    angles, spacing_mm, centre_mm, voxel_mm
):
    marker_mm = np.add(centre_mm, (6, -4, 2))

    def blob(points):
        return 3000 * np.exp(-((points - marker_mm) ** 2).sum(axis=-1) / (2 * 3.0**2))

    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[:2]
    shape = [int(40 / mm) for mm in spacing_mm]
    with tempfile.TemporaryDirectory() as folder:
        write_scan(Path(folder, "mr"), blob, axes, shape, spacing_mm, centre_mm)
        (scan,) = inspect([Path(folder)]).scans
        mr = standard_image(scan.read_image())
        axial = grid.resample(mr, grid.grid_around(grid.corners_mm(mr), mr.GetOrigin(), 1.0))
        planned = grid.planning_ct(axial * 500 - 1000, mr, voxel_mm, margin_mm=2)
        header = Dataset()
        header.SOPClassUID, header.Modality = uid.CTImageStorage, "CT"
        whole_hu = sitk.Cast(sitk.Round(planned), sitk.sitkInt16)
        write_series(header, whole_hu, Path(folder), uid.ImplicitVRLittleEndian)
        ct = read_ct(folder)
    weights = voxels(ct).ravel() + 1000.0
    found = np.average(all_points_mm(ct).reshape(-1, 3), axis=0, weights=weights)
    assert np.linalg.norm(found - marker_mm) < 0.1


@given(voxel_mm=st.floats(1, 5), place=st.integers(8, 20), axis=st.integers(0, 2))
def test_a_coarse_ct_keeps_the_water_equivalent_depth_of_a_thin_plate(voxel_mm, place, axis):
    water = np.zeros((30, 40, 34), np.float32)
    with_plate = water.copy()
    np.moveaxis(with_plate, axis, 0)[place : place + 2] = 1000
    images = [sitk.GetImageFromArray(hu) for hu in (with_plate, water)]
    cts = [grid.planning_ct(image, image, voxel_mm, margin_mm=6) for image in images]
    assert cts[0].GetWidth() == cts[0].GetHeight()
    added = (voxels(cts[0]) - voxels(cts[1])).sum(axis=axis) * voxel_mm
    assert added[len(added) // 2, added.shape[1] // 2] == pytest.approx(2000, abs=5)


def test_thick_oblique_slices_keep_the_mass_and_the_place_of_a_small_bone():
    hu = np.zeros((40, 40, 40), np.float32)
    hu[20:22, 12:20, 18:26] = 1000
    image = sitk.GetImageFromArray(hu)
    direction = sitk.Euler3DTransform((0, 0, 0), 0.3, 0.1, 1.0).GetMatrix()
    target = grid.grid_around(grid.corners_mm(image), (0.3, 0.2, 0.6), (0.8, 0.8, 5), direction)
    thick = voxels(grid.resample_mean(image, target, outside=0))
    assert thick.sum() * 0.8 * 0.8 * 5 == pytest.approx(hu.sum(), rel=0.01)
    centre_mm = grid.points_mm(target, ndimage.center_of_mass(thick)[::-1])
    assert np.linalg.norm(centre_mm - (21.5, 15.5, 20.5)) < 1.5


@pytest.mark.parametrize("seed", range(30))
def test_reordering_to_patient_axes_agrees_with_itk(seed):
    rng = np.random.default_rng(seed)
    image = sitk.GetImageFromArray(rng.integers(1000, size=rng.integers(1, 7, 3), dtype=np.int16))
    mirror = np.diag(rng.choice([-1, 1], 3))
    image.SetDirection((Rotation.random(rng=rng).as_matrix() @ mirror).ravel())
    image.SetSpacing(rng.uniform(0.5, 3, 3))
    image.SetOrigin(rng.uniform(-100, 100, 3))
    ours, theirs = grid.in_patient_order(image), sitk.DICOMOrient(image, "LPS")
    assert np.array_equal(sitk.GetArrayFromImage(ours), sitk.GetArrayFromImage(theirs))
    assert grid.corners_mm(ours) == pytest.approx(grid.corners_mm(theirs))
