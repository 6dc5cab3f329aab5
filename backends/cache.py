"""The on-disk cache: checksummed entries, written atomically, private to one user and bounded in size.

It is only ever a short cut. An entry that is missing or damaged is made again, and one that cannot be saved is dropped.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

MAX_BYTES = 2 << 30
MAX_ENTRIES = 4096

_CHECKSUM_BYTES = 4
_ENTRY_NAME = re.compile(r"([a-z]+)-[0-9a-f]{64}(\.\w+)?")  # the suffix marks a write that has not finished


def key(kind: str, *parts: str | bytes) -> str:
    """An entry's name. `kind` is a word in lower case, and `parts` are everything that its contents depend on."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return f"{kind}-{digest.hexdigest()}"


def load(name: str) -> memoryview | None:
    try:
        path = folder() / name
        entry = np.fromfile(path, np.uint8).data  # NumPy asks for huge pages, so a large entry takes few faults
    except OSError:
        return None
    data = entry[:-_CHECKSUM_BYTES]
    if entry[-_CHECKSUM_BYTES:] != _checksum(name, data):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # the entries used longest ago are the first to go
    return data


def store(name: str, data: bytes) -> None:
    if len(data) + _CHECKSUM_BYTES > MAX_BYTES:  # it would push out every other entry, and then go itself
        return
    with contextlib.suppress(OSError):
        descriptor, partial = tempfile.mkstemp(prefix=f"{name}.", dir=folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.write(_checksum(name, data))
            os.replace(partial, folder() / name)
        finally:
            Path(partial).unlink(missing_ok=True)
            _trim()


def remember(name: str, make: Callable[[], bytes]) -> bytes:
    if (saved := load(name)) is not None:
        return bytes(saved)
    store(name, data := make())
    return data


def entries() -> dict[Path, os.stat_result]:
    """Only our own files, since the user may have pointed the cache at a folder that holds others."""
    found = {}
    for path in folder().iterdir():
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                found[path] = path.stat()
    return found


def clear() -> int:
    """Returns how many entries there were."""
    paths = entries()
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def folder() -> Path:
    """Entries are loaded as code, so a folder that anyone else can write to is passed over for a temporary one."""
    with contextlib.suppress(OSError, RuntimeError):
        root = Path(os.environ.get("DYNFUSE_CACHE_DIR") or users_caches() / "dynfuse").expanduser()
        path = root.absolute() / "entries"
        root.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        status = path.stat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and os.access(path, os.W_OK):
            return path
    return temporary_folder()


def users_caches() -> Path:
    if os.environ.get("HOME") == "" and not os.environ.get("XDG_CACHE_HOME"):
        raise FileNotFoundError("HOME is empty")  # it would be taken for the root folder
    return Path(platformdirs.user_cache_dir())


@functools.cache
def temporary_folder() -> Path:
    return folder_for(temporary_folder)


def folder_for(holder: object) -> Path:
    """A private folder that goes when `holder` or this process does. A forked child leaves it alone."""
    path, owner = Path(tempfile.mkdtemp(prefix="dynfuse-")), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)

    weakref.finalize(holder, remove)
    return path


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def _trim() -> None:
    total = 0
    newest_first = sorted(entries().items(), key=lambda entry: -entry[1].st_mtime_ns)
    for count, (path, status) in enumerate(newest_first):
        total += status.st_size
        if total > MAX_BYTES or count >= MAX_ENTRIES:
            path.unlink(missing_ok=True)
