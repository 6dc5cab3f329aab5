"""The `dynfuse` command, as a user runs it."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image
from test_load import X, onnx_model
from tflite_builder import Builder

import dynfuse as df
from dynfuse import check
from dynfuse.cli import main


def dynfuse(*arguments, status=0):
    result = CliRunner().invoke(main, [str(x) for x in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model whose classes are a photo's colours, for the whole photo and for each pixel; and files to run it on."""
    monkeypatch.chdir(tmp_path)
    b = Builder()
    pixels = b.op("RELU", [b.input((1, 8, 8, 3))], output=False)
    b.op("SOFTMAX", [b.op("MEAN", [pixels, [1, 2]], output=False, options="Reducer")], options="Softmax", beta=1.0)
    b.op("ARG_MAX", [pixels, np.int32(3)], "int32", output=False, options="ArgMax", outputType=2)
    b.save(tmp_path / "colours.tflite")
    onnx.save(onnx_model(("N", 6)), "open.onnx")
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 30), colour).save(f"{colour}.png")
    (tmp_path / "labels.txt").write_bytes("\ufeffred\r\n\x1b[2Jgreen\r\nblue\r\n".encode())
    np.save("x.npy", X)
    np.savez("batch.npz", x=X.repeat(2, 0))
    return tmp_path


def test_run_prints_each_files_top_classes(folder):
    lines = dynfuse("run", "colours.tflite", "red.png", "blue.png", "--labels", "labels.txt", "--top", 2).splitlines()
    assert [line.split()[-1] for line in lines] == ["red.png", "red", r"\x1b[2Jgreen", "blue.png", "blue", "red"]
    (report,) = dynfuse("run", "colours.tflite", "red.png", "--bgr", "--mean", 0, "--std", 0.5, "--json")
    assert report["outputs"][0]["top"][0][0] == {"class": 2, "label": None, "score": pytest.approx(0.786986)}


def test_run_writes_arrays(folder):
    dynfuse("run", "open.onnx", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), X.clip(0) + 1)
    dynfuse("run", "open.onnx", "x.npy", "batch.npz", "-o", "results")
    assert [np.load(f"results/{name}.npz")["y"].shape for name in ("x", "batch")] == [(1, 6), (2, 6)]


@pytest.mark.parametrize("tensor", ["relu_1", "arg_max_6"])
def test_run_writes_masks_from_scores_or_classes(folder, tensor):
    dynfuse("run", "colours.tflite", "red.png", "blue.png", "--tensor", tensor, "-o", "masks/{}.png")
    for name, number in (("red", 0), ("blue", 2)):
        np.testing.assert_array_equal(Image.open(f"masks/{name}.png"), np.full((8, 8), number))


def test_run_takes_several_inputs(folder):
    b = Builder()
    b.op("SUB", [b.feed(X), b.feed(2 * X)], options="Sub")
    np.save("double.npy", 2 * X)
    np.savez("both.npz", **b.feeds)
    for files in (["x.npy", "double.npy"], ["both.npz"]):
        dynfuse("run", b.save(folder / "sub.tflite"), *files, "-o", "y.npy")
        np.testing.assert_array_equal(np.load("y.npy"), -X)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run absent.onnx x.npy", "absent.onnx: cannot read it"),
        ("run labels.txt x.npy", "labels.txt: "),
        ("run colours.tflite absent.jpg", "absent.jpg: there is no such file"),
        ("run colours.tflite labels.txt", "labels.txt: it is not a photo"),
        ("run colours.tflite x.npy", "x.npy: "),
        ("run colours.tflite red.png --target z80", "no target 'z80'"),
        ("run colours.tflite red.png --mean 1,2", "does not fit 3 channels"),
        ("run colours.tflite red.png blue.png -o one.npy", "would go to one file"),
        ("run colours.tflite red.png -o red.png", "would overwrite the input"),
        ("run colours.tflite red.png -o mask.png", "is not a mask"),
        ("run colours.tflite red.png -o x.npy/y.npy", "x.npy"),
        ("run open.onnx red.png", "not a picture's"),
        ("run open.onnx x.npy --labels labels.txt", "3 lines, but the model has 6 classes"),
        ("source open.onnx --shape 1x7", "not (1, 7)"),
        ("source open.onnx --kernel 9", "no kernel"),
        ("check open.onnx --against litert", "runs tflite files"),
        ("check open.onnx --against tarot", "--against takes"),
    ],
)
def test_a_failure_is_one_message(folder, command, cause):
    (line,) = dynfuse(*command.split(), status=1).splitlines()
    assert line.startswith("Error: ") and cause in line and "has a bug" not in line


