import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from replay.compiling import cache_folders
from streamer.api.compiling import compile_all

ROOT = Path(__file__).parents[2]
MODULES = {
    "replay/constant.py": "GAIN = 2\n",
    "replay/unrelated.py": "",
    "replay/callee.py": """
from replay.compiling import inlined
from replay.constant import (
    GAIN,
)

@inlined
def scaled(value):
    return GAIN * value
""",
    "replay/caller.py": """
from replay import callee
from replay.compiling import compiled

@compiled
def result(value):
    return callee.scaled(value)

print(result(10), "cached" if result.stats.cache_hits else "compiled")
""",
}


def sources():
    packages = ("adapters", "replay", "streamer")
    return [path for package in packages for path in (ROOT / package).rglob("*.py")]


def test_all_compiled_code_goes_through_the_one_cache():
    direct = [path.name for path in sources() if "cache=True" in path.read_text()]
    assert direct == []
    assert (ROOT / "adapters/compiling.py").read_text() == (
        ROOT / "replay/compiling.py"
    ).read_text()


@pytest.mark.slow
def test_an_edit_in_another_file_is_never_served_stale_and_equal_sources_share_a_cache(tmp_path):
    def run(folder):
        environment = os.environ | {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-m", "replay.caller"]
        return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()

    one = tmp_path / "one"
    (one / "replay").mkdir(parents=True)
    shutil.copy(ROOT / "replay/compiling.py", one / "replay")
    for name, source in (MODULES | {"replay/__init__.py": ""}).items():
        (one / name).write_text(source)
    assert run(one) == "20 compiled"
    other = shutil.copytree(one, tmp_path / "other")
    (other / "replay/unrelated.py").write_text("EDITED = True\n")
    assert run(other) == "20 cached"
    (other / "replay/constant.py").write_text("GAIN = 3\n")
    assert run(other) == "30 compiled"


# Only the paper's preset or a convolutional network needs these.
RARELY_NEEDED = {
    "adapters.inputs._z_scored",
    "adapters.serving.pipeline._describe",
    "adapters.serving.pipeline._finish",
}


@pytest.mark.slow
def test_compile_all_leaves_no_function_to_compile():
    declared = set()
    for path in sources():
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        names = re.findall(r"^@compiled.*\ndef (\w+)", path.read_text(), re.MULTILINE)
        declared |= {f"{module}.{name}" for name in names}
    compile_all()
    cached = {
        path.name.rpartition("-")[0] for folder in cache_folders() for path in folder.glob("*")
    }
    assert declared - cached - RARELY_NEEDED == set()
