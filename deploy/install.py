"""Install lob-streamer into a virtual environment, with the versions that the tests run on.

    python3 deploy/install.py FOLDER [--extras s3,exchange] [--editable]

`make install`, the image and the systemd recipe all install this way. The script uses only what
Python 3.6 has, so that an old Python gets a sentence and not a syntax error.
"""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON = (3, 14)
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def refusal(python, system, machine, system_version):
    """Why the dependencies have no wheels for this machine, or None if they have.

    `system_version` is that of glibc on Linux (empty with another C library), and of macOS there.
    """
    if not OLDEST_PYTHON <= python <= NEWEST_PYTHON:
        oldest, newest, found = map(_dotted, (OLDEST_PYTHON, NEWEST_PYTHON, python))
        return (
            f"lob-streamer needs Python {oldest} to {newest}, and this is {found}. "
            f"Name another, as in: make install PYTHON=python{oldest}"
        )
    version = tuple(int(part) for part in system_version.split(".") if part.isdecimal())
    if system == "Linux" and machine in ("x86_64", "aarch64") and version >= (2, 28):
        return None
    if system == "Darwin" and machine == "arm64" and version >= (14,):
        return None
    return (
        "lob-streamer needs Linux with glibc 2.28 or newer on x86-64 or Arm64, or macOS 14 or "
        "newer on Apple silicon, since its dependencies are built for nothing else. "
        "Elsewhere, use the image of deploy/Dockerfile."
    )


def install(folder, extras, editable):
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [python, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    if platform.system() == "Linux":
        install_cpu_torch(pip)
    project = f"{ROOT}[{extras}]" if extras else ROOT
    print(f"Installing lob-streamer into {folder}.", flush=True)
    subprocess.run([*pip, *(["--editable"] if editable else []), project], check=True)
    print("Compiling the serving code, so that no start has to.", flush=True)
    if editable:  # pip writes bytecode only for the files that it copies
        packages = [ROOT / name for name in ("adapters", "replay", "streamer")]
        subprocess.run([python, "-m", "compileall", "-q", *packages], check=True)
    subprocess.run([python, "-m", "streamer.api.compiling"], check=True)


def install_cpu_torch(pip):
    """Try PyTorch's own index first, since the usual torch for Linux brings 4 GB of CUDA.

    Torch's dependencies come later, from the usual index. Debian's pip cannot take them from
    PyTorch's, which spells their names differently.
    """
    index = os.environ.get("TORCH_INDEX", CPU_TORCH_INDEX)
    from_index = ["--no-deps", "--retries", "0", "--timeout", "15", "--index-url", index]
    print("Installing torch.", flush=True)
    if subprocess.run([*pip, *from_index, "torch"], stderr=subprocess.DEVNULL).returncode:
        print(
            f"{index} gave no torch, so the usual build is taken. It is 4 GB larger and works "
            "the same. TORCH_INDEX can name a mirror.",
            flush=True,
        )


def _dotted(version):
    return ".".join(map(str, version))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the virtual environment, made if need be")
    parser.add_argument("--extras", default="", help="such as s3,exchange")
    parser.add_argument("--editable", action="store_true", help="run the code of this checkout")
    arguments = parser.parse_args()
    system_version = platform.mac_ver()[0] or platform.libc_ver()[1]
    cause = refusal(sys.version_info[:2], platform.system(), platform.machine(), system_version)
    if cause:
        sys.exit(f"error: {cause}")
    try:
        install(arguments.folder, arguments.extras, arguments.editable)
    except subprocess.CalledProcessError:
        sys.exit("error: the installation failed; the cause is above")


if __name__ == "__main__":
    main()
