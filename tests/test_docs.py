"""The manual's code runs, and its links lead somewhere.

A page's `python` blocks run in order as one program, except those marked `python notest`. They run in a folder that
holds the shared models and photos.
"""

import shlex
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import dynfuse as df
from dynfuse.backends import compiler
from dynfuse.cli import main
from dynfuse.export import export

ROOT = Path(__file__).resolve().parents[1]
ALIASES = {"mobilenet_v2.tflite": "tf2_mobilenet_v2_1.0_224_ptq.tflite", "mobilenet_v2.onnx": "mobilenetv2_100.onnx"}


def blocks_of(page, language="python"):
    tokens = MarkdownIt().parse(page.read_text())
    return [token for token in tokens if token.type == "fence" and token.info.strip() == language]


def name_of(path):
    return str(path.relative_to(ROOT))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
def test_a_pages_code_runs(page, shared, tmp_path, monkeypatch):
    for path in (*shared.glob("models/*"), *shared.glob("photos/*")):
        (tmp_path / path.name).symlink_to(path)
    for alias, name in ALIASES.items():
        (tmp_path / alias).symlink_to(name)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)


def test_the_manuals_commands_take_their_options():
    lines = (line for page in PAGES for block in blocks_of(page, "sh") for line in block.content.splitlines())
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("dynfuse ")]
    assert commands
    for name, *arguments in commands:
        assert main.get_command(None, name).make_context(name, arguments).params


def test_the_export_pages_c_compiles_against_real_headers(tmp_path):
    g = df.Graph()
    g.output(g.activation(g.input("image", (1, 8), "uint8", quant=df.Quant(0.1)), "relu6"))
    on_cpu, on_opencl = (block.content for block in blocks_of(ROOT / "docs/export.md", "c"))
    for target, code in (("c", on_cpu), ("opencl", on_opencl)):
        export(df.generate(g, target), tmp_path / target, prefix="mobilenet")
        (tmp_path / target / "page.c").write_text(code)
        subprocess.run([*compiler.native().command, "-Werror", "-c", "page.c"], cwd=tmp_path / target, check=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_to_files(page):
    inline = (child for token in MarkdownIt().parse(page.read_text()) for child in token.children or ())
    links = filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline))
    assert [link for link in links if ":" not in link and not (page.parent / link.partition("#")[0]).exists()] == []
