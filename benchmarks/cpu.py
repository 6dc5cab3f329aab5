"""Time whole networks on the CPU beside ONNX Runtime, OpenVINO and LiteRT.

    pip install ".[all,peers]" matplotlib
    python benchmarks/cpu.py FOLDER [FOLDER ...] --photo PHOTO --json results.json
    python benchmarks/cpu.py --load results.json --chart docs/performance.svg

The folders hold the model files; benchmarks/export_models.py makes the ONNX ones.
"""

import contextlib
import fnmatch
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import click
import numpy as np

import dynfuse as df
from dynfuse.backends import compiler, host
from dynfuse.bench import bench
from dynfuse.cli import inputs, options
from dynfuse.cli.display import print_table, progress
from dynfuse.cli.profile import print_profile
from dynfuse.peers import PEERS
from dynfuse.profile import profile
from dynfuse.text import duration
from dynfuse.timing import interleaved


@dataclass(frozen=True)
class Network:
    group: str
    file: str
    precision: str | None = None
    weights: str | None = None  # how an 8-bit network is quantised

    @property
    def name(self):
        return Path(self.file).stem


FLOAT = ("mobilenetv2_100.onnx", "mobilenetv3_large_100.onnx", "efficientnet_b0.onnx")
MOBILENET, MOBILENET_QDQ = FLOAT[0], "mobilenetv2_100_qdq.onnx"
NETWORKS = (
    Network("int8", MOBILENET_QDQ, weights="per-channel"),
    Network("int8", "tf2_mobilenet_v2_1.0_224_ptq.tflite", weights="per-channel"),
    Network("int8", "vww_96_int8.tflite", weights="per-channel"),
    Network("int8", "mobilenet_v2_1.0_224_quant.tflite", weights="uint8"),
    Network("int8", "deeplabv3_mnv2_dm05_pascal_quant.tflite", weights="uint8"),
    *(Network("f32", file) for file in (*FLOAT, "vww_96_float.tflite")),
    *(Network("bf16", file, "bf16") for file in FLOAT),
    *(Network("dense", file) for file in ("resnet18.onnx", "resnet18_qdq.onnx")),
)
GROUPS = ("int8", "f32", "bf16", "dense", "other-int8", "other-f32")
PARTS = ("networks", "startup", "memory", "overhead", "scaling", "division")
SCALED_SHAPES = ((1, 3, 224, 224), (8, 3, 224, 224), (1, 3, 448, 448), (1, 3, 896, 896), (1, 3, 1088, 1920))
WARM_STARTS = 15

START_DYNFUSE = """
import sys, numpy as np, dynfuse as df
model = df.compile(df.load(sys.argv[1]))
model(np.zeros(model.inputs[0].shape, model.inputs[0].dtype))
print(flush=True)
"""
# Its model converter is kept out: importing that takes time, and sends a usage report.
START_OPENVINO = """
import sys; sys.modules["openvino.tools.ovc"] = None
import numpy as np, openvino
settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "CACHE_DIR": sys.argv[2]}
model = openvino.Core().compile_model(sys.argv[1], "CPU", settings)
model(np.zeros(model.input().shape, model.input().element_type.to_dtype()))
print(flush=True)
"""


def networks_in(files, groups):
    networks = [network for network in NETWORKS if network.file in files]
    if any(group.startswith("other") for group in groups):
        for file in sorted(files.keys() - {network.file for network in NETWORKS}):
            is_quantised = any(x.dtype in ("int8", "uint8") for x in options.loaded_static(files[file], (), ()).live())
            networks.append(Network("other-int8" if is_quantised else "other-f32", file))
    return [network for group in GROUPS for network in networks if network.group == group and group in groups]


def arrays_for(path, photo):
    """On noise a segmenter finds only background, which would prove little about a peer's output."""
    ports = inputs.input_ports(options.loaded_static(path, (), ()))
    is_picture = photo and len(ports) == 1 and len(ports[0].shape) == 4 and 3 in ports[0].shape
    return inputs.Reader(ports).read([photo]) if is_picture else inputs.random_inputs(ports)


