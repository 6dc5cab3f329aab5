"""Fits the GPU cost model (codegen/gpu/hardware.py) to kernels timed on this GPU.

    python benchmarks/gpu_costs.py measure TIMES.jsonl MODEL.onnx:64:f16 MODEL.onnx:1:f16 ... --seconds 200
    python benchmarks/gpu_costs.py fit TIMES.jsonl

`measure` times plans near the ones that the scheduler would choose, and checks that a unit's plans all agree.
"""

import fcntl
import json
import multiprocessing
import os
import time
from collections import Counter, defaultdict
from dataclasses import asdict, fields, replace
from pathlib import Path
from unittest import mock

import click
import numpy as np

import dynfuse as df
from dynfuse import pipeline
from dynfuse.backends import sources
from dynfuse.codegen.gpu import planning
from dynfuse.codegen.gpu.costs import Costs, Tiling
from dynfuse.codegen.gpu.hardware import NVIDIA
from dynfuse.codegen.gpu.phase import Item
from dynfuse.codegen.gpu.planning import Plan
from dynfuse.codegen.targets import named
from dynfuse.ir.options import Options
from dynfuse.ir.units import Declined

CYCLES_PER_SECOND = 1.755e9
FITTED = [x.name for x in fields(NVIDIA) if x.type is float and x.name != "launch"]
TOGETHER = 6  # kernels that take turns, so that each meets a cold instruction cache as it would in a network
# Keeps the GPU busy until all launches are queued, so that no time includes a wait for the host.
DELAY = "kernel void delay(global float *x) { float y = *x; for (int n = 0; n < 1500000; n++) y = y * y + n; *x = y; }"
REWRITE = "kernel void rewrite(global int4 *x, int zero) { x[get_global_id(0)] += zero; }"


class Captured(Exception):
    pass


def fusing(case, machine):
    """The arguments that the fuser would get for "path:batch:precision"."""
    path, batch, precision = case.split(":")
    ((name, x),) = df.load(path).inputs.items()
    graph = df.load(path, shapes={name: (int(batch), *x.shape[1:])})
    with mock.patch.object(pipeline, "fuse", side_effect=Captured) as fuse:
        try:
            pipeline.build_program(graph, machine, Options(precision=precision or None))
        except Captured:
            return fuse.call_args.args


def signature(unit):
    return repr(
        [
            [
                (
                    x.component.kind,
                    x.type.shape,
                    x.inputs[0].type.shape,
                    stage.slides and stage.slides[0].size,
                    x in unit.stored,
                )
                for x in stage.tensors
            ]
            for stage in unit.stages
        ]
    )


def likely_units(arguments, random):
    """Those that the fuser chooses when the costs are noisy, each as often as it is chosen."""
    graph, scheduler, *rest = arguments

    class Noisy:
        def cost(self, unit):
            cost = scheduler.cost(unit)
            return cost if isinstance(cost, Declined) else cost * random.lognormal(0, 0.13)

    units = [unit for _ in range(8) for unit in pipeline.fuse(graph, Noisy(), *rest)]
    return [unit for unit in units if isinstance(scheduler.plan(unit), Plan)]


def nearby_plan(scheduler, unit, random):
    shaken = {
        name: getattr(NVIDIA, name) * random.lognormal(0, 0.4)
        for name in FITTED
        if name not in ("overlap", "register_factor")
    }

    class Noisy(Costs):
        def turn(self, *arguments):
            turn = super().turn(*arguments)
            return turn * random.lognormal(0, 0.1, np.shape(turn)[-1:])

    routines = scheduler.routines(unit)
    with mock.patch.object(planning, "Costs", Noisy):
        found = planning.plans(
            routines, scheduler.gpu, replace(scheduler.hardware, **shaken), scheduler.traffic(unit), count=12
        )
    plan = min(found, key=lambda plan: plan.cycles * random.lognormal(0, 0.1))
    return plan, routines.index(plan.routine)


