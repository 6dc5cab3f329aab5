"""Model the NEON kernels' hot loops with llvm-mca, and count their spills. It needs no Arm processor.

    apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross llvm-19
    python benchmarks/neon.py MODEL [MODEL ...]

A hot loop is an innermost one over a convolution's reduction. Its share of the peak is the time that llvm-mca gives
for its multiplies alone, over the time for the whole loop. Caches are not modelled.
"""

import re
import shlex
import subprocess
from pathlib import Path

import click

import dynfuse as df
from dynfuse.backends import sources
from dynfuse.cli import options
from dynfuse.cli.display import print_table
from dynfuse.ir.program import C_FLAGS

CORES = ("cortex-a76", "neoverse-n1", "cortex-a53", "cortex-a72")
MULTIPLY = re.compile(r"(fmla|sdot|smmla|smlal2?)\s")
BRANCH = re.compile(r"(b\.?\w\w|cbn?z)\s.*\.L")
STORE, SPILL = re.compile(r"st"), re.compile(r"(ld|st)\w+\s+[qv{].*\[(sp|x29)")
LEAST_MULTIPLIES = 16  # fewer belong to a partial tile, or to a single pixel


def hot_loops(assembly):
    """Each is a list of instructions from a label to the branch back, with multiplies and with no result stored."""
    label, lines = None, []
    for line in map(str.strip, assembly.splitlines()):
        if named := re.match(r"(\.L\w+):", line):
            label, lines = named[1], []
        elif line and not line.startswith((".", "/", "#")) and not BRANCH.match(line):
            lines.append(line)
        if not (BRANCH.match(line) and line.split()[-1] == label):
            continue
        stores_results = any(STORE.match(line) and not SPILL.match(line) for line in lines)
        if sum(map(bool, map(MULTIPLY.match, lines))) >= LEAST_MULTIPLIES and not stores_results:
            yield list(lines)


def cycles(mca, core, loops):
    text = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(lines) + "\n# LLVM-MCA-END\n" for lines in loops)
    command = [*mca, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=50", "-all-views=false", "-summary-view"]
    report = subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout
    return [int(total) for total in re.findall(r"Total Cycles:\s+(\d+)", report)]


def modelled(path, core, cc, mca):
    program = df.generate(options.loaded_static(path, (), ()), f"neon:{core}")
    command = [*cc, *C_FLAGS, *program.flags, "-S", "-o", "-", "-xc", "-"]
    assembly = subprocess.check_output(command, input=sources.joined(program.kernels), text=True)
    loops = list(hot_loops(assembly))
    multiplies = [[line for line in lines if MULTIPLY.match(line)] for lines in loops]
    shares = sorted(a / b for a, b in zip(cycles(mca, core, multiplies), cycles(mca, core, loops), strict=True))
    spilling = sum(any(map(SPILL.match, lines)) for lines in loops)
    names = ", ".join(sorted({MULTIPLY.match(line)[1].rstrip("2") for lines in multiplies for line in lines}))
    return path.stem, core, names, len(loops), spilling, f"{shares[len(shares) // 2]:.0%}", f"{shares[0]:.0%}"


@click.command(help=__doc__.splitlines()[0])
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--core", "cores", multiple=True, default=CORES, show_default=True)
@click.option("--cc", default="aarch64-linux-gnu-gcc", show_default=True, help="A compiler for AArch64.")
@click.option("--mca", default="llvm-mca-19", show_default=True)
def main(models, cores, cc, mca):
    rows = [modelled(path, core, shlex.split(cc), shlex.split(mca)) for path in models for core in cores]
    print_table(
        ("Network", "Core", "Multiply", ">Loops", ">With spills", ">Median", ">Least"), rows, "Share of the peak"
    )


if __name__ == "__main__":
    main()