def time_network(network, path, threads, photo, seconds, with_kernels):
    row = {"network": network.name, **asdict(network), "threads": threads}
    arrays, request = arrays_for(path, photo), {"threads": threads, "precision": network.precision}
    try:
        with progress(network.name):
            row |= asdict(bench(path, arrays, seconds=seconds, **request))
    except df.Error as problem:
        return row | {"problem": str(problem)}
    if with_kernels:
        graph = df.load(path, shapes={name: array.shape for name, array in arrays.items()})
        result = profile(df.compile(graph, **request), list(arrays.values()))
        print_profile(result, f"{network.name} ({network.group})")
        row["profile"] = asdict(result)
    return row


def first_result_seconds(script, path, cache):
    start, environment = time.perf_counter(), os.environ | {"DYNFUSE_CACHE_DIR": cache}
    with subprocess.Popen([sys.executable, "-c", script, path, cache], stdout=subprocess.PIPE, env=environment) as run:
        has_result, seconds = run.stdout.readline(), time.perf_counter() - start
    return seconds if has_result else None


def time_startup(path):
    scripts = {"dynfuse": START_DYNFUSE, "OpenVINO": START_OPENVINO}
    with tempfile.TemporaryDirectory() as cache:
        runs = [{x: first_result_seconds(scripts[x], path, cache) for x in scripts} for _ in range(1 + WARM_STARTS)]
    return [
        {"network": path.stem, "runtime": name, "cold": cold, "warm": statistics.median(run[name] for run in runs[1:])}
        for name, cold in runs[0].items()
        if cold
    ]


def measure_memory(path):
    def workspace(fuse):
        program = df.generate(options.loaded_static(path, (), ()), fuse=fuse)
        return program.arena_bytes + program.scratch_bytes

    return {"network": path.stem, "fused": workspace(True), "unfused": workspace(False)}


def time_overhead(threads):
    graph, x = df.Graph(), np.ones((1, 16), np.float32)
    graph.output(graph.activation(graph.input("x", x.shape), "relu"))
    model = df.compile(graph, threads=threads)
    call = interleaved({"call": partial(model, x)}, 0.5)["call"].seconds
    return {"threads": threads, "call": call, "kernel": sum(model.time_kernels(x, repeats=1000))}


def time_scaling(path, threads, seconds):
    (name,) = df.load(path).inputs
    calls = {
        shape: partial(
            df.compile(df.load(path, shapes={name: shape}), threads=threads),
            np.random.default_rng(0).standard_normal(shape, np.float32),
        )
        for shape in SCALED_SHAPES
    }
    timings = interleaved(calls, seconds)
    return [{"network": path.stem, "threads": threads, "shape": x, "seconds": timings[x].seconds} for x in timings]


def model_division(network, path):
    """From the plans alone. A kernel lasts as long as its busiest thread, whose repeated rows and weights count."""
    program = df.generate(options.loaded_static(path, (), ()), precision=network.precision)
    kernels = [dict(kernel.report.cycles) for kernel in program.kernels]
    speedups = {n: sum(x[1] for x in kernels) / sum(x[n] for x in kernels) for n in kernels[0] if n > 1}
    return {"network": network.name, "group": network.group, "kernels": len(kernels), "speedups": speedups}


def describe_machine():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else "")
    installed = {x.name.lower().replace("_", "-"): x.version for x in metadata.distributions()}
    return {
        "processor": named[1] if named else platform.machine(),
        "cores": host.usable_cores(),
        "features": sorted(host.cpu().features),
        "compiler": subprocess.check_output([*compiler.native().command, "--version"], text=True).splitlines()[0],
        "peers": {peer.title: installed.get(peer.package) for peer in PEERS.values()},
    }