def measure_one(job):
    case, seed, deadline, out = job
    import pyopencl as cl

    from dynfuse.backends.opencl_device import chosen_device

    device, random = chosen_device(), np.random.default_rng(seed)
    queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    arguments = fusing(case, device.machine)
    scheduler, units, seen = arguments[1], likely_units(arguments, random), set()
    layout, flags = scheduler.layout, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    delay, kept = cl.Kernel(device.build(DELAY), "delay"), cl.Buffer(device.context, flags, hostbuf=np.ones(1))
    delay.set_args(kept)
    noise = np.random.default_rng(0).uniform(0, 1, 1 << 16)
    importance = np.array([scheduler.cost(unit) for unit in units])
    rewrite = cl.Kernel(device.build(REWRITE), "rewrite")

    def after_its_producer(inputs, launch):
        """In a network a kernel's inputs have just been written, and lie in the cache if they fit."""
        for buffer in (x for x in inputs if x.size >= 16):
            rewrite(queue, (buffer.size // 16,), None, buffer, np.int32(0))
        return cl.enqueue_nd_range_kernel(queue, *launch)

    while time.time() < deadline:
        ready = []
        while len(ready) < TOGETHER and time.time() < deadline:
            unit = units[random.choice(len(units), p=importance / importance.sum())]
            plan, routine = nearby_plan(scheduler, unit, random)
            record = {
                "case": case,
                "unit": signature(unit),
                "routine": routine,
                "tiling": plan.tiling,
                "items": plan.items,
            }
            if repr(record) in seen:
                continue
            seen.add(repr(record))
            draft = scheduler.written(unit, plan)
            built = device.build(sources.joined([draft.kernel]), [*draft.kernel.options, "-cl-nv-verbose"])
            record["log"] = " ".join(
                x
                for x in built.get_build_info(device.device, cl.program_build_info.LOG).splitlines()
                if "registers" in x or "spill" in x
            )
            ready.append((record, draft, cl.Kernel(built, draft.kernel.symbol)))
        with open(f"{out}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            launches = []
            for _, draft, kernel in ready:
                buffers = {}
                for root in draft.roots:
                    encoding = layout.encoding(root)
                    pattern = encoding.encoded(noise if "float" in root.dtype else (noise * 100).astype(int))
                    buffers[root] = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, layout.nbytes(root))
                    cl.enqueue_fill_buffer(queue, buffers[root], pattern[:1].copy(), 0, layout.nbytes(root))
                    cl.enqueue_copy(queue, buffers[root], pattern[: root.type.size].copy())
                inputs = [
                    buffer for root, buffer in buffers.items() if not draft.roots[root] and root not in layout.ports
                ]
                weights = cl.Buffer(device.context, flags, hostbuf=np.pad(draft.weights, (0, 1)))
                kernel.set_args(*buffers.values(), weights)
                launches.append(
                    (kernel, (draft.kernel.global_size,), (draft.kernel.local_size,), buffers, weights, inputs)
                )
            cl.enqueue_nd_range_kernel(queue, delay, (1,), (1,))
            events = [[after_its_producer(x[5], x[:3]) for x in launches] for _ in range(5)]
            queue.finish()
            with open(out, "a") as file:
                for (record, draft, _), launch, own in zip(ready, launches, zip(*events, strict=True), strict=True):
                    root = max((x for x in draft.roots if draft.roots[x]), key=lambda x: x.name)
                    result = np.empty(min(root.type.size, 1 << 18), layout.encoding(root).dtype)
                    cl.enqueue_copy(queue, result, launch[3][root])
                    record["seconds"] = 1e-9 * float(np.median([x.profile.end - x.profile.start for x in own]))
                    record["check"] = [
                        root.name,
                        float(np.abs(result.astype(np.float32)) @ np.resize(noise, result.size).astype(np.float32)),
                    ]
                    print(json.dumps(record), file=file)


@click.group()
def main():
    pass


@main.command()
@click.argument("out")
@click.argument("cases", nargs=-1, required=True)
@click.option("--seconds", default=200.0)
def measure(out, cases, seconds):
    count, deadline = max(len(cases), os.cpu_count()), time.time() + seconds
    with multiprocessing.get_context("spawn").Pool(count) as pool:
        pool.map(measure_one, [(cases[n % len(cases)], [n, int(deadline)], deadline, out) for n in range(count)], 1)
    checks = defaultdict(list)
    for record in map(json.loads, Path(out).read_text().splitlines()):
        checks[record["case"], record["unit"], record["check"][0]].append(record)
    for records in checks.values():
        usual = np.median([record["check"][1] for record in records])
        for record in records:
            if not np.isclose(record["check"][1], usual, rtol=2e-3):
                click.echo(f"disagrees with {usual}: {record}")
    click.echo(f"{sum(map(len, checks.values()))} kernels timed")


def problems(records, target):
    """For each unit: the seconds of its plans, and a function from the model's constants to their estimates."""
    by_case = defaultdict(lambda: defaultdict(list))
    for record in records:
        by_case[record["case"]][record["unit"]].append(record)
    for case, by_unit in by_case.items():
        graph, scheduler, *rest = fusing(case, named(target))
        units = {}
        pipeline.fuse(
            graph, mock.Mock(cost=lambda unit, units=units: bool(units.setdefault(signature(unit), unit))), *rest
        )
        for key, own in by_unit.items():
            if key not in units or len(own) < 8:
                continue
            routines, parts = scheduler.routines(units[key]), []
            own.sort(key=lambda record: record["routine"])
            for number in Counter(record["routine"] for record in own):
                chosen = [record for record in own if record["routine"] == number]
                tiling = Tiling(*np.array([x["tiling"] for x in chosen], float).T[:, :, None])
                items = [Item(*x.T[:, :, None]) for x in np.array([x["items"] for x in chosen], float).swapaxes(0, 1)]
                parts.append(
                    (Costs(routines[number], tiling, scheduler.gpu, NVIDIA, scheduler.traffic(units[key])), items)
                )

            def estimates(hardware, parts=parts):
                for costs, _ in parts:
                    costs.hardware = hardware
                return np.concatenate([costs.total(items)[0][:, 0] for costs, items in parts]) / CYCLES_PER_SECOND

            yield own, estimates


@main.command()
@click.argument("times", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--target", default="opencl:h100")
def fit(times, target):
    from scipy.optimize import least_squares

    found = list(problems([json.loads(line) for path in times for line in path.read_text().splitlines()], target))
    seconds = [np.array([record["seconds"] for record in records]) for records, _ in found]

    def hardware(logs):
        return replace(
            NVIDIA,
            **{name: float(f"{getattr(NVIDIA, name) * np.exp(x):.6g}") for name, x in zip(FITTED, logs, strict=True)},
        )

    def errors(logs):
        """Ranking a unit's fast plans matters most, so half of its common error is forgiven."""
        each = [
            np.nan_to_num(np.log(estimates(hardware(logs)) / own), posinf=0)
            for (_, estimates), own in zip(found, seconds, strict=True)
        ]
        weights = ((own.min() / own) ** 2 for own in seconds)
        return np.concatenate(
            [logs, *((x - 0.5 * np.average(x, weights=w)) * w for x, w in zip(each, weights, strict=True))]
        )

    start = np.zeros(len(FITTED))
    best = (
        least_squares(lambda x: errors(x - 1), start + 1, loss="soft_l1", f_scale=0.1, diff_step=1e-2, max_nfev=4).x - 1
    )
    for label, logs in (("before", start), ("after", best)):
        chosen = sum(
            own[np.argmin(estimates(hardware(logs)))] for (_, estimates), own in zip(found, seconds, strict=True)
        )
        regret = chosen / sum(map(min, seconds)) - 1
        click.echo(
            f"{label}: typical error {np.median(np.abs(errors(logs))):.1%}; choices {regret:.1%} slower than the best"
        )
    click.echo(
        "\n".join(f"    {name}={value:.3g}," for name, value in asdict(hardware(best)).items() if name in FITTED)
    )


if __name__ == "__main__":
    main()
