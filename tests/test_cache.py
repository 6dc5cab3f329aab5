"""The cache survives what real disks and real users do to it."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from handmade import chain, chained, sample, script, single

import dynfuse as df
from dynfuse.backends import cache

RUN = "assert np.array_equal(df.Model(chain({!r}))(sample()), chained(sample()))"
NAME = cache.key("test", "entry")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


def test_an_entry_is_made_once(folder):
    assert cache.remember(NAME, lambda: b"first") == cache.remember(NAME, lambda: b"second") == b"first"
    assert cache.key("test", "ab", "c") != cache.key("test", "a", "bc")
    cache.store(NAME, b"")
    assert cache.load(NAME) == b""


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:9] + b"?" + x[10:]])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.store(NAME, bytes(100))
    (folder / NAME).write_bytes(damage((folder / NAME).read_bytes()))
    assert cache.load(NAME) is None


def test_damage_reaches_neither_a_running_model_nor_the_next(folder):
    running = df.Model(chain())
    for path in cache.entries():
        os.truncate(path, path.stat().st_size // 2)
    for model in (running, df.Model(chain())):
        np.testing.assert_array_equal(model(sample()), chained(sample()))


def test_binaries_are_keyed_on_source_flags_and_compiler(monkeypatch):
    def value(statement, *flags):
        return df.Model(replace(single("cpu", statement), flags=flags))(sample())[0, 0]

    assert [value("y[i] = V", "-DV=1"), value("y[i] = V", "-DV=2"), value("y[i] = -V", "-DV=2")] == [1, 2, -2]
    monkeypatch.setenv("CC", "cc -Dy_unused -Dfloat=int")
    assert value("y[i] = V", "-DV=1").view(np.int32) == 1


def test_a_full_disk_costs_only_time(folder, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache.os, "replace", full)
    np.testing.assert_array_equal(df.Model(chain())(sample()), chained(sample()))
    assert not list(folder.iterdir())


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    names = [cache.key("test", str(number)) for number in range(4)]
    abandoned = folder / f"{NAME}.partial"
    abandoned.write_bytes(bytes(400))
    os.utime(abandoned, (0, 0))
    for age, name in enumerate(names[:3], 1):
        cache.store(name, bytes(1000))
        os.utime(folder / name, (age, age))
    cache.load(names[0])
    cache.store(names[3], bytes(1000))
    assert {path.name for path in cache.entries()} == {names[0], names[2], names[3]}


def test_clearing_spares_other_files(folder):
    cache.store(NAME, b"data")
    (folder / "notes.txt").write_text("mine")
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_the_cache_is_private(folder):
    cache.store(NAME, b"data")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, folder / NAME)] == [
        0o700,
        0o700,
        0o600,
    ]
    folder.chmod(0o777)
    assert cache.folder() != folder and cache.load(NAME) is None


def test_processes_race_on_a_cold_cache_with_an_odd_path(tmp_path):
    odd = tmp_path / "a b'é"
    odd.mkdir()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: script(RUN.format("cpu"), DYNFUSE_CACHE_DIR=odd, TMPDIR=odd), range(8)))
    assert [path.name for path in odd.iterdir()] == ["entries"]
    assert len(list((odd / "entries").iterdir())) == 2


@pytest.mark.parametrize("target", ["cpu", "opencl"], indirect=True)
@pytest.mark.parametrize("home", ["", "/dev/null/home"])
def test_no_writable_home(target, home, tmp_path):
    code = RUN.format(target) + "\nassert df.backends.cache.folder().is_relative_to(os.environ['TMPDIR'])"
    script(code, HOME=home, XDG_CACHE_HOME=None, DYNFUSE_CACHE_DIR=None, TMPDIR=tmp_path)
    assert not list(tmp_path.iterdir())