def test_source_prints_or_writes_what_generate_gives(folder):
    (kernel,) = df.generate(df.load("open.onnx", shapes={"x": (5, 6)}), "neon").kernels
    assert dynfuse("source", "open.onnx", "--shape", "5x6", "--target", "neon").strip() == kernel.source.strip()
    report = dynfuse("source", "open.onnx", "-t", "opencl:mali-g78", "--no-fuse", "--kernel", "y", "--json")
    assert [(x["number"], "kernel " in x["source"]) for x in report["kernels"]] == [(1, True)]
    dynfuse("source", "open.onnx", "-t", "c", "-o", "dump")
    assert len(list(folder.glob("dump/*.c"))) == 1


@pytest.mark.parametrize(
    "command", ["colours.tflite", "colours.tflite red.png --against litert", "open.onnx --against onnxruntime"]
)
def test_check_passes_a_good_model(folder, command):
    report = dynfuse("check", *command.split(), "--json")
    assert report["ok"] and report["compared"] >= 2


def test_check_names_the_first_difference_from_saved_arrays(folder):
    middle = X.clip(0)
    middle[0, 4] = 7
    np.savez("saved.npz", x=X, y=middle + 1, middle=middle)
    text = dynfuse("check", "open.onnx", "--against", "saved.npz", status=1)
    assert all(part in text for part in ("'middle'", "[0, 4]", "gives 1 in place of 7", "without fusion too"))
    dynfuse("check", "open.onnx", "--against", "saved.npz", "--tolerance", 1)


def test_check_finds_a_fault_that_only_fusion_triggers(folder, monkeypatch):
    def faulty_compile(graph, fuse, **options):
        if fuse and "y" in graph.outputs:
            graph.outputs["y"] += 1
        return df.compile(graph, fuse=fuse, **options)

    monkeypatch.setattr(check, "compile", faulty_compile)
    found = dynfuse("check", "open.onnx", "x.npy", "--json", status=1)["difference"]
    assert (found["tensor"], found["actual"], found["expected"], found["only_fused"]) == ("y", 2, 1, True)


def test_devices_says_what_runs_and_what_is_missing(monkeypatch):
    rows = {row["target"]: row for row in dynfuse("devices", "--json")}
    assert rows["cpu"]["available"] and rows["c"]["available"] and {"neon", "opencl"} <= set(rows)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert dynfuse("devices").split()[:4] == ["cpu", "no", "CC", "is"]


def test_a_terminal_sees_progress_and_the_report_stays_clean(folder):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "dynfuse.cli", "run", "open.onnx", "x.npy", "--json"]
    printed = subprocess.check_output(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    assert b"Compiling open.onnx" in os.read(screen, 4096) and json.loads(printed)[0]["files"] == ["x.npy"]
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("model", ["tf2_mobilenet_v2_1.0_224_ptq.tflite", "mobilenetv2_100.onnx"])
def test_the_parrot_is_a_macaw(model, shared):
    labels = shared / "models/imagenet_labels.txt"
    lines = dynfuse("run", shared / "models" / model, shared / "photos/parrot.jpg", "--labels", labels).splitlines()
    assert lines[1].endswith("macaw")
