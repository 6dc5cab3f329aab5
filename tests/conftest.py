"""What tests need from the machine, and the fixtures that they share.

`@pytest.mark.needs("qemu", "clang")` skips a test, with the reason, where one of those is missing. A need is "shared",
"qemu", "opencl", "module:NAME" or a program's name. With CI=true a skip is a failure.

No install can supply hardware, so where it is missing these are deselected: tests marked `gpu` or
`needs("cpu:FEATURE")`, and those whose `target` or `machine` has an instruction set that this processor lacks.
"""

import functools
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import dynfuse as df
from dynfuse.backends import compiler, emulated, host
from dynfuse.codegen.targets import named

SHARED = Path(__file__).resolve().parents[2] / "shared"

TARGETS = ("cpu", "avx2", "c", "neon", "neon:cortex-a76", "opencl")


def needs_of(target):
    if target.startswith(("avx", "amx")):
        return [f"cpu:{feature}" for feature in named(target).features]
    return {"neon": ["qemu"], "opencl": ["opencl"]}.get(target.partition(":")[0], [])


@functools.cache
def lacking(need):
    """Why a need is not met here, or None if it is."""
    kind, _, name = need.partition(":")
    if kind == "shared":
        return None if (SHARED / "models").is_dir() else "there is no ../shared folder of models and photos"
    if kind == "cpu":
        return None if name in host.features() else f"this processor lacks {name}"
    if kind == "module":
        return None if importlib.util.find_spec(name) else f"the Python package {name} is not installed"
    try:
        if kind == "qemu":
            if host.cpu().architecture == "aarch64":
                return None
            compiler.for_aarch64()
            return None if emulated.emulator() else "qemu-aarch64 is not installed"
        if kind in ("opencl", "gpu"):
            from dynfuse.backends.opencl_device import chosen_device

            return None if chosen_device().is_gpu or kind == "opencl" else "there is no GPU"
    except df.Error as problem:
        return str(problem)
    return None if shutil.which(need) else f"{need} is not installed"


def skip_unless(*needs):
    for need in needs:
        if reason := lacking(need):
            pytest.skip(reason)


def pytest_configure(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime otherwise reports its use over the network
    config.addinivalue_line("markers", "needs(*needs): skip where one of these is missing; see tests/conftest.py")
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is deselected without one")
    config.addinivalue_line("markers", "opencl: runs on the OpenCL device; it is set from a test's needs")
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the environment, and so share the folder
        folder = tempfile.mkdtemp(prefix="dynfuse-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["DYNFUSE_CACHE_DIR"] = folder
        os.environ["DYNFUSE_TUNING_DIR"] = os.path.join(folder, "tuning")


def needs_of_test(item):
    needs = [need for marker in item.iter_markers("needs") for need in marker.args]
    needs += ["gpu"] if item.get_closest_marker("gpu") else []
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for target in map(parameters.get, ("target", "machine")):
        needs += needs_of(target) if isinstance(target, str) else []
    return needs


def lacks_hardware(item):
    return any(lacking(need) for need in needs_of_test(item) if need == "gpu" or need.startswith("cpu:"))


def pytest_itemcollected(item):
    if {"opencl", "gpu"} & set(needs_of_test(item)):
        item.add_marker("opencl")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if lacks_hardware(item)])
    items[:] = [item for item in items if not lacks_hardware(item)]


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        skip_unless(*marker.args)


def fail_a_skip_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI may not skip this. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_a_skip_in_ci((yield))


@pytest.fixture(scope="session")
def need():
    """`need("qemu")`: the marker's check, from inside a test."""
    return skip_unless


@pytest.fixture(scope="session", params=TARGETS)
def target(request):
    """Every kind of target. Choose others with `@pytest.mark.parametrize("target", [...], indirect=True)`."""
    skip_unless(*needs_of(request.param))
    return request.param


@pytest.fixture(scope="session")
def shared():
    skip_unless("shared")
    return SHARED