def geometric_means(rows):
    """Each class on each number of threads, and the two kinds of int8 network apart."""
    speedups = {}
    for row in rows:
        for title in (row["group"], *([f"int8, {row['weights']}"] if row["weights"] else [])):
            speedups.setdefault((title, row["threads"]), []).append(row.get("speedup"))
    return [
        {"group": title, "threads": threads, "timed": len(timed), "networks": len(values)}
        | {"speedup": statistics.geometric_mean(timed), "least": min(timed)}
        for (title, threads), values in speedups.items()
        if (timed := list(filter(None, values)))
    ]


def print_networks(rows, means):
    def times(row):
        entries = {x["runtime"]: x for x in (row["dynfuse"], *row["peers"])}
        for runtime in runtimes:
            entry = entries.get(runtime, {})
            yield f"{duration(entry['seconds'])} ±{entry['spread']:.0%}" if entry.get("seconds") else ""
        yield f"{row['speedup']:.2f}x" if row["speedup"] else ""

    runtimes = ["dynfuse", *(peer.title for peer in PEERS.values())]
    timed = [(x["group"], x["network"], x["threads"], *times(x)) for x in rows if "problem" not in x]
    print_table(("Class", "Network", ">Threads", *(f">{x}" for x in runtimes), ">Speed-up"), timed, "Networks")
    for row in rows:
        for entry in (row, *row.get("peers", ())):
            if entry.get("problem"):
                click.echo(f"{entry.get('runtime', 'dynfuse')} was not timed on {row['network']}: {entry['problem']}")
    print_table(
        ("Class", ">Threads", ">Networks", ">Geometric mean", ">Least"),
        [
            (x["group"], x["threads"], f"{x['timed']} of {x['networks']}", f"{x['speedup']:.2f}x", f"{x['least']:.2f}x")
            for x in means
        ],
        "Speed-up over the fastest peer",
    )


def print_results(results):
    if rows := results.get("networks"):
        print_networks(rows, results["means"])
    if rows := results.get("startup"):
        cells = [(x["network"], x["runtime"], duration(x["cold"]), duration(x["warm"])) for x in rows]
        print_table(("Network", "Runtime", ">Empty cache", ">Warm cache"), cells, "New process to first result")
    if rows := results.get("memory"):
        cells = [(x["network"], x["fused"], x["unfused"], f"{x['fused'] / x['unfused']:.2f}") for x in rows]
        print_table(("Network", ">Fused", ">Unfused", ">Ratio"), cells, "Bytes of arena and one thread's scratch")
    if rows := results.get("overhead"):
        cells = [(x["threads"], *map(duration, (x["call"], x["kernel"], x["call"] - x["kernel"]))) for x in rows]
        print_table((">Threads", ">Call", ">Kernel", ">Overhead"), cells, "A tiny graph")
    if rows := results.get("scaling"):
        cells = []
        for x in rows:
            per_pixel = x["seconds"] / np.prod(x["shape"])
            if tuple(x["shape"]) == SCALED_SHAPES[0]:
                base = per_pixel
            shape = "x".join(map(str, x["shape"]))
            cells.append((x["network"], x["threads"], shape, duration(x["seconds"]), f"{per_pixel / base:.2f}"))
        print_table(("Network", ">Threads", ">Input", ">Time", ">Relative time per pixel"), cells, "Scaling")
    if rows := results.get("division"):
        cells = [(x["group"], x["network"], x["kernels"], *(f"{y:.1f}x" for y in x["speedups"].values())) for x in rows]
        headings = ("Class", "Network", ">Kernels", *(f">{n} threads" for n in rows[0]["speedups"]))
        print_table(headings, cells, "How the work divides (modelled, without the time that threads take to meet)")


