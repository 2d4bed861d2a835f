import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numba
import pytest

from streamer.api.compiling import compile_all

ROOT = Path(__file__).parents[2]
MODULES = {
    "replay/__init__.py": "",
    "replay/constant.py": "GAIN = 2\n",
    "replay/package/__init__.py": "from replay.constant import GAIN\n",
    "replay/unrelated.py": "",
    "replay/callee.py": """
from replay.compiling import inlined
from replay.package import (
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
    assert set(direct) == {"compiling.py"}
    assert (ROOT / "adapters/compiling.py").read_text() == (
        ROOT / "replay/compiling.py"
    ).read_text()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "replay/package").mkdir(parents=True)
    shutil.copy(ROOT / "replay/compiling.py", folder / "replay")
    for name, source in MODULES.items():
        (folder / name).write_text(source)
    return folder


def run(project, code="import replay.caller"):
    environment = os.environ | {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(project.parent / "cache")}
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, cwd=project, env=environment, text=True).strip()


@pytest.mark.slow
def test_an_edit_in_another_file_is_never_served_stale_and_equal_sources_share_a_cache(project):
    assert run(project) == "20 compiled"
    other = shutil.copytree(project, project.parent / "other")
    (other / "replay/unrelated.py").write_text("EDITED = True\n")
    assert run(other) == "20 cached"
    (other / "replay/constant.py").write_text("GAIN = 3\n")
    assert run(other) == "30 compiled"


@pytest.mark.slow
def test_a_read_only_installation_is_loaded_and_what_it_lacks_is_kept_elsewhere(project):
    run(project)
    installed = {path: path.read_bytes() for path in project.parent.glob("cache/*/*")}
    code = """
import os, pathlib
from replay import compiling
roots = (pathlib.Path("../cache").resolve(), pathlib.Path("../own").resolve())
compiling._cache_roots = lambda: roots
os.access = lambda path, mode: path != roots[0]  # permissions would not hold back root
from replay.caller import result
print(result(0.5), sum(result.stats.cache_hits.values()))
"""
    assert run(project, code) == "20 cached\n1.0 1"
    assert run(project, code) == "20 cached\n1.0 2"
    assert {path: path.read_bytes() for path in project.parent.glob("cache/*/*")} == installed


@pytest.mark.slow
def test_a_process_says_once_that_it_compiles(project):
    code = """
import logging, sys
logging.basicConfig(stream=sys.stdout)
logging.getLogger("streamer").setLevel("INFO")
from replay.caller import result
result(0.5)
"""
    assert run(project, code).count("compiling, which") == 1
    assert run(project, code) == "20 cached"


def test_the_importing_programs_own_functions_keep_numbas_usual_cache():
    assert numba.config.CACHE_LOCATOR_CLASSES == ""


@pytest.mark.slow
def test_with_numba_switched_off_our_code_is_compiled_and_the_programs_own_is_not(project):
    code = """
import os; os.environ["NUMBA_DISABLE_JIT"] = "1"
import numba, replay.caller
print(numba.njit(lambda: 1).__class__.__name__)
"""
    assert run(project, code) == "20 compiled\nfunction"
    assert run(project, code) == "20 cached\nfunction"


@pytest.mark.slow
def test_two_processes_that_save_different_signatures_at_once_each_get_their_own_file(project):
    """Both start together, and dawdle between choosing a file and recording it."""
    code = """
import pathlib, time
from numba.core.caching import IndexDataCacheFile
save_index = IndexDataCacheFile._save_index
def late(*arguments):
    time.sleep(0.5)
    save_index(*arguments)
from replay.caller import result
IndexDataCacheFile._save_index = late
pathlib.Path("../ready{0}").touch()
while len(list(pathlib.Path("..").glob("ready*"))) < 2:
    time.sleep(0.01)
result({0})
"""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda value: run(project, code.format(value)), ["0.5", "1j"]))
    check = """
from replay.caller import result
print(result(0.5), result(1j), sum(result.stats.cache_hits.values()))
"""
    assert run(project, check) == "20 cached\n1.0 2j 3"


# Only the paper's preset, a convolutional network or a store of an older format needs these.
RARELY_NEEDED = {
    "adapters.inputs._z_scored",
    "adapters.serving.pipeline._describe",
    "adapters.serving.pipeline._finish",
    "replay.market.repeats.remember_rows",
}


@pytest.mark.slow
def test_compile_all_leaves_no_function_to_compile():
    compile_all()
    lacking = set()
    for path in sources():
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in re.findall(r"^@compiled.*\ndef (\w+)", path.read_text(), re.MULTILINE):
            folder = Path(getattr(import_module(module), name).stats.cache_path)
            if not any(folder.glob(f"*.{name}-*.nbi")):
                lacking.add(f"{module}.{name}")
    assert lacking <= RARELY_NEEDED
