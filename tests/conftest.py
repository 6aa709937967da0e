import pytest
import torch


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test reads the user's records, or writes into the checkout."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption(
        "--schedules", type=int, default=2, help="random schedules for each template, shape and ISA"
    )
    parser.addoption("--graphs", type=int, default=12, help="random graphs to fuse")