def draw_chart(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    speedups = {(f"{x['network']}, {x['group']}", x["threads"]): x["speedup"] for x in rows if x.get("speedup")}
    if not speedups:
        raise click.ClickException("no network was timed beside a peer, so there is nothing to draw")
    labels, counts = (list(dict.fromkeys(column)) for column in zip(*speedups, strict=True))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dynfuse", "font.size": 9})
    figure = Figure((7.5, 0.9 + 0.17 * len(labels) * len(counts)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(counts)
    for number, threads in enumerate(counts):
        places = np.arange(len(labels)) - 0.4 + (number + 0.5) * height
        values = [speedups.get((label, threads), np.nan) for label in labels]
        bars = axes.barh(places, values, height, label=f"{threads} thread{'s' * (threads > 1)}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    axes.set_xlabel("Speed-up over the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(counts), frameon=False)
    figure.savefig(path, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def measure(folders, patterns, groups, threads, parts, kernels, photo, seconds):
    files = {x.name: x for folder in folders[::-1] for x in folder.iterdir() if x.suffix in (".onnx", ".tflite")}
    for name in sorted({network.file for network in NETWORKS} - files.keys()):
        click.echo(f"no folder holds {name}", err=True)
    if patterns:
        files = {name: x for name, x in files.items() if any(fnmatch.fnmatch(x.stem, glob) for glob in patterns)}
    mobilenets = [files[name] for name in (MOBILENET, MOBILENET_QDQ) if name in files]
    results = {"machine": describe_machine()}
    networks = networks_in(files, groups or (GROUPS if patterns else GROUPS[:4]))
    if "networks" in parts:
        rows = [time_network(x, files[x.file], n, photo, seconds, kernels) for x in networks for n in threads]
        results |= {"networks": rows, "means": geometric_means(rows)}
    with progress("Start-up, memory, overhead, scaling and division"):
        if "startup" in parts:
            results["startup"] = [row for path in mobilenets for row in time_startup(path)]
        if "memory" in parts:
            results["memory"] = [measure_memory(path) for path in mobilenets]
        if "overhead" in parts:
            results["overhead"] = [time_overhead(n) for n in threads]
        if "scaling" in parts:
            results["scaling"] = [row for path in mobilenets for n in threads for row in time_scaling(path, n, seconds)]
        if "division" in parts:
            results["division"] = [model_division(network, files[network.file]) for network in networks]
    return results


@click.command(help=__doc__.splitlines()[0])
@click.argument("folders", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--network", "-n", "patterns", multiple=True, metavar="GLOB", help="Only files with such a stem.")
@click.option("--class", "-c", "groups", type=click.Choice(GROUPS), multiple=True, help="[default: the first four]")
@click.option("--threads", "-j", type=click.IntRange(1), multiple=True, default=(1, 2), show_default=True)
@click.option("--part", "-p", "parts", type=click.Choice(PARTS), multiple=True, help="[default: all, unless -n or -c]")
@click.option("--kernels", is_flag=True, help="Each kernel's share of the time and of the machine's peak.")
@click.option("--photo", type=click.Path(exists=True, path_type=Path), help="The input, in place of noise.")
@options.seconds(2, "How long to time each network for, on each number of threads.")
@click.option("--json", "saved", type=click.File("w", lazy=True), help="Write the results here; - prints only them.")
@click.option("--load", type=click.File(), help="Show these saved results instead of measuring.")
@click.option("--chart", type=click.Path(path_type=Path), help="Draw the speed-ups into this .svg file.")
def main(folders, patterns, groups, parts, saved, load, chart, **how):
    if bool(folders) == bool(load):
        raise click.UsageError("give the folders that hold the models, or --load")
    parts = parts or (PARTS[:1] if patterns or groups else PARTS)
    with contextlib.redirect_stdout(sys.stderr if saved and saved.name in ("-", "<stdout>") else sys.stdout):
        results = json.load(load) if load else measure(folders, patterns, groups, parts=parts, **how)
        print_results(results)
    if saved:
        json.dump(results, saved, indent=1)
    if chart:
        draw_chart(results.get("networks", []), chart)
    if any("problem" in row for row in results.get("networks", [])):
        sys.exit(1)


if __name__ == "__main__":
    main()
