"""The `amx` target. Its binaries run under amx_emulation.py, unless this processor has AMX."""

import random
import re
import subprocess
import sys

import amx_emulation
import numpy as np
import pytest
from amx_emulation import HAS_TILES, NEEDS, counter, emulated
from click.testing import CliRunner
from comparison import check, check_sanitized
from example import Example, floats, integers, scales, side_by_side
from graphs import build, draw_script
from test_export import shell

import dynfuse as df
from dynfuse.backends import host
from dynfuse.cli import main
from dynfuse.codegen.isa import instruction_set
from dynfuse.codegen.isa.amx import FEATURES, configuration
from dynfuse.codegen.targets import named
from dynfuse.export import features
from dynfuse.peaks import Peaks

runs = pytest.mark.needs(*NEEDS)


def quantized(g, x, shape, zero=0, **window):
    """A convolution, or with two dimensions a GEMM, whose results spread over their whole range."""
    seed, outputs = len(g.tensors), shape[0] if len(shape) == 4 else shape[1]
    scale = 0.02 / np.sqrt(np.prod(shape) / outputs)
    quant = df.Quant(scale, zero) if np.ndim(zero) == 0 else df.Quant(scales(seed, outputs, scale), zero)
    weights = g.constant(integers(seed, shape, "uint8" if np.max(zero) > 127 else "int8"), quant=quant)
    sums = (g.conv2d if len(shape) == 4 else g.gemm)(x, weights, **window)
    return g.quantize(sums, x.quant, x.dtype, bias=integers(seed, outputs, "int32", -3000, 3000))


def image(g, shape, dtype="uint8"):
    if dtype == "float32":
        return g.given(floats(len(g.tensors), shape, special=True))
    return g.given(integers(len(g.tensors), shape, dtype), df.Quant(0.05, 120 if dtype == "uint8" else -7))


def block(size=14, channels=64, wide=192, dtype="int8"):
    g = Example()
    x = image(g, (1, size, size, channels), dtype)
    filters = g.constant(integers(1, (3, 3, wide), "int8"), quant=df.Quant(0.004))
    y = g.quantize(g.depthwise_conv2d(quantized(g, x, (wide, 1, 1, channels)), filters, padding="same"), x.quant, dtype)
    g.output(g.add(quantized(g, y, (channels, 1, 1, wide)), x, quant=x.quant))
    return g


def byte_cases():
    """Each has a strip, a span or a chunk that does not come out even, in a way of its own."""
    g = Example()
    g.output(quantized(g, image(g, (1, 67, 68), "int8"), (68, 37)))  # a short last row, and spans that overlap
    g.output(quantized(g, image(g, (2, 7, 7, 24)), (20, 3, 3, 24), 140, padding="same"))  # strips of two rows
    g.output(quantized(g, image(g, (1, 9, 37, 8)), (40, 2, 3, 8), np.arange(40) - 20, stride=(1, 2), dilation=(2, 1)))
    g.output(quantized(g, image(g, (1, 5, 6, 15)), (51, 2, 2, 5), groups=3))
    g.output(quantized(g, g.transpose(image(g, (1, 3, 9, 40)), (0, 2, 3, 1)), (16, 5, 5, 3), stride=2, padding="same"))
    g.output(quantized(g, g.transpose(image(g, (1, 5, 6, 16)), (0, 2, 1, 3)), (16, 1, 1, 16)))  # unevenly spaced
    g.output(g.pool2d(quantized(g, image(g, (1, 7, 7, 12)), (36, 1, 1, 12)), "max", 7))  # each pixel must come once
    return side_by_side([g, block(19, 20, 72, "uint8"), block(5)])


def float_cases():
    """With NaNs, which must not meet a weight that is only padding."""
    g = Example("bf16")
    g.output(g.gemm(image(g, (35, 34), "float32"), floats(1, (34, 19))))
    y = g.conv2d(
        image(g, (1, 13, 22, 3), "float32"), floats(2, (33, 3, 3, 3), scale=0.2), floats(3, 33), padding="same"
    )
    g.output(g.conv2d(g.depthwise_conv2d(y, floats(4, (3, 3, 33), scale=0.3)), floats(5, (16, 1, 1, 33), scale=0.2)))
    g.output(g.conv2d(image(g, (1, 6, 5, 40), "float32"), floats(6, (24, 3, 2, 40), scale=0.1), padding="same"))
    return g


def instructions(example, target="amx"):
    return [
        x for kernel in df.generate(example, target, **example.options).kernels for x in kernel.report.micro_kernels
    ]


