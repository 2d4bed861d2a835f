"""The installer checks the machine first, and prefers the small build of torch."""

import functools
import http.server
import sys
import threading
import tomllib
import zipfile

import pytest

from deploy import install


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        (((3, 11), "Linux", "x86_64", "2.36"), None),
        (((3, 14), "Linux", "aarch64", "2.28"), None),
        (((3, 12), "Darwin", "arm64", "14.0"), None),
        (((3, 12), "Darwin", "arm64", "26.1.1"), None),
        (((3, 9), "Linux", "x86_64", "2.36"), "needs Python 3.11 to 3.14, and this is 3.9"),
        (((3, 15), "Linux", "x86_64", "2.36"), "needs Python 3.11 to 3.14, and this is 3.15"),
        (((3, 12), "Linux", "x86_64", "2.17"), "glibc 2.28"),
        (((3, 12), "Linux", "x86_64", ""), "glibc 2.28"),
        (((3, 12), "Darwin", "x86_64", "15.1"), "Apple silicon"),
        (((3, 12), "Darwin", "arm64", "13.6"), "macOS 14"),
        (((3, 12), "Windows", "AMD64", ""), "use the image"),
    ],
)
def test_a_machine_without_wheels_is_refused(machine, cause):
    refusal = install.refusal(*machine)
    assert refusal is None if cause is None else cause in refusal


def test_a_refusal_leaves_no_folder_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "OLDEST_PYTHON", (4, 0))
    monkeypatch.setattr(sys, "argv", ["install.py", str(tmp_path / "venv")])
    with pytest.raises(SystemExit, match="needs Python 4"):
        install.main()
    assert list(tmp_path.iterdir()) == []


def test_the_installer_and_the_package_allow_the_same_pythons():
    project = tomllib.loads((install.ROOT / "pyproject.toml").read_text())["project"]
    oldest = install.OLDEST_PYTHON[1]
    newest = install.NEWEST_PYTHON[1]
    assert project["requires-python"] == f">=3.{oldest},<3.{newest + 1}"


@pytest.fixture
def index(tmp_path):
    """A package index like PyTorch's, whose torch needs a package that the index cannot give."""
    (folder := tmp_path / "index" / "torch").mkdir(parents=True)
    with zipfile.ZipFile(folder / "torch-9.0+cpu-py3-none-any.whl", "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: torch\nVersion: 9.0+cpu\nRequires-Dist: absent\n"
        wheel.writestr("torch-9.0+cpu.dist-info/METADATA", metadata)
        wheel.writestr("torch-9.0+cpu.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        wheel.writestr("torch-9.0+cpu.dist-info/RECORD", "")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(("path", "installed"), [("", True), ("/nothing", False)])
def test_the_cpu_build_is_taken_where_it_can_be_had(
    index, path, installed, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TORCH_INDEX", index + path)
    (tmp_path / "constraints.txt").write_text("torch==9.0")
    options = ["--target", tmp_path / "site", "--constraint", tmp_path / "constraints.txt"]
    install.install_cpu_torch([sys.executable, "-m", "pip", "--isolated", "install", *options])
    assert (tmp_path / "site" / "torch-9.0+cpu.dist-info").exists() == installed
    assert ("the usual build is taken" in capsys.readouterr().out) != installed
