"""Finds a C compiler, and builds a program's binaries with it on every core, through the cache."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dynfuse.backends import cache, host, sources
from dynfuse.ir.errors import Error
from dynfuse.ir.program import C_FLAGS, Program

_LOG_CHARACTERS = 4000


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    installed_at: str  # a file that an upgrade replaces
    is_zig: bool = False

    @property
    def identity(self) -> str:
        """Changes with the compiler's version, and is found without running it."""
        status = os.stat(self.installed_at)
        return repr((self.command, os.path.realpath(self.installed_at), status.st_size, status.st_mtime_ns))

    def spelt(self, flags: Sequence[str]) -> Sequence[str]:
        return zig_flags(flags) if self.is_zig else flags


def zig_flags(flags: Sequence[str]) -> list[str]:
    """zig takes Arm's architecture levels and extensions as features of a processor, under LLVM's names."""

    def spelt(flag: str) -> str:
        if not flag.startswith("-march=armv"):
            return flag
        level, *extensions = flag.removeprefix("-march=arm").split("+")
        features = [level.replace(".", "_").replace("-", ""), *extensions]
        return "+".join(["-mcpu=generic", *({"fp16": "fullfp16", "simd": "neon"}.get(x, x) for x in features)])

    return [spelt(flag) for flag in flags]


def native() -> Compiler:
    if named := os.environ.get("CC", "").strip():
        found = _on_path([named])
        with contextlib.suppress(ValueError):  # an unclosed quotation
            found = found or _on_path(shlex.split(named))
        problem = f"CC is {named!r}, which is not a program here; set it to a C compiler such as gcc, or unset it"
    else:
        found = _on_path(["cc"]) or _on_path(["gcc"]) or _on_path(["clang"]) or _zig("-mcpu=baseline")
        problem = "there is no C compiler; install gcc or clang, or run: pip install 'dynfuse[zig]'"
    if found is None:
        raise Error(problem)
    return found


def for_aarch64() -> Compiler:
    found = _on_path(["aarch64-linux-gnu-gcc"]) or _zig("-target", "aarch64-linux-musl")
    if found is None:
        raise Error(
            "NEON on this processor needs a cross compiler; "
            "install gcc-aarch64-linux-gnu and libc6-dev-arm64-cross, or run: pip install 'dynfuse[zig]'"
        )
    return found


def _on_path(command: Sequence[str]) -> Compiler | None:
    path = shutil.which(command[0])
    return Compiler((os.path.abspath(path), *command[1:]), path) if path else None


def _zig(*options: str) -> Compiler | None:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    return Compiler((sys.executable, "-m", "ziglang", "cc", "-g0", *options), package.origin, is_zig=True)


def runtime_object(compiler: Compiler, name: str) -> bytes:
    """One of the runtime's C files, built for the plainest processor."""
    return _runtime(compiler, name, "-c")


def runtime_library(compiler: Compiler) -> bytes:
    return _runtime(compiler, "library.c", "-shared", "-pthread")


def program_binary(
    compiler: Compiler, program: Program, link: Sequence[str], objects: Mapping[str, bytes] | None = None
) -> bytes:
    """The kernels and their launch table, linked with `objects`."""
    flags = [*C_FLAGS, *compiler.spelt(program.flags), "-fPIC", "-fvisibility=hidden"]
    table, objects = sources.launch_table(program), objects or {}

    def build() -> bytes:
        first, *others = [sources.joined(x) for x in sources.balanced(program.kernels, host.usable_cores())] or [""]
        units = {f"kernels{number}": text for number, text in enumerate([first + table, *others])}
        files = {f"{name}.c": text.encode() for name, text in units.items()}
        compiles = [[*flags, "-c", f"{name}.c", "-o", f"{name}.o"] for name in units]
        linking = [*(f"{name}.o" for name in units), *objects, *link, "-lm"]
        return _build(compiler, {**files, **objects}, compiles, linking)

    name = _key(compiler, "binary", table, sources.joined(program.kernels), *flags, *link, *objects.values())
    return cache.remember(name, build)


def _key(compiler: Compiler, kind: str, *parts: str | bytes) -> str:
    return cache.key(kind, compiler.identity, host.cpu().architecture, *sources.runtime_files().values(), *parts)


def _runtime(compiler: Compiler, *arguments: str) -> bytes:
    arguments = (*C_FLAGS, "-fPIC", *arguments)
    return cache.remember(_key(compiler, "runtime", *arguments), lambda: _build(compiler, {}, [], arguments))


def _build(
    compiler: Compiler, files: Mapping[str, bytes], compiles: Sequence[Sequence[str]], last: Sequence[str]
) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="dynfuse-build-") as name:
            folder = Path(name)
            for file, data in {**{k: v.encode() for k, v in sources.runtime_files().items()}, **files}.items():
                (folder / file).write_bytes(data)
            _run_together(compiler, compiles, folder)
            _run_together(compiler, [[*last, "-o", "result.o"]], folder)
            return (folder / "result.o").read_bytes()
    except OSError as error:
        raise Error(f"cannot compile: {error}; check the compiler, and that TMPDIR is a folder with space") from error


def _run_together(compiler: Compiler, runs: Sequence[Sequence[str]], folder: Path) -> None:
    """Each run is a process group whose temporary files are in `folder`, so that an interruption leaves nothing."""
    import subprocess  # slow to import, and a warm start runs no compiler

    processes: list[subprocess.Popen[bytes]] = []
    try:
        for number, arguments in enumerate(runs):
            with open(folder / f"{number}.log", "wb") as log:
                processes.append(
                    subprocess.Popen(
                        [*compiler.command, *arguments],
                        cwd=folder,
                        env={**os.environ, "TMPDIR": str(folder)},
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        process_group=0,
                    )
                )
        for number, process in enumerate(processes):
            if process.wait():
                said = (folder / f"{number}.log").read_text(errors="replace")[:_LOG_CHARACTERS]
                raise Error(f"the C compiler failed: {shlex.join([*compiler.command, *runs[number]])}\n{said}")
    finally:
        for process in processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
