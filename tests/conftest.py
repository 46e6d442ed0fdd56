import gc
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from clinic import Clinic, shrunk
from sctnode.dicom_io.memory import reuse_freed_memory
from sctnode.training.simulation.demo_head import simulated_head, write_mr_series
from support import sctnode

SLOW_FILES = {"checks", "cli", "commissioning", "lookup", "node", "prepare", "resilience"}
SLOW_FILES |= {"companions", "faults", "node_verification", "surgery", "training", "verification"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")
reuse_freed_memory()
gc.set_threshold(100_000)  # The commands do both too, as it makes them faster.


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="allow only CUDA tests to skip")


def pytest_collection_modifyitems(items):
    """The quick files come last, so that no process is still busy long after the others."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    strict = item.config.getoption("--fail-on-skip") and not item.get_closest_marker("cuda")
    if report.skipped and strict:
        report.outcome, report.longrepr = "failed", f"must not be skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return folder


def unpacker(archives, folder):
    def unpack(name):
        if not (folder / name).exists():
            shutil.unpack_archive(archives / f"{name}.tar.xz", folder)
        return folder / name

    return unpack


@pytest.fixture(scope="session")
def real_mr(data, tmp_path_factory):
    """Unpacks an archive of `mr/` by name."""
    return unpacker(data / "mr", tmp_path_factory.mktemp("mr"))


@pytest.fixture(scope="session")
def real_rt(data, tmp_path_factory):
    return unpacker(data / "rt", tmp_path_factory.mktemp("rt"))


@pytest.fixture(scope="session")
def head():
    return simulated_head()


@pytest.fixture(scope="session")
def coarse_head(head):
    return head[::2, ::2, ::2]


@pytest.fixture(scope="session")
def coarse_series(coarse_head, tmp_path_factory):
    write_mr_series(coarse_head, folder := tmp_path_factory.mktemp("coarse"))
    return folder


@pytest.fixture(scope="session")
def small_head(head):
    return shrunk(head)


@pytest.fixture(scope="session")
def small_series(small_head, tmp_path_factory):
    write_mr_series(small_head, folder := tmp_path_factory.mktemp("small"))
    return folder


@pytest.fixture
def clinic(tmp_path):
    with Clinic(tmp_path) as clinic:
        yield clinic


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One small node for the tests that neither stop nor change it. Each has its own studies."""
    with Clinic(tmp_path_factory.mktemp("shared")) as clinic:
        clinic.inbox = clinic.start_tps(overwrite=True)
        far = '[[sources]]\nae_title = "FAR"\naddress = "127.0.0.2"'
        clinic.start_small_node(more=f"rejection_notes = true\n{far}")
        yield clinic


@pytest.fixture(scope="session")
def head_series(head, tmp_path_factory):
    """The simulated head as 2 mm axial slices, of a patient whose name is not ASCII."""
    folder = tmp_path_factory.mktemp("head")
    patient = {"SpecificCharacterSet": "ISO_IR 144", "PatientName": "Образец^Голова"}
    write_mr_series(head[:, :, ::2], folder, Manufacturer="MR maker", **patient)
    return folder


@pytest.fixture(scope="session")
def ct_series(head_series, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ct")
    result = sctnode("convert", head_series, folder)
    assert result.returncode == 0, result.stderr
    return folder