@runs
@pytest.mark.parametrize(("cases", "used"), [(byte_cases, {"tdpbusd", "tdpbssd"}), (float_cases, {"tdpbf16ps"})])
def test_awkward_shapes_match_the_reference_on_any_number_of_threads(cases, used):
    with emulated(eager=True):
        example, before = cases(), counter("multiplies")
        on_tiles = [x for x in instructions(example) if x.startswith("tdp")]
        contractions = [x for x in example.live() if x.component and x.component.kind in ("conv2d", "gemm")]
        assert set(on_tiles) == used and len(on_tiles) == len(contractions)
        check(example, "amx", fuse=True)
        assert HAS_TILES or counter("multiplies") > before


@runs
def test_an_infinity_stays_one_wherever_it_lies_in_a_reduction():
    """It would be NaN if two loads overlapped, and it met a weight of zero."""
    g, x = df.Graph(), np.diag(np.full(34, np.inf, np.float32))
    g.output(g.gemm(g.input("x", x.shape), np.ones((34, 16), np.float32)))
    with emulated(eager=True):
        model = df.compile(g, target="amx", precision="bf16")
        assert model.kernels[0].report.micro_kernels == ("tdpbf16ps",) and np.isposinf(model(x)).all()


@runs
@pytest.mark.needs("setarch")
def test_no_tile_reaches_outside_its_tensor_or_ring():
    with emulated(eager=True):
        check_sanitized(byte_cases(), "amx")


@runs
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_generated_graphs(precision):
    scripts = (draw_script(random.Random(f"amx {precision} {number}")) for number in range(1000))
    with emulated(eager=True):
        examples = (build(lines, precision) for lines in scripts if re.search(r"g\.(conv2d|gemm)", "".join(lines)))
        tiled = (x for x in examples if any(name.startswith("tdp") for name in instructions(x)))
        check(side_by_side([next(tiled) for _ in range(3)]), "amx", fuse=True, threads=(2,))


