"""Every sample runs with no arguments. Most check their own results."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PRINTS = {
    "quickstart": "the speed of unfused",
    "depthwise": "1 images",
    "direct_conv": "valhall  m0=5 n0=8 k0=4",
    "gemm": "im2col: 2 kernels",
    "output_stages": "kernels: [('product', 'stage')]",
    "concat": "20 20  5  5",
    "life_cycle": "neon []",
    "fusable_set": "at most",
    "custom_operator": "neon [('double', 'mish')]",
    "steering": "[('block/filter',), ('block/mix', 'skip')]",
    "inverted_residual_int8": "neon:cortex-a76: 1 kernel",
    "camera_frame": "'features'",
}


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("samples/*.py")} - {"dask_photos"}))
def test_a_sample(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(ROOT / f"samples/{name}.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and PRINTS.get(name, "") in printed


@pytest.mark.needs("module:distributed", "module:PIL")
def test_photos_on_a_two_worker_dask_cluster():
    done = subprocess.run(
        [sys.executable, ROOT / "samples/dask_photos.py"], capture_output=True, text=True, timeout=200
    )
    assert done.stdout.splitlines() == ["blue.png: class 2", "green.png: class 1", "red.png: class 0"], done.stderr
