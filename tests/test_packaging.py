"""A wheel and an install from git each hold everything, and run a model away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ("backends", "codegen", "fusion", "ir")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def shell(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, since building leaves files in the tree."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("dynfuse", *LAYERS):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shell(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, checkout)
    return next(folder.glob("dynfuse-*.whl"))


def runs_a_model(requirement, folder, shared):
    """The new environment borrows this one's dependencies, but not its editable dynfuse."""
    shell(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, environment = folder / "bin/python", {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    shell(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", requirement, cwd=folder)
    assert shell(python, "-c", "import dynfuse.ir; print(dynfuse.ir.__file__)", cwd=folder).startswith(str(packages))
    model, photo = shared / "models/mobilenet_v2_1.0_224_quant.tflite", next((shared / "photos").glob("*parrot*"))
    labels = shared / "models/imagenet_labels.txt"
    said = shell(
        folder / "bin/dynfuse", "run", model, photo, "--labels", labels, "--top", "1", cwd=folder, env=environment
    )
    assert "macaw" in said


def test_the_wheel_holds_every_source_file(wheel, checkout):
    files = {
        str(Path("dynfuse" if layer in LAYERS else "") / path.relative_to(checkout))
        for layer in ("dynfuse", *LAYERS)
        for path in (checkout / layer).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("dynfuse/")} == files
        assert any(name.endswith("/LICENSE") for name in archive.namelist())


def test_a_wheel_install_runs(wheel, shared, tmp_path):
    runs_a_model(wheel, tmp_path, shared)


@pytest.mark.needs("git")
def test_a_git_install_runs(checkout, shared, tmp_path):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Copy the checkout"]):
        shell(*git, *arguments, cwd=checkout)
    runs_a_model(f"git+{checkout.as_uri()}", tmp_path, shared)
