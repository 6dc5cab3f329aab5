"""The thread pool, and how the runtime behaves inside somebody else's process."""

import subprocess

import handmade
import numpy as np
import pytest
from handmade import chain, sample, script, single

import dynfuse as df
from dynfuse.backends import host, sources

# Each element records its part's window, as one number.
WINDOW = "y[i] += 1 + window[0] + 16 * (window[1] + 16 * (window[2] + 16 * window[3]))"


def parts_of(threads, **fields):
    y = np.zeros(handmade.SHAPE, np.float32)
    df.Model(single("cpu", WINDOW, **fields), threads)(sample(), out=y)
    parts = sorted(tuple((int(code) - 1) >> shift & 15 for shift in (0, 4, 8, 12)) for code in np.unique(y))
    assert sum((bottom - top) * (right - left) for top, bottom, left, right in parts) == y.size
    return parts


def test_a_window_is_split_evenly_and_no_further_than_its_minimum():
    assert parts_of(1) == [(0, 12, 0, 10)]
    assert parts_of(5) == [(0, 2, 0, 10), (2, 4, 0, 10), (4, 7, 0, 10), (7, 9, 0, 10), (9, 12, 0, 10)]
    assert len(parts_of(500)) == 120
    assert parts_of(2, split_first=1) == [(0, 12, 0, 5), (0, 12, 5, 10)]
    assert parts_of(16, minimum_workload=(5, 4)) == [(0, 6, 0, 5), (0, 6, 5, 10), (6, 12, 0, 5), (6, 12, 5, 10)]
    assert parts_of(16, minimum_workload=(20, 6)) == [(0, 12, 0, 10)]


def test_workers_take_part_with_their_own_scratch_and_flush_denormals():
    statement = (
        "volatile float tiny = 1e-38f; for (int k = 0; k < 20000; k++) tiny = tiny * 1.0f;"
        "y[i] = tiny * 0.1f != 0 || (uintptr_t)scratch % 64 ? -1 : (float)((uintptr_t)scratch % 4096)"
    )
    model = df.Model(single("cpu", statement), 3)
    seen = set()
    for _ in range(200):
        seen |= set(np.unique(model(sample())))
        if len(seen) == 3:
            break
    assert seen == {1024, 1280, 1536}  # just after the arena
    assert np.float32(1e-38) * np.float32(0.1) != 0


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 40),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "450000 100000"}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:cpuset:/x\n3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
        ({}, 40),
    ],
)
def test_the_thread_count_respects_quotas(files, quota, tmp_path, monkeypatch):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(40))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cores(tmp_path) == quota


def test_the_thread_count_respects_affinity():
    assert script("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(df.Model(chain()).threads)") == "1"


def test_idle_workers_sleep():
    seconds = script(
        """
        import time
        model = df.Model(chain(), 4)
        model(sample())
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before)
        assert np.array_equal(model(sample()), chained(sample()))
    """,
        OPENBLAS_NUM_THREADS=1,
    )
    assert float(seconds) < 0.02


def test_more_threads_than_cores_do_not_collapse():
    ratio = script("""
        import time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        program = single("cpu", "float s = 0; for (int k = 0; k < 500; k++) s = s * x[i] + 1; y[i] = s")
        def cost(threads):
            model, x, start = df.Model(program, threads), sample() / 10, time.process_time()
            for _ in range(1000):
                model(x)
            return time.process_time() - start
        print(cost(1), cost(8))
    """)
    alone, crowded = map(float, ratio.split())
    assert crowded < 3 * alone


def test_a_forked_child_runs_even_if_the_parent_was_in_a_call():
    script("""
        import signal, threading
        model, unused, x = df.Model(chain(), 4), df.Model(chain(), 4), sample()
        unused(x)
        stop = threading.Event()
        def keep_busy():
            while not stop.is_set():
                model(x)
        busy = threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(10):
            if not os.fork():
                signal.alarm(30)
                right = all(np.array_equal(model(x), chained(x)) for _ in range(50))
                workers = len(os.listdir("/proc/self/task")) - 1
                del model, unused
                sys.exit(0 if right and workers == 3 else 1)
            status = os.wait()[1]
            if status:
                break
        stop.set()
        assert status == 0
        assert np.array_equal(model(x), chained(x))
    """)