@runs
@pytest.mark.needs("clang", "module:ziglang")
@pytest.mark.parametrize(
    "compiler", ["clang", f"'{sys.executable}' -m ziglang cc -mcpu=baseline"], ids=["clang", "zig"]
)
def test_other_compilers(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    with emulated():
        check(block(), "amx", fuse=True, threads=(2,))


def test_deep_contractions_go_to_the_tiles_and_shallow_or_lone_ones_stay():
    assert instructions(block()) == ["tdpbssd", "vpdpbusd", "tdpbusd"]
    assert instructions(block(56, 24, 144)) == ["vpdpbusd", "vpdpbusd", "tdpbusd"]
    g = Example()
    g.output(quantized(g, image(g, (1, 1280)), (1280, 1000)))
    g.output(g.gemm(g.given(floats(0, (64, 256))), floats(1, (256, 64))))
    g.output(quantized(g, image(g, (1, 14, 14, 256)), (64, 1, 1, 256), settings=df.DirectConv2dSettings(m0=4)))
    assert sorted(instructions(g)) == ["fma", "vpdpbusd", "vpdpbusd"]


def test_a_kernel_whose_stages_agree_shapes_its_tiles_once_and_releases_them():
    (kernel,) = df.generate(block(), "amx").kernels
    statements = re.findall(r'^( +)__asm__ volatile\("(\w+)', kernel.function, re.MULTILINE)
    assert [name for indent, name in statements if len(indent) == 4] == ["ldtilecfg", "tilerelease"]
    assert kernel.function.count("ldtilecfg") == 1 and "static" not in kernel.function


def test_the_default_target_leaves_the_tiles_alone(monkeypatch):
    monkeypatch.setattr(host, "features", lambda: named("amx").features)
    assert not instruction_set(host.cpu.__wrapped__()).tile_atoms
    monkeypatch.setattr(host, "UNTESTED", frozenset())
    assert instruction_set(host.cpu.__wrapped__()).tile_atoms


@runs
def test_a_processor_without_amx_is_told_so(monkeypatch):
    monkeypatch.setattr(host, "features", lambda: named("amx").features - FEATURES)
    with pytest.raises(df.Error, match="target 'amx' needs amx_bf16, amx_int8, amx_tile, which this processor lacks"):
        df.compile(block(), target="amx")


@runs
def test_a_process_that_linux_refuses_falls_back(monkeypatch):
    assert host.tiles_are_granted() == HAS_TILES
    monkeypatch.setattr(host, "features", lambda: named("amx").features)
    monkeypatch.setattr(host, "tiles_are_granted", lambda: False)
    with pytest.warns(UserWarning, match="so the target is 'avx512:sapphirerapids'"):
        model = df.compile(example := block(), target="amx")
    np.testing.assert_array_equal(model(*example.arrays.values()), df.compile(example)(*example.arrays.values()))
    with pytest.raises(df.Error, match="Linux does not let this process use AMX"):
        df.Model(df.generate(example, "amx"))


@runs
def test_the_peak_is_the_tiles():
    with emulated():
        before = counter("multiplies")
        assert Peaks(df.compile(block(), target="amx", threads=1)).multiplies_per_second("uint8") > 0
        assert HAS_TILES or counter("multiplies") > before


USER = """
#include <stdio.h>
#include "model.h"
long __wrap_syscall(long number, long request, long feature) {
    return number == 158 && request == 0x1023 && feature == 18 && GRANTED ? 0 : -1;
}
__attribute__((destructor)) static void report(void) { printf("%d", model_uses_amx()); }
"""


@pytest.mark.needs(*NEEDS, "make")
def test_an_export_uses_the_tiles_only_where_it_may(tmp_path, monkeypatch):
    """The processor's answers are replaced, and so are Linux's but for a real processor's."""
    example = block()
    example.arrays["x0"].tofile(tmp_path / "in.bin")
    expected = df.compile(example)(*example.arrays.values()).tobytes()
    with emulated():
        model = df.compile(example, target="amx")

    def uses_amx(granted, emulator=()):
        model.export(tmp_path)
        (tmp_path / "user.c").write_text(USER)
        replaced = [] if granted and HAS_TILES else ["-Wl,--wrap=syscall"]
        linked = " ".join(["user.c", f"-DGRANTED={granted:d}", *replaced, *emulator])
        shell(tmp_path, "make", "CC=gcc", "THREADS=0", "CFLAGS=-Wall -Wextra -Werror", f"LDFLAGS={linked}")
        said = shell(tmp_path, "./run", "in.bin", "out.bin")
        assert (tmp_path / "out.bin").read_bytes() == expected
        return said == "1"

    assert uses_amx(granted=True) == HAS_TILES
    monkeypatch.setattr(features, "PROBES", features.PROBES | dict.fromkeys(FEATURES, "1"))
    assert not uses_amx(granted=False)
    assert uses_amx(granted=True, emulator=[str(amx_emulation.SOURCE)])


def test_the_command_exports_both_sets_of_kernels(shared, tmp_path):
    path = shared / "models/kws_ref_model.tflite"
    said = CliRunner().invoke(main, ["export", str(path), "-o", str(tmp_path), "--target", "amx"])
    assert said.exit_code == 0, said.output
    programs = [df.generate(df.load(path), target) for target in ("amx", "avx512:sapphirerapids")]
    symbols = {f"model_{kernel.symbol}" for program in programs for kernel in program.kernels}
    assert {file.stem for file in (tmp_path / "kernels").iterdir()} == symbols


def record(changes):
    shapes = configuration({0: (16, 16), 1: (16, 16), 2: (16, 16), 3: (8, 16)})
    shapes[list(changes)] = list(changes.values())
    return ", ".join(map(str, shapes))


FAULTS = [
    ({}, "tdpbusd %tmm2, %tmm1, %tmm0", ""),
    ({0: 2}, "", "no such palette"),
    ({40: 1}, "", "reserved byte"),
    ({16: 68}, "", "too large"),
    ({48: 0}, "", "rows or bytes"),
    ({}, "tilezero %tmm4", "not configured"),
    ({}, "tilerelease; tilezero %tmm0", "not configured"),
    ({16: 62}, "tileloadd (%rsp,%rax), %tmm0", "whole words"),
    ({}, "tdpbusd %tmm3, %tmm1, %tmm0", "do not match"),
    ({}, "tdpbf16ps %tmm2, %tmm3, %tmm0", "do not match"),
    ({}, ".byte 0xc4, 0xe2, 0x71, 0x5e, 0xc1", "named twice"),  # which no assembler takes
]


@runs
def test_the_emulator_faults_where_the_processor_does(tmp_path):
    cases = "".join(
        f'case {n}: __asm__("ldtilecfg (%0)" :: "r"((const char[]){{{record(changes)}}}) : "memory"); '
        f'__asm__("{code}"); break;\n'
        for n, (changes, code, _) in enumerate(FAULTS)
    )
    head = "#include <stdlib.h>\n#include <unistd.h>\nint main(int count, char **words) { syscall(158, 0x1023, 18);"
    (tmp_path / "main.c").write_text(f"{head} switch (atoi(words[1])) {{{cases}}} }}")
    shell(tmp_path, "gcc", "main.c", *[str(amx_emulation.SOURCE)] * (not HAS_TILES))
    for number, (_, _, fault) in enumerate(FAULTS):
        done = subprocess.run(["./a.out", str(number)], cwd=tmp_path, capture_output=True, text=True)
        assert bool(done.returncode) == bool(fault) and (HAS_TILES or fault in done.stderr)
