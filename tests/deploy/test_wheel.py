"""The wheel holds all that the product needs, outside the checkout too."""

import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from deploy.install import ROOT
from tests.daemons import streamer

pytestmark = pytest.mark.slow
PACKAGES = ("adapters", "replay", "streamer")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel's files, as an installer lays them out."""
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def contents(root):
    paths = (path for package in PACKAGES for path in (root / package).rglob("*"))
    files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root): path.read_bytes() for path in files}


def test_it_has_every_file_of_the_three_packages(site):
    assert contents(site) == contents(ROOT)


def test_a_replay_and_a_forecaster_run_from_it(site, tmp_path):
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    streamer("simulate", "--out", "books.parquet", "--events", 500, **outside)
    assert "SIM-1" in streamer("replay", "books.parquet", **outside).stdout
    script = "import streamer; streamer.Forecaster(); print(streamer.__file__)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, **outside)
    assert printed.startswith(str(site))
