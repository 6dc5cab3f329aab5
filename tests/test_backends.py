"""Each backend runs a hand-made program, and says what is missing when it cannot."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import handmade
import numpy as np
import pytest
from handmade import chain, chained, sample, script, single

import dynfuse as df
from dynfuse.backends import compiler, emulated, host, sources
from dynfuse.ir.machine import Cpu
from dynfuse.ir.program import Port

every_backend = pytest.mark.parametrize("target", ["cpu", "neon", "opencl"], indirect=True)
cpu_backends = pytest.mark.parametrize("target", ["cpu", "neon"], indirect=True)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_kernels_run_in_order_with_their_own_weights(target, threads):
    x = sample()
    np.testing.assert_array_equal(df.Model(chain(target), threads)(x), chained(x))


@every_backend
def test_empty_ports_and_no_kernels(target):
    program = handmade.program(handmade.machine_of(target), [], shape=(0, 3), arena_bytes=0)
    model, x = df.Model(replace(program, weights=np.zeros(0, np.uint8))), np.zeros((0, 3), np.float32)
    assert model(x).shape == (0, 3)
    assert model.time_kernels(x, repeats=2) == []


@every_backend
def test_a_failed_check_is_an_error_that_spoils_nothing(target):
    model, x, out = df.Model(handmade.checked(target)), np.abs(sample()), sample(1)
    with pytest.raises(df.Error, match="negative"):
        model(-x, out=out)
    np.testing.assert_array_equal(out, sample(1))
    np.testing.assert_array_equal(model(x), 2 * x)
    assert [port.name for port in model.outputs] == ["y"]


@every_backend
def test_kernel_times_follow_the_work(target):
    machine, arguments = handmade.machine_of(target), (handmade.read("input"), handmade.written("output"))
    statements = {
        "quick": "y[i] = x[i]",
        "slow": "float s = 0; for (int k = 0; k < 3000; k++) s = s * x[i] + 1; y[i] = s",
    }
    kernels = [handmade.kernel(machine, name, statement, arguments) for name, statement in statements.items()]
    quick, slow = df.Model(handmade.program(machine, kernels)).time_kernels(sample() / 10, repeats=7)
    assert 0 <= quick < slow < 1


@every_backend
def test_calls_from_many_threads_stay_apart(target):
    model, calls = df.Model(chain(target), 2), 2 if target == "neon" else 200

    def serve(number):
        x = sample(number)
        return all(np.array_equal(model(x), chained(x)) for _ in range(calls))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))


@cpu_backends
def test_a_kernel_runs_alone_on_any_part_of_its_window(target):
    model, x, y = df.Model(chain(target)), sample(), np.zeros(handmade.SHAPE, np.float32)
    whole = x[::-1, ::-1] * 3
    model.run_kernel(1, x, y, window=(2, 5, 3, 10))
    np.testing.assert_array_equal(y[2:5, 3:], whole[2:5, 3:])
    assert np.count_nonzero(y) == 3 * 7
    for window in [(0, 2, 0, 10), (2, 5, 0, 3), (5, 5, 0, 10), (5, 12, 0, 10)]:
        model.run_kernel(model.kernels[1], x, y, window=window)
    np.testing.assert_array_equal(y, whole)


def test_a_kernel_alone_refuses_what_does_not_fit():
    model, x = df.Model(chain()), sample()
    for window in [(0, 13, 0, 10), (-1, 2, 0, 10), (3, 2, 0, 10), (0, 1), (0, 1.5, 0, 1)]:
        with pytest.raises(df.Error, match=r"within \(0, 12, 0, 10\)"):
            model.run_kernel(0, x, x.copy(), window=window)
    for tensors in [(x,), (x, x[1:]), (x, x.T)]:
        with pytest.raises(df.Error, match=r"\[480, 480\] bytes"):
            model.run_kernel(0, *tensors)
    with pytest.raises(df.Error, match="3 kernels"):
        model.run_kernel(3, x, x.copy())


def test_a_missing_instruction_set_is_refused():
    with pytest.raises(df.Error, match="needs avx9000"):
        df.Model(replace(chain(), required_features=frozenset({"avx9000"})))


@pytest.mark.needs("qemu")
def test_the_emulated_core_has_only_the_required_features():
    assert emulated.emulated_core(frozenset({"asimd", "asimddp", "i8mm"})) == "max"
    if host.cpu().architecture != "aarch64":
        dot = single("neon", '__asm__ volatile("sdot v0.4s, v0.16b, v0.16b" ::: "v0"); y[i] = x[i]')
        dot, x = replace(dot, flags=("-march=armv8.2-a+dotprod",)), sample()
        np.testing.assert_array_equal(df.Model(replace(dot, required_features=frozenset({"asimddp"})))(x), x)
        with pytest.raises(df.Error, match="Illegal instruction"):
            df.Model(dot)(x)


def test_a_compilers_complaint_reaches_the_error():
    with pytest.raises(df.Error, match="no_such_name"):
        df.Model(single("cpu", "y[i] = no_such_name"))


def test_missing_tools_say_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-cc -O1")
    with pytest.raises(df.Error, match="CC is 'no-such-cc -O1'"):
        df.Model(chain())
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compiler.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(df.Error, match=r"dynfuse\[zig\]"):
        df.Model(chain())
    with pytest.raises(df.Error, match="gcc-aarch64-linux-gnu"):
        compiler.for_aarch64()
    with pytest.raises(df.Error, match="qemu-user"):
        emulated.EmulatedExecutable(chain("neon"), 1)


@pytest.mark.needs("clang")
def test_cc_is_honoured(monkeypatch):
    monkeypatch.setenv("CC", "clang -DFROM_CC=5")
    assert np.all(df.Model(single("cpu", "y[i] = FROM_CC + 0 * __clang__"))(sample()) == 5)


@pytest.mark.needs("module:ziglang")
def test_zig_stands_in_for_a_system_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compiler.native().is_zig
    np.testing.assert_array_equal(df.Model(chain(), 2)(sample()), chained(sample()))
    assert compiler.zig_flags(["-march=armv8.2-a+dotprod+fp16"]) == ["-mcpu=generic+v8_2a+dotprod+fullfp16"]


def test_translation_units_hold_each_function_once():
    kernels = chain().kernels
    assert sources.joined(kernels).count("void mirror(") == sources.joined(kernels).count("#include <stdint.h>") == 1
    assert sorted(kernel.symbol for group in sources.balanced(kernels, 8) for kernel in group) == ["add", "mirror"]


def test_the_host_is_described():
    cpu = host.cpu()
    assert isinstance(cpu, Cpu) and 8 << 10 <= cpu.l1_bytes < cpu.l2_bytes
    assert {"x86_64": "sse2", "aarch64": "asimd"}[cpu.architecture] in cpu.features


@pytest.mark.parametrize("name", ["c", "opencl"])
def test_a_program_dumps_its_sources_and_launches(name, tmp_path):
    program = replace(chain(name), inputs=(Port("a/b\n", handmade.SHAPE, "float32"),))
    program.write(tmp_path / "new")
    summary = json.loads((tmp_path / "new/program.json").read_text())
    second = summary["kernels"][1]
    assert summary["inputs"][0]["name"] == "a/b\n" and second["arguments"][0]["place"] == 512
    assert np.all(np.fromfile(tmp_path / "new" / second["weights"], np.float32) == 3)
    assert (tmp_path / "new" / second["source"]).read_text() == program.kernels[1].source
    if name == "c":
        subprocess.run(["cc", *summary["flags"], "-c", second["source"]], cwd=tmp_path / "new", check=True)
    else:
        assert (second["global_size"], second["local_size"]) == (120, 8)


@pytest.mark.needs("opencl")
class TestOpenCL:
    @pytest.fixture(scope="class")
    @staticmethod
    def model():
        return df.Model(chain("opencl"))

    @staticmethod
    def upload(model, x):
        import pyopencl.array

        return pyopencl.array.to_device(model.queue, x)

    def test_device_arrays_go_in_and_come_out(self, model):
        inputs = [sample(seed) for seed in range(4)]
        results = [model(model(self.upload(model, x))) for x in inputs]
        for x, result in zip(inputs, results, strict=True):
            assert result.queue == model.queue
            np.testing.assert_array_equal(result.get(), chained(chained(x)))
        np.testing.assert_array_equal(model(inputs[0]), chained(inputs[0]))

    def test_an_array_made_from_a_result_has_its_own_memory(self, model):
        result = model(self.upload(model, sample()))
        doubled = result * 2
        np.testing.assert_array_equal([result.get(), doubled.get()], [chained(sample()), 2 * chained(sample())])

    def test_slices_of_device_arrays(self, model):
        stack = sample(0, (3, *handmade.SHAPE))
        on_device = self.upload(model, stack)
        np.testing.assert_array_equal(model(on_device[1]).get(), chained(stack[1]))
        model(on_device[1], out=on_device[2])
        model(stack[2], out=on_device[0])
        np.testing.assert_array_equal(on_device.get(), [chained(stack[2]), stack[1], chained(stack[1])])

    def test_unusable_device_arrays_are_refused(self, model):
        import pyopencl as cl

        x = self.upload(model, sample())
        with pytest.raises(df.Error, match="overlaps"):
            model(x, out=x)
        with pytest.raises(df.Error, match="dense"):
            model(self.upload(model, sample(0, (10, 12))).T)
        with pytest.raises(df.Error, match="another queue"):
            model(x.with_queue(cl.CommandQueue(x.context)))
        with pytest.raises(df.Error, match="another OpenCL context"):
            model(cl.array.to_device(cl.CommandQueue(cl.Context([model.queue.device])), sample()))
        with pytest.raises(df.Error, match="target='opencl'"):
            df.Model(chain())(x)

    def test_checks_apply_to_device_arrays(self, model):
        checked, x = df.Model(handmade.checked("opencl")), np.abs(sample())
        with pytest.raises(df.Error, match="negative"):
            checked(self.upload(model, -x))
        np.testing.assert_array_equal(checked(self.upload(model, x)).get(), 2 * x)

    def test_images_mirror_their_buffers(self):
        model = df.Model(handmade.with_images())
        for seed in range(2):
            np.testing.assert_array_equal(model(sample(seed)), sample(seed) + 3)

    def test_kernels_are_built_with_their_own_options(self):
        program = single("opencl", "y[i] = VALUE", options=("-DVALUE=7",))
        assert np.all(df.Model(program)(sample()) == 7)
        with pytest.raises(df.Error, match="VALUE"):
            df.Model(single("opencl", "y[i] = VALUE"))

    def test_a_named_gpu_is_lowered_to_the_devices_limits(self):
        from dynfuse.backends.opencl_device import chosen_device

        device, wanted = chosen_device(), handmade.machine_of("opencl:mali-g78")
        limited = device.limited(replace(wanted, local_bytes=1 << 40, max_work_group=1 << 20))
        assert limited.name == wanted.name
        assert (limited.local_bytes, limited.max_work_group) == (
            device.machine.local_bytes,
            device.machine.max_work_group,
        )

    def test_a_forked_child_gets_an_error(self):
        said = script("""
            model = df.Model(chain("opencl"))
            model(sample())
            if not (child := os.fork()):
                for attempt in (lambda: model(sample()), lambda: df.Model(chain("opencl"))):
                    try:
                        attempt()
                    except df.Error as error:
                        print(error)
                del model
                sys.exit()
            status = os.waitpid(child, 0)[1]
            assert status == 0, status
            assert np.array_equal(model(sample()), chained(sample()))
        """)
        assert said.count("spawn") == 2

    def test_no_device_says_what_to_install(self, monkeypatch):
        from dynfuse.backends import opencl_device

        monkeypatch.setattr(opencl_device, "_PROBE", "this does not build")
        with pytest.raises(df.Error, match="pocl-opencl-icd"):
            opencl_device._choose.__wrapped__()
