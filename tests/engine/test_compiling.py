import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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


def test_all_compiled_code_goes_through_the_one_cache():
    sources = [
        path for name in ("adapters", "replay", "streamer") for path in (ROOT / name).rglob("*.py")
    ]
    direct = [path.name for path in sources if "cache=True" in path.read_text()]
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
