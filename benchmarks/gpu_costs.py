"""Fits the GPU cost model (codegen/gpu/hardware.py) to kernels timed on this GPU.

    python benchmarks/gpu_costs.py measure TIMES.jsonl MODEL.onnx:64:f16 MODEL.onnx:1:f16 ... --seconds 200
    python benchmarks/gpu_costs.py fit TIMES.jsonl

`measure` builds each network again and again, with cuts and plans near those that the scheduler would choose. It times
the kernels where they stand, since what is in the cache matters, and checks that all the builds agree.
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
from dynfuse.codegen.gpu import planning
from dynfuse.codegen.gpu.costs import Costs, Tiling
from dynfuse.codegen.gpu.hardware import NVIDIA
from dynfuse.codegen.gpu.phase import Item
from dynfuse.codegen.gpu.planning import Plan
from dynfuse.codegen.gpu.scheduler import GpuScheduler
from dynfuse.codegen.targets import named
from dynfuse.ir.options import Options
from dynfuse.ir.units import Declined

CYCLES_PER_SECOND = 1.755e9
FITTED = [x.name for x in fields(NVIDIA) if x.type is float and x.name != "launch"]
EVENT_SECONDS = 1.4e-6  # that timing a kernel adds to it: the sum of a network's times, less its wall time, for each


class Captured(Exception):
    pass


def loaded(case):
    """The graph and the options for "path:batch:precision"."""
    path, batch, precision = case.split(":")
    ((name, x),) = df.load(path).inputs.items()
    return df.load(path, shapes={name: (int(batch), *x.shape[1:])}), Options(precision=precision or None)


def fusing(case, machine):
    """The arguments that the fuser would get."""
    graph, options = loaded(case)
    with mock.patch.object(pipeline, "fuse", side_effect=Captured) as fuse:
        try:
            pipeline.build_program(graph, machine, options)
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


def nearby_programs(case, machine, random):
    """Endlessly: a program, and for each of its kernels a record of its plan, or None."""
    (graph, options), records, known_plans = loaded(case), [], {}

    class Shaken(GpuScheduler):
        def __init__(self, *arguments):
            super().__init__(*arguments, _alike=known_plans)

        def cost(self, unit):
            cost = super().cost(unit)
            return cost if isinstance(cost, Declined) else cost * random.lognormal(0, 0.13)

        def write(self, unit):
            plan, record = self.plan(unit), None
            if isinstance(plan, Plan):
                plan, routine = nearby_plan(self, unit, random)
                record = {"case": case, "unit": signature(unit), "routine": routine}
                record |= {"tiling": plan.tiling, "items": plan.items}
            records.append(record)
            return self.written(unit, plan)

    while True:
        with mock.patch.object(pipeline, "GpuScheduler", Shaken):
            program = pipeline.build_program(graph, machine, options)
        yield replace(program, relayed=()), records.copy()
        records.clear()


def timed(program, records, out):
    """Adds the records to the file with their times, and returns the result."""
    model, (port,), random = df.Model(program), program.inputs, np.random.default_rng(0)
    x = random.uniform(0, 2 if "float" in port.dtype else 127, port.shape[1:]).astype(port.dtype)
    x = np.repeat(x[None], port.shape[0], axis=0)
    with open(out, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        for record, seconds in zip(records, model.time_kernels(x, repeats=9), strict=True):
            if record:
                print(json.dumps(record | {"seconds": seconds - EVENT_SECONDS}), file=file)
        return model(x).astype(np.float32)


def measure_one(case, seed, deadline, out):
    from dynfuse.backends.opencl_device import chosen_device

    programs, first = nearby_programs(case, chosen_device().machine, np.random.default_rng(seed)), None
    while time.time() < deadline:
        program, records = next(programs)
        result = timed(program, records, out)
        first = result if first is None else first
        if not np.linalg.norm(result - first) <= 0.03 * np.linalg.norm(first):
            click.echo(f"disagrees with the first build: {records}")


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
        pool.starmap(measure_one, [(cases[n % len(cases)], [n, int(deadline)], deadline, out) for n in range(count)], 1)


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
            if key not in units or len(own) < 4:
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
