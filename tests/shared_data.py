"""Real market data and real programs, which a machine may lack."""

import os
import shutil
from pathlib import Path

import pytest

DATA = Path(os.environ.get("LOB_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def lacking(reason):
    """Skip the test, or fail it in CI, where everything must be there."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def data(name):
    if not (DATA / name).exists():
        lacking(f"needs the market data {name}; set LOB_TEST_DATA to its folder")
    return DATA / name


def program(name):
    """The path of a program. Debian keeps servers in /usr/sbin, which is not on a user's PATH."""
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or lacking(f"needs {name}")
