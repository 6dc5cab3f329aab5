"""An exported project builds without Python, and gives the results that Python does."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import handmade
import numpy as np
import pytest
from click.testing import CliRunner
from comparison import differences
from handmade import chain, chained, sample, single
from test_gpu import block, quantised_block

import dynfuse as df
from dynfuse.backends import compiler, host
from dynfuse.cli import main
from dynfuse.export import export, features
from dynfuse.ir.program import Port

pytestmark = pytest.mark.needs("make")
STRICT = "CFLAGS=-Wall -Wextra -pedantic -Werror"


def shell(folder, *command, fails=False, **environment):
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


def built(program, folder, *options, **arguments):
    export(program, folder, **arguments)
    shell(folder, "make", STRICT, *options)
    return folder


def result(folder, x, *options, runner=("./run",)):
    x.tofile(folder / "in.bin")
    shell(folder, *runner, "in.bin", "out.bin", *options)
    return np.fromfile(folder / "out.bin", np.float32).reshape(x.shape)


def runner_for(target):
    emulate = target == "neon" and host.cpu().architecture != "aarch64"
    return ("qemu-aarch64", "-cpu", "cortex-a72", "./run") if emulate else ("./run",)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return built(chain(), tmp_path_factory.mktemp("export") / "a b'é", prefix="first")


def test_run_maps_files_and_times_itself(project):
    for options in [(), ("--threads", "3"), ("--weights", "weights.bin")]:
        np.testing.assert_array_equal(result(project, sample(), *options), chained(sample()))
    assert "of 5 runs" in shell(project, "./run", "in.bin", "out.bin", "--time", "5")


def test_run_refuses_bad_arguments(project):
    for size in (479, 481):
        (project / "wrong.bin").write_bytes(bytes(size))
        assert "exactly 480 bytes" in shell(project, "./run", "wrong.bin", "out.bin", fails=True)
    assert "No such file" in shell(project, "./run", "absent.bin", "out.bin", fails=True)
    assert "usage" in shell(project, "./run", fails=True)
    assert "from 1 to 1024" in shell(project, "./run", "--threads", "0", "a", "b", fails=True)


@pytest.mark.needs("g++", "nm")
def test_two_models_link_into_one_cpp_program_without_threads_or_malloc(project, tmp_path):
    built(single("cpu", "y[i] = x[i] + w[0]"), tmp_path / "two", prefix="second")
    (tmp_path / "main.cpp").write_text("""
        #include "first.h"
        #include "second.h"
        static char arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES];
        static float x[120] = {1}, y[120], z[120];
        int main() {
            if (first_run(first_weights, arena + 1, x, y) || second_run(second_weights, arena, y, z)) return 1;
            return z[0] != 9 || !first_run(first_weights + 4, arena, x, y);
        }
    """)
    libraries = [str(project / "libfirst.a"), "two/libsecond.a"]
    shell(tmp_path, "g++", "-Wall", "-Wextra", "-Werror", "main.cpp", f"-I{project}", "-Itwo", *libraries)
    shell(tmp_path, "./a.out")
    needed = shell(tmp_path, "nm", "-u", "a.out")
    assert "pthread" not in needed and "alloc" not in needed
    defined = shell(project, "nm", "-g", "--defined-only", "-j", "libfirst.a").split()
    assert all(name.startswith("first_") for name in defined if not name.endswith(":"))


@pytest.mark.needs("clang")
def test_clang_with_no_threads_and_outside_weights(tmp_path):
    built(chain(), tmp_path, "CC=clang", "THREADS=0", embed_weights=False)
    np.testing.assert_array_equal(result(tmp_path, sample()), chained(sample()))
    np.zeros(128, np.float32).tofile(tmp_path / "weights.bin")
    np.testing.assert_array_equal(result(tmp_path, sample()), sample())


@pytest.mark.needs("cmake")
@pytest.mark.parametrize("target", ["cpu", "opencl"], indirect=True)
def test_cmake(target, tmp_path):
    export(chain(target), tmp_path / "a b")
    shell(tmp_path, "cmake", "-S", "a b", "-B", "build")
    shell(tmp_path, "cmake", "--build", "build")
    np.testing.assert_array_equal(result(tmp_path / "build", sample()), chained(sample()))


@pytest.mark.parametrize("target", ["cpu", "neon", "opencl"], indirect=True)
def test_checks_and_names_stay_text(target, tmp_path):
    program = replace(handmade.checked(target), inputs=(Port('*/ ??/\n"é\\', handmade.SHAPE, "float32"),))
    x, runner = np.abs(sample()), runner_for(target)
    np.testing.assert_array_equal(result(built(program, tmp_path), x, runner=runner), 2 * x)
    (-x).tofile(tmp_path / "in.bin")
    assert program.checks[0] in shell(tmp_path, *runner, "in.bin", "out.bin", fails=True)


@pytest.mark.needs("opencl", "clang")
def test_opencl_images(tmp_path):
    np.testing.assert_array_equal(result(built(handmade.with_images(), tmp_path, "CC=clang"), sample()), sample() + 3)


@pytest.mark.needs("oclgrind")
@pytest.mark.parametrize("example", [lambda: block("f16", (1, 4, 5, 8), 8), quantised_block], ids=["half", "dot"])
def test_opencl_uses_no_extension_that_only_the_compiler_announces(tmp_path, example):
    g, prefix = example(), Path(shutil.which("oclgrind")).resolve().parents[1]
    (tmp_path / "oclgrind.icd").write_text(str(prefix / "lib/oclgrind/liboclgrind-rt-icd.so"))
    program, (x,) = df.generate(g, "opencl:mali-g78", **g.options), g.arrays.values()
    x.tofile(built(program, tmp_path) / "in.bin")
    assert shell(tmp_path, "./run", "in.bin", "out.bin", OCL_ICD_VENDORS=str(tmp_path / "oclgrind.icd")) == ""
    (y,) = program.outputs
    assert not differences(g, {y.name: np.fromfile(tmp_path / "out.bin", y.dtype).reshape(y.shape)})


@pytest.mark.needs("qemu", "qemu-aarch64")
def test_an_older_processor_is_told_what_it_lacks(tmp_path):
    built(
        replace(chain("neon"), required_features=frozenset({"asimd", "asimddp", "i8mm"})), tmp_path, "LDFLAGS=-static"
    )
    np.testing.assert_array_equal(
        result(tmp_path, sample(), runner=("qemu-aarch64", "-cpu", "max", "./run")), chained(sample())
    )
    said = shell(tmp_path, "qemu-aarch64", "-cpu", "cortex-a72", "./run", "in.bin", "out.bin", fails=True)
    assert said == "run: this processor lacks asimddp i8mm\n"


def test_feature_probes_agree_with_the_system(tmp_path):
    spelling = "has(" if host.cpu().architecture == "x86_64" else "HAS("
    known = frozenset(name for name, probe in features.PROBES.items() if probe.startswith(spelling))
    lacking = sorted(known - host.features())
    built(replace(chain(), required_features=known), tmp_path)
    sample().tofile(tmp_path / "in.bin")
    assert shell(tmp_path, "./run", "in.bin", "out.bin", fails=bool(lacking)).split()[4:] == lacking


@pytest.mark.needs("module:ziglang")
def test_zig_builds_it_with_no_system_compiler(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("make", "rm", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    export(chain(), tmp_path)
    shell(tmp_path, "make", f"ZIG={shlex.quote(sys.executable)} -m ziglang", PATH=str(tools))
    np.testing.assert_array_equal(result(tmp_path, sample(), "--threads", "2"), chained(sample()))


def test_only_an_earlier_export_is_replaced(tmp_path):
    export(chain(), tmp_path)
    (tmp_path / "kernels/mine.c").write_text("int mine;")
    df.Model(single("cpu", "y[i] = x[i]")).export(tmp_path)
    assert sorted(path.name for path in (tmp_path / "kernels").iterdir()) == ["mine.c", "model_only.c"]
    (tmp_path / "Makefile").write_text("mine:")
    with pytest.raises(df.Error, match="Makefile is not from an earlier export"):
        export(chain(), tmp_path)
    assert (tmp_path / "Makefile").read_text() == "mine:"
    with pytest.raises(df.Error, match="cannot write"):
        export(chain(), tmp_path / "Makefile/inside")


@pytest.mark.parametrize("prefix", ["", "2fast", "a-b", "a\n", "df", "dynfuse_runtime", "é"])
def test_a_prefix_must_be_an_identifier(prefix, tmp_path):
    with pytest.raises(df.Error, match="C identifier"):
        export(chain(), tmp_path, prefix=prefix)


def test_mobilenet_is_under_300_kb_of_code(shared):
    """The JIT's library holds the same kernels as an export, and other tests have already compiled it."""
    program = df.generate(df.load(shared / "models/tf2_mobilenet_v2_1.0_224_ptq.tflite"))
    assert len(compiler.program_binary(compiler.native(), program, ["-shared"])) < 300_000


@pytest.mark.parametrize("target", ["cpu", "neon", "opencl"], indirect=True)
def test_the_command_exports_a_network_that_equals_the_jit(target, shared, tmp_path):
    path = shared / "models/kws_ref_model.tflite"
    said = CliRunner().invoke(main, ["export", str(path), "-o", str(tmp_path), "--target", target, "--prefix", "kws"])
    assert said.exit_code == 0, said.output
    shell(tmp_path, "make", "CFLAGS=-Wall -Wextra -Werror")
    model = df.compile(df.load(path), target=target)
    x = np.random.default_rng(0).integers(-128, 128, model.program.inputs[0].shape, np.int8)
    x.tofile(tmp_path / "in.bin")
    shell(tmp_path, *runner_for(target), "in.bin", "out.bin")
    assert (tmp_path / "out.bin").read_bytes() == model(x).tobytes()
