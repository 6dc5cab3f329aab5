"""The samples of components check their own results, and the reference pages' examples run as they stand."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = {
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


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(ROOT / f"samples/{name}.py")
    assert SAMPLES[name] in capsys.readouterr().out


def test_the_reference_pages_examples():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/components.md").read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
