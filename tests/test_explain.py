"""`explain`: its text, its data, its picture, and its page in a real browser."""

import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from blocks import save_block
from test_cli import dynfuse

import dynfuse as df

AWKWARD = "</pre></svg><b id='marked'>&amp; \\N \"é\" {{7*7}} \x1b\ufffe"
SHOWN = AWKWARD.replace("\x1b\ufffe", r"\x1b\ufffe")
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def model():
    """The first kernel's result also skips to the last, inside a concatenation."""
    g, weights = df.Graph(), np.ones((8, 1, 1, 8), np.float32)
    first = g.conv2d(g.input(f"in {AWKWARD}", (1, 6, 6, 8)), weights, name=AWKWARD)
    second = g.conv2d(first, weights, name="second")
    third = g.activation(g.conv2d(second, weights, name="third"), "relu", name="relu")
    g.output(g.conv2d(g.concat([first, third]), np.ones((8, 1, 1, 16), np.float32), name="last"))
    return df.compile(g, cut_after=[AWKWARD, "second"])


def test_the_facts(model):
    kernels = model.explain().as_dict()["kernels"]
    assert [x["components"] for x in kernels] == [x.components for x in model.kernels]
    assert [x["after"] for x in kernels] == [[], [0], [1], [0, 2]]
    assert "cut_after" in kernels[0]["stop_reason"] and "outputs" in kernels[3]["stop_reason"]
    text = str(model.explain())
    assert SHOWN in text and "\x1b" not in text and text.count("stops because: ") == 4
    assert all(part in text for x in model.kernels[1:] for part in (*x.report.stages, *x.report.micro_kernels))


def test_a_reused_place_in_the_arena_is_no_link(tmp_path):
    save_block(tmp_path / "block.onnx")
    kernels = dynfuse("explain", tmp_path / "block.onnx", "--no-fuse", "--json")["kernels"]
    assert len(kernels) >= 6 and all(x["after"] == [x["number"] - 1] for x in kernels[1:5])


@pytest.mark.needs("module:pygraphviz")
def test_a_notebook_gets_a_picture(model):
    picture = ElementTree.fromstring(model.explain()._repr_svg_())
    assert sorted(box.get("class") for box in picture.iter(f"{SVG}g")) == ["input", *["kernel"] * 4, "output"]
    assert len(picture.findall(f"{SVG}path")) == 6
    assert any(SHOWN in line.text for line in picture.iter(f"{SVG}text"))


@pytest.mark.needs("module:pygraphviz")
def test_the_command_needs_no_compiler_or_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    save_block("block.onnx")
    assert "saved by fusion" in dynfuse("explain", "block.onnx", "--target", "neon:cortex-a76")
    dynfuse("explain", "block.onnx", "--target", "opencl:mali-g78", "-o", "a/page.html", "-o", "picture.svg")
    assert "in OpenCL C" in (tmp_path / "a/page.html").read_text() and ElementTree.parse("picture.svg")
    assert "must end in one of .html" in dynfuse("explain", "block.onnx", "-o", "page.pdf", status=1)


@pytest.mark.needs("module:pygraphviz", "module:selenium", "chromium", "chromedriver")
def test_a_click_on_a_kernel_shows_its_source(model, tmp_path):
    from selenium import webdriver

    model.explain().write(tmp_path / "page.html")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    offline = ("--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--remote-debugging-pipe")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for argument in ("--headless", "--disable-dev-shm-usage", "--disable-background-networking", *offline, *as_root):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:

        def shown(selector):
            found = browser.find_elements("css selector", selector)
            return [x.get_property("textContent") for x in found if x.is_displayed()]

        browser.get((tmp_path / "page.html").as_uri())
        assert shown(".source") == []
        for number in (3, 0):
            browser.find_elements("css selector", ".kernel")[number].click()
            assert shown(".source") == [model.kernels[number].source]
        assert SHOWN in shown("section .facts")[0] and not browser.find_elements("css selector", "b, script")
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
