"""`dynfuse tune` and tuning files. The search runs on made-up times, so that no test depends on speed."""

import json
import os
import pickle
import pty
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from blocks import save_block
from test_cli import dynfuse

import dynfuse as df
from dynfuse import tune, tuning
from dynfuse.codegen.targets import named
from dynfuse.ir.program import Program
from dynfuse.timing import Timing
from dynfuse.tuning import Steering, Subject

VERSION_1 = Path(__file__).parent / "data/version-1.tuning.json"
BESIDE = Path("block.onnx.tuning.json")
TUNED = Steering(tiles={"expand": (3, 1), "project": (5, 1)}, cut_after=frozenset(["filter"]))


@pytest.fixture(autouse=True)
def feeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DYNFUSE_TUNING_DIR", str(tmp_path / "own"))
    return save_block("block.onnx")


def store(path, steering=TUNED, target="avx2"):
    tuning.write(Path(path), Subject.of(df.load("block.onnx"), None, named(target), None), steering)


def tiles_of(program):
    return {name: tuple(tile) for kernel in program.kernels for name, *tile in kernel.report.tiles}


def generated(target="avx2", shapes=None, **options):
    return df.generate(df.load("block.onnx", shapes=shapes), target, **options)


def is_tuned(program):
    return tiles_of(program).items() >= TUNED.tiles.items()


def test_version_1_opens_and_is_written_back_the_same():
    cpu, gpu = tuning.read(VERSION_1)
    assert cpu.steering == replace(TUNED, fuse_after=frozenset(["relu1"]))
    assert gpu.steering.settings == {
        "expand": df.DirectConv2dSettings(m0=2, n0=4, k0=8),
        "filter": df.DepthwiseConv2dSettings(m0=2, n0=4),
    }
    assert [x.subject.device for x in (cpu, gpu)] == [tuning.device_name(named(x)) for x in ("avx2", "opencl:mali-g78")]
    for result in (cpu, cpu, gpu):
        tuning.write(Path("again.json"), result.subject, result.steering)
    assert json.loads(Path("again.json").read_text()) == json.loads(VERSION_1.read_text())


def test_a_shipped_file_steers_only_what_it_was_tuned_for():
    assert not is_tuned(generated())
    store(BESIDE)
    assert is_tuned(generated()) and any(x.components[-1] == "filter" for x in generated().kernels)
    for other in [{"tuning": False}, {"target": "neon"}, {"shapes": {"image": (2, 16, 24, 24)}}, {"precision": "f16"}]:
        assert not is_tuned(generated(**other))
    explain = ("explain", "block.onnx", "--target", "avx2", "--json")
    assert dynfuse(*explain)["tuning"].endswith(BESIDE.name) and dynfuse(*explain, "--no-tuning")["tuning"] is None
    save_block("block.onnx", result="renamed")
    assert not is_tuned(generated())


def test_a_named_file_comes_first_and_then_this_computers_own():
    store(BESIDE, Steering(tiles={"expand": (1, 1)}))
    store(tuning.own_file(tuning.model_sha256(df.load("block.onnx"))), Steering(tiles={"expand": (2, 1)}))
    store("named.json")
    assert tiles_of(generated())["expand"] == (2, 1) and is_tuned(generated(tuning="named.json"))
    assert dynfuse("explain", "block.onnx", "-t", "avx2", "--tuning", "named.json", "--json")["tuning"] == "named.json"
    with pytest.warns(UserWarning, match="named.json has no result"):
        generated("neon", tuning="named.json")


def test_the_users_settings_win():
    store(BESIDE)
    tiles = tiles_of(generated(settings={"expand": df.DirectConv2dSettings(m0=2)}))
    assert tiles["expand"][0] == 2 and tiles["project"] == TUNED.tiles["project"]


def test_a_tuned_model_travels_and_is_the_same_on_any_threads(feeds):
    store("named.json", target="c")
    models = [df.compile(df.load("block.onnx"), target="c", threads=n, tuning="named.json") for n in (1, 3)]
    Path("named.json").unlink()
    arrived = pickle.loads(pickle.dumps(models[1]))
    assert is_tuned(arrived.program)
    np.testing.assert_array_equal(arrived(feeds["image"]), models[0](feeds["image"]))


def test_a_result_that_the_generator_refuses_is_passed_over():
    untuned = tiles_of(generated())
    store(BESIDE, Steering(tiles={"expand": (64, 64)}, cut_after=frozenset(["no longer a name"])))
    with pytest.warns(UserWarning, match="tune the model again"):
        assert tiles_of(generated()) == untuned


def changed(**parts):
    whole = json.loads(VERSION_1.read_text())
    return json.dumps(whole | {"results": [whole["results"][0] | parts]})