def test_calls_and_compiles_leak_nothing():
    script("""
        import time
        from pathlib import Path
        def usage():
            time.sleep(0.05)  # a thread is listed for a moment after it has been joined
            libraries = Path("/proc/self/maps").read_text().count("/dynfuse-")
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), libraries, pages
        def work(cycles, calls):
            for _ in range(cycles):
                df.Model(large, 3)(x)
            model = df.Model(large, 3)
            for _ in range(calls):
                model(x)
        x, large = sample(), program(machine_of("cpu"), chain().kernels, arena_bytes=1 << 20)
        work(5, 100)
        *counts, pages = usage()
        work(200, 10_000)
        *counts_after, pages_after = usage()
        assert counts_after == counts and pages_after - pages < 256, (counts, counts_after, pages, pages_after)
    """)


@pytest.mark.needs("ps")
def test_an_interrupted_compile_leaves_nothing_behind(tmp_path):
    """The compiler here starts a child, makes a temporary file, and then presses Ctrl-C."""
    stalling = tmp_path / "cc"
    stalling.write_text(
        f'#!/bin/sh\nsleep 60 &\necho $$ $! > "{tmp_path}/pids"\nmktemp\nsleep 0.5\nkill -INT $PPID\nwait\n'
    )
    stalling.chmod(0o755)
    (tmp_path / "temp").mkdir()
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            df.Model(chain())
        except KeyboardInterrupt:
            print("interrupted")
    """
    said = script(code, timeout=30, CC=stalling, TMPDIR=tmp_path / "temp", DYNFUSE_CACHE_DIR=tmp_path / "cache")
    assert said == "interrupted"
    assert not [*(tmp_path / "temp").iterdir(), *(tmp_path / "cache/entries").iterdir()]
    for pid in (tmp_path / "pids").read_text().split():
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
        assert state[:1] in ("", "Z")


STRESS = """
#include "dynfuse_runtime.h"
#include <unistd.h>

extern const df_program df_launches;
static df_pool *shared_pool;

static void *caller(void *seed) {
    float x[120], y[120], weights[128];
    _Alignas(256) char workspace[8192];
    for (int i = 0; i < 128; i++) weights[i] = i < 64 ? 2 : 3;
    void *ports[] = {x, y};
    df_call call = {&df_launches, ports, (char *)weights, workspace, shared_pool, NULL};
    for (int round = 0; round < 1500; round++) {
        for (int i = 0; i < 120; i++) x[i] = (float)((intptr_t)seed + round + i);
        df_run(&call);
        for (int i = 0; i < 120; i++)
            if (y[i] != 7 * x[i]) abort();
        if (round % 100 == 0) usleep(2000);
    }
    return NULL;
}

int main(void) {
    shared_pool = df_pool_new(4);
    pthread_t other;
    pthread_create(&other, NULL, caller, (void *)1000);
    caller(NULL);
    pthread_join(other, NULL);
    df_pool_free(shared_pool);
}
"""


@pytest.mark.needs("gcc", "setarch")
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_pool_under_sanitizers(sanitizer, tmp_path):
    slowly = "for (volatile int k = 0; k < 20; k++) {}"  # or the caller would claim every part itself
    kernels = sources.joined(chain().kernels).replace("i++) {", "i++) { " + slowly)
    files = {"main.c": STRESS, "kernels.c": kernels + sources.launch_table(chain())}
    for name, text in (sources.runtime_files() | files).items():
        (tmp_path / name).write_text(text)
    build = ["gcc", "-O1", "-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread", *files]
    subprocess.run(build, cwd=tmp_path, check=True)
    # Sanitizers need fixed address ranges, which the widest address randomisation can take.
    done = subprocess.run(["setarch", "-R", "./a.out"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
