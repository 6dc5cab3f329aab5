"""The manual's code runs, and its links lead somewhere.

A page's `python` blocks run in order as one program, except those marked `python notest`. They run in a folder that
holds the shared models and photos.
"""

from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
ALIASES = {"mobilenet_v2.tflite": "tf2_mobilenet_v2_1.0_224_ptq.tflite", "mobilenet_v2.onnx": "mobilenetv2_100.onnx"}


def blocks_of(page):
    tokens = MarkdownIt().parse(page.read_text())
    return [token for token in tokens if token.type == "fence" and token.info.strip() in ("python", "py")]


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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_to_files(page):
    inline = (child for token in MarkdownIt().parse(page.read_text()) for child in token.children or ())
    links = filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline))
    assert [link for link in links if ":" not in link and not (page.parent / link.partition("#")[0]).exists()] == []
