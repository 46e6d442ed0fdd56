"""The fast operations on masks and grids give what scipy and ITK give."""

import itertools

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from sctnode.imaging import grid
from sctnode.imaging.masks import dilate, erode, largest_parts
from support import voxels


@st.composite
def masks(draw):
    shape, share = draw(st.tuples(*[st.integers(1, 24)] * 3)), draw(st.sampled_from([0, 0.01, 0.3]))
    mask = np.random.default_rng(draw(st.integers(0, 99))).random(shape) < share
    return mask.transpose(draw(st.permutations(range(3))))


@given(masks(), st.tuples(*[st.integers(0, 13)] * 3))
def test_a_mask_grows_and_shrinks_as_by_a_box(mask, by_voxels):
    box, before = 2 * np.array(by_voxels) + 1, mask.copy()
    assert (dilate(mask, by_voxels) == ndimage.maximum_filter(mask, box, mode="nearest")).all()
    assert (erode(~mask, by_voxels) == ndimage.minimum_filter(~mask, box, mode="nearest")).all()
    assert (mask == before).all()


@given(masks(), st.floats(0, 0.99))
def test_only_the_largest_parts_stay(mask, least_share):
    parts, _ = ndimage.label(mask)
    sizes = np.bincount(parts.ravel())[parts] * mask
    assert (largest_parts(mask, least_share) == (sizes > least_share * sizes.max())).all()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_axes_are_put_in_patient_order_as_itk_does(order):
    image = sitk.GetImageFromArray(np.arange(60, dtype=np.int16).reshape(3, 4, 5))
    image.SetSpacing((0.7, 1.1, 3))
    image.SetOrigin((5, -20, 33))
    tilt = Rotation.from_rotvec([0.1, -0.2, 0.15]).as_matrix()
    for signs in itertools.product((1, -1), repeat=3):
        image.SetDirection((tilt[:, order] * signs).ravel())
        ordered, expected = grid.in_patient_order(image), sitk.DICOMOrient(image, "LPS")
        assert ordered.IsSameImageGeometryAs(expected)
        np.testing.assert_array_equal(voxels(ordered), voxels(expected))


@st.composite
def images(draw):
    shape = draw(st.tuples(*[st.integers(1, 30)] * 3))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    image = sitk.GetImageFromArray(rng.uniform(1, 2, shape).astype(np.float32))
    image.SetSpacing(rng.uniform(0.4, 2, 3))
    image.SetOrigin(rng.uniform(-5, 5, 3))
    image.SetDirection(Rotation.from_rotvec([0.1, -0.2, 0.15]).as_matrix().ravel())
    return image


@given(images(), images())
def test_the_nearest_voxels_and_the_field_of_view_are_those_of_itk(image, other):
    expected = voxels(sitk.Resample(image, other, interpolator=sitk.sitkNearestNeighbor))
    picked = grid.resample_mask(image, other)
    assert picked.IsSameImageGeometryAs(other)
    np.testing.assert_array_equal(voxels(picked), expected)
    for transform in None, sitk.Transform():
        inside = voxels(grid.field_of_view(image, other, transform))
        np.testing.assert_array_equal(inside, expected > 0)


@given(images(), st.floats(1, 6))
def test_voxels_are_binned_as_itk_does_after_padding(image, up_to_mm):
    factors = np.clip(up_to_mm // np.array(image.GetSpacing()), 1, image.GetSize()).astype(int)
    padding = -np.array(image.GetSize()) % factors
    padded = sitk.ZeroFluxNeumannPad(image, (0, 0, 0), padding.tolist())
    binned, expected = grid.bin_voxels(image, up_to_mm), sitk.BinShrink(padded, factors.tolist())
    assert binned.IsSameImageGeometryAs(expected)
    np.testing.assert_allclose(voxels(binned), voxels(expected), rtol=1e-5)
