import os
import re
import shutil

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Triton reads this when it is imported: its kernels then run on the CPU, in NumPy.
    os.environ["TRITON_INTERPRET"] = "1"

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    # The workers share the cores, and so do the programs that they start.
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--only-skips", metavar="REGEX", help="fail a test that is skipped for any other reason")


def refuse_unexpected_skip(report, config):
    expected = config.getoption("--only-skips")
    if expected is not None and report.skipped and not re.search(expected, reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"an unexpected skip ({reason})"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return refuse_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return refuse_unexpected_skip((yield), collector.config)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def no_user_cache():
    """Fixtures that outlive a test cache nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FREESAM_CACHE", "off")
        yield


@pytest.fixture(autouse=True)
def cache_folder(no_user_cache, tmp_path_factory, monkeypatch):
    """Each test starts with an empty conversion cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FREESAM_CACHE", str(folder))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """`decisive_sam()` as a file in Meta's layout."""
    from tiny import decisive_sam  # not at the top: torchvision may import Triton

    path = tmp_path_factory.mktemp("checkpoint") / "tiny.pth"
    torch.save(decisive_sam().state_dict(), path)
    return path


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """An empty working folder, with the toy family's checkpoint as toy.pt."""
    import toy_family

    from freesam.models.family import REGISTRY

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(REGISTRY, "toy", toy_family.ROW)
    torch.save(toy_family.Toy().state_dict(), "toy.pt")
