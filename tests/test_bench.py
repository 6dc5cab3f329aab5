"""`dynfuse bench`, `dynfuse profile` and benchmarks/cpu.py. No speed is asserted."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from blocks import save_block
from test_cli import dynfuse

import dynfuse as df
from dynfuse import bench, timing
from dynfuse.peers import PEERS
from dynfuse.profile import profile

BRIEFLY = ("--seconds", 0.01)


@pytest.fixture
def block(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_block("block.onnx")
    return "block.onnx"


@pytest.mark.needs("module:openvino")
def test_bench_times_the_peers_that_read_the_file(block, shared):
    tflite = shared / "models/kws_ref_model.tflite"
    for path, peers in [(block, ["ONNX Runtime", "OpenVINO"]), (tflite, ["LiteRT", "OpenVINO"])]:
        report = dynfuse("bench", path, *BRIEFLY, "--threads", 1, "--json")
        seconds = {peer["runtime"]: peer["seconds"] for peer in report["peers"]}
        assert list(seconds) == peers and report["fastest_peer"] == min(seconds, key=seconds.get)
        assert report["speedup"] == pytest.approx(min(seconds.values()) / report["dynfuse"]["seconds"])
    assert "openvino_telemetry" not in sys.modules


def test_a_wrong_or_missing_peer_is_not_timed(block, monkeypatch):
    wrong = replace(PEERS["onnxruntime"], fastest=lambda *_: lambda: [np.zeros((1, 16, 24, 24), np.float32)])
    monkeypatch.setitem(PEERS, "onnxruntime", wrong)
    monkeypatch.setitem(PEERS, "openvino", replace(PEERS["openvino"], module="no_such_runtime"))
    said = dynfuse("bench", block, *BRIEFLY)
    assert "ONNX Runtime was not timed: its output is 1 from" in said and "pip install openvino" in said
    assert "the fastest" not in said


def test_a_wrong_result_of_ours_is_not_timed(block, monkeypatch):
    monkeypatch.setattr(bench.reference, "run", lambda *_: {"result": np.ones((1, 16, 24, 24), np.float32)})
    assert "differ from the reference" in dynfuse("bench", block, *BRIEFLY, status=1)


@pytest.mark.parametrize(
    ("actual", "expected", "apart"),
    [
        (np.float32([1, 3]), np.float32([1, 3]), 0),
        (np.float32([np.nan, 3]), np.float32([1, 3]), np.inf),
        (np.int8([-128] * 4), np.int8([-128, -128, -128, 127]), 2 / 3**0.5),
        (np.int64([0, 7, 7, 7]), np.int64([0, 7, 7, 1]), 0.25),
    ],
)
def test_distance(actual, expected, apart):
    assert bench.distance([actual], [expected]) == pytest.approx(apart)


def test_calls_take_turns_in_a_rotating_order(monkeypatch):
    turns = []
    monkeypatch.setattr(timing, "wait_until_idle", lambda: turns.append(set()))
    timings = timing.interleaved({name: lambda name=name: turns[-1].add(name) for name in "abc"}, 1e-9)
    assert "".join(name for (name,) in turns) == "abcbcacababcbca"
    assert [len(x.rounds) for x in timings.values()] == [timing.LEAST_ROUNDS] * 3


def test_a_turn_waits_for_spinning_workers(monkeypatch):
    readings = iter([0, 0.01, 0.01, 0.02, 0.02, 0.02])
    monkeypatch.setattr(timing, "time", SimpleNamespace(process_time=readings.__next__, perf_counter=int, sleep=float))
    timing.wait_until_idle()
    assert next(readings, "all were read") == "all were read"


def test_profile_prints_a_table_and_writes_a_trace(block):
    report = dynfuse("profile", block, *BRIEFLY, "--no-fuse", "--trace", "trace.json", "--json")
    kernels = report["kernels"]
    assert sum(x["share"] for x in kernels) == pytest.approx(1)
    assert sum(x["multiplies"] for x in kernels) == 24 * 24 * 48 * (16 + 9 + 16)
    peak = report["peak_multiplies_per_second"]["float32"]
    assert [x["compute_floor_seconds"] * peak for x in kernels] == pytest.approx([x["multiplies"] for x in kernels])
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    for track in (1, 2, 3):
        slices = [x for x in events if x["ph"] == "X" and x["tid"] == track]
        assert [x["name"] for x in slices] == [f"{x['number']} {x['name']}" for x in kernels]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    assert len(dynfuse("profile", block, *BRIEFLY, "--no-fuse").splitlines()) == len(kernels) + 4


@pytest.mark.parametrize("target", ["avx2", "c", "neon:cortex-a76", "opencl"], indirect=True)
def test_each_kind_of_target_has_floors(target):
    g, quant = df.Graph(), df.Quant(0.5)
    g.output(g.gemm(g.input("x", (8, 32), "int8", quant=quant), g.constant(np.ones((32, 16), np.int8), quant=quant)))
    result = profile(df.compile(g, target=target, threads=1), [np.ones((8, 32), np.int8)], 0.01)
    assert 0 < result.compute_floor_seconds < np.inf and 0 < result.memory_floor_seconds < np.inf


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bench block.onnx --tensor expand", "the whole file"),
        ("profile block.onnx --trace block.onnx", "would overwrite an input"),
        ("profile block.onnx block.onnx block.onnx", "of one inference"),
    ],
)
def test_refusals(block, command, cause):
    assert cause in dynfuse(*command.split(), status=1)


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_seconds_must_be_a_time(block, seconds):
    assert "--seconds" in dynfuse("bench", block, "--seconds", seconds, status=2)


@pytest.mark.needs("module:openvino", "module:matplotlib")
def test_the_cpu_benchmark_prints_saves_and_draws(tmp_path):
    def benchmark(*arguments):
        script = Path(__file__).parents[1] / "benchmarks/cpu.py"
        return subprocess.check_output([sys.executable, script, *map(str, arguments)], cwd=tmp_path, text=True)

    save_block(tmp_path / "mobilenetv2_100.onnx")
    parts = [word for part in ("networks", "memory", "overhead") for word in ("--part", part)]
    said = benchmark(".", *parts, "--class", "f32", "--kernels", *BRIEFLY, "--json", "saved.json")
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert [x["threads"] for x in saved["networks"]] == [1, 2] and "Compute floor" in said
    assert [x["speedup"] for x in saved["means"]] == pytest.approx([x["speedup"] for x in saved["networks"]])
    assert said.endswith(benchmark("--load", "saved.json", "--chart", "chart.svg"))
    assert "mobilenetv2_100, f32" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