DAMAGED = {
    "not JSON: Expecting": "",
    "not JSON: maximum recursion": "[" * 100_000,
    'lacks "format"': "[]",
    "version 2, and this dynfuse reads up to 1": '{"format": "dynfuse-tuning", "version": 2}',
    "version must be a whole number, not true": '{"format": "dynfuse-tuning", "version": true}',
    "results[0] must be an object, not 3": '{"format": "dynfuse-tuning", "version": 1, "results": [3]}',
    "device must be a string, not null": changed(device=None),
    "tiles['a'] must be two sizes from 1 to 64": changed(tiles={"a": [10**9, 1]}),
    "tiles['a'][0] must be a whole number, not 1.5": changed(tiles={"a": [1.5, 1]}),
    "cut_after must be a list": changed(cut_after="filter"),
    "in both cut_after and fuse_after": changed(fuse_after=["filter"]),
    "kind must be one of": changed(settings={"a": {"kind": "other"}}),
    "settings['a']: n0=[4] must be": changed(settings={"a": {"kind": "direct", "n0": [4]}}),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_one_message_and_is_not_overwritten(cause):
    BESIDE.write_text(DAMAGED[cause])
    for command in (["source"], ["tune", "-o", BESIDE]):
        (line,) = dynfuse(*command, "block.onnx", status=1).splitlines()
        assert BESIDE.name in line and cause in line
    assert BESIDE.read_text() == DAMAGED[cause]


def test_only_a_steady_gain_is_a_win():
    steady, noisy = np.ones(9), 1 + 0.2 * np.sin(np.arange(9))
    assert tune.is_win(steady, 0.9 * steady) and tune.is_win(noisy, 0.9 * noisy)
    assert not any(tune.is_win(steady, after) for after in (steady, 0.99 * steady, 0.9 * noisy))


def rig(monkeypatch, changes, cost):
    """The search may make these changes, and a kernel takes `cost(kernel)` seconds."""

    def offered(self, kernel, following):
        return [(change, 1) for change in changes if change.names <= set(kernel.components)]

    monkeypatch.setattr(tune.Search, "_changes", offered)
    monkeypatch.setattr(tune.Search, "_turn", lambda self, model: np.array([cost(x) for x in model.kernels]))


def cheaper_when_tuned(kernel):
    return 0.1 + sum({("expand", 3, 1): 0.5, ("expand", 1, 1): 2}.get(tile, 1) for tile in kernel.report.tiles)


def test_the_search_keeps_wins_and_later_compiles_use_them(monkeypatch):
    rig(monkeypatch, [Steering(tiles={"expand": tile}) for tile in [(1, 1), (3, 1), (64, 64)]], cheaper_when_tuned)
    report = dynfuse("tune", "block.onnx", "-o", "shipped.json", "--json")
    assert (report["ended"], report["tried"], report["kept"]) == ("nothing is left to try", 3, 1)
    assert tiles_of(df.compile(df.load("block.onnx")).program)["expand"] == (3, 1)
    assert [x.steering.tiles for x in tuning.read(Path("shipped.json"))] == [{"expand": (3, 1)}]


@pytest.mark.parametrize(("seconds", "kept"), [(0.9, 1), (1.1, 0)])
def test_where_kernels_share_launches_the_whole_call_must_gain(monkeypatch, seconds, kept):
    def timed(calls, _):
        assert np.allclose(*(call() for call in calls.values()), atol=1e-4)
        return dict(zip(calls, [Timing((1,)), Timing((seconds,))], strict=True))

    rig(monkeypatch, [Steering(tiles={"expand": (3, 1)})], cheaper_when_tuned)
    monkeypatch.setattr(Program, "relayed", property(lambda program: program.kernels, lambda *_: None))
    monkeypatch.setattr(tune, "interleaved", timed)
    assert dynfuse("tune", "block.onnx", "--json")["kept"] == kept


def test_holding_the_cuts_in_place_changes_no_kernel(shared):
    graph = df.load(shared / "models/vww_96_int8.tflite")
    plain = df.generate(graph, "avx2")
    ends = frozenset(kernel.report.seams[-1] for kernel in plain.kernels)
    tuning.write(
        Path("held.json"), Subject.of(graph, graph.default_shapes, named("avx2"), None), Steering(cut_after=ends)
    )
    assert [x.function for x in df.generate(graph, "avx2", tuning="held.json").kernels] == [
        x.function for x in plain.kernels
    ]


def test_a_wrong_candidate_is_not_kept(monkeypatch):
    rig(monkeypatch, [Steering(tiles={"expand": (3, 1)})], cheaper_when_tuned)
    run = df.Model.run

    def faulty(model, inputs):
        return {name: x + (tiles_of(model.program)["expand"] == (3, 1)) for name, x in run(model, inputs).items()}

    monkeypatch.setattr(df.Model, "run", faulty)
    report = dynfuse("tune", "block.onnx", "--json")
    assert report["kept"] == 0 and len(report["wrong"]) == 1


def test_an_interruption_keeps_what_was_won(monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    rig(monkeypatch, [Steering(tiles={"expand": (3, 1)})], cheaper_when_tuned)
    step = tune.Search.step
    monkeypatch.setattr(tune.Search, "step", lambda self: step(self) and signal.raise_signal(signal.SIGINT))
    assert dynfuse("tune", "block.onnx", "--json")["ended"] == "interrupted"
    assert tiles_of(generated("cpu"))["expand"] == (3, 1)


@pytest.mark.parametrize("target", ["cpu", "opencl"], indirect=True)
def test_a_real_trial_changes_kernels_and_not_results(target, feeds):
    search = tune.Search(df.load("block.onnx"), feeds, target, 1, None)
    assert search.step() and search.tried and not search.wrong


def test_the_time_limit_ends_it_behind_a_progress_bar():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "dynfuse.cli", "tune", "block.onnx", "--seconds", "1.5", "--json"]
    printed = subprocess.check_output(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"})
    assert "━".encode() in os.read(screen, 4096) and json.loads(printed)["ended"] == "the time is up"
    os.close(screen)
    os.close(terminal)
