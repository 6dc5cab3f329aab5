"""Tuning files: what `dynfuse tune` found, and how later compiles find it. docs/inspecting.md has the format.

Every version that was ever written must keep opening. A file may come from anyone, so nothing in it is trusted.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import platformdirs

from dynfuse.ir.errors import Error, require
from dynfuse.ir.machine import Gpu, Machine
from dynfuse.ir.options import Options
from dynfuse.ir.settings import DepthwiseConv2dSettings, DirectConv2dSettings
from dynfuse.ir.types import Shape

if TYPE_CHECKING:
    from dynfuse.load import LoadedGraph

FORMAT, VERSION = "dynfuse-tuning", 1
SUFFIX = ".tuning.json"
MAX_FILE_BYTES = 16 << 20
MAX_TILE = 64

# Part of the format: a processor is known by these, and a longer list would orphan the results already stored.
_FEATURES = "amx_int8 asimd asimddp asimdhp avx2 avx512_bf16 avx512_vnni avx512f avx512vbmi avx_vnni i8mm"
_SETTINGS = {"depthwise": (DepthwiseConv2dSettings, ("m0", "n0")), "direct": (DirectConv2dSettings, ("m0", "n0", "k0"))}
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}

TileSettings = DepthwiseConv2dSettings | DirectConv2dSettings
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Subject:
    """What a result is for. The thread count is no part of it, since results may not depend on that."""

    model_sha256: str
    inputs: Mapping[str, Shape]
    outputs: tuple[str, ...]
    device: str
    precision: str | None

    @classmethod
    def of(
        cls, graph: "LoadedGraph", shapes: Mapping[str, Shape] | None, machine: Machine, precision: str | None
    ) -> Self:
        inputs, outputs = graph.ports
        sizes = {port.name: tuple(shapes[port.name]) if shapes else port.type.shape for port in inputs}
        return cls(model_sha256(graph), sizes, tuple(port.name for port in outputs), device_name(machine), precision)


@dataclass(frozen=True)
class Steering:
    """Choices that take the place of the generator's own."""

    tiles: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    settings: Mapping[str, TileSettings] = field(default_factory=dict)
    cut_after: frozenset[str] = frozenset()
    fuse_after: frozenset[str] = frozenset()

    def __or__(self, later: "Steering") -> "Steering":
        return Steering(
            {**self.tiles, **later.tiles},
            {**self.settings, **later.settings},
            self.cut_after - later.fuse_after | later.cut_after,
            self.fuse_after - later.cut_after | later.fuse_after,
        )

    @property
    def names(self) -> set[str]:
        return {*self.tiles, *self.settings, *self.cut_after, *self.fuse_after}

    def under(self, own: Options) -> Options:
        """Wherever the user has chosen, that stands."""
        chosen = {*own.settings, *own.tiles}
        return replace(
            own,
            tiles={name: tile for name, tile in self.tiles.items() if name not in chosen} | dict(own.tiles),
            settings={name: x for name, x in self.settings.items() if name not in chosen} | dict(own.settings),
            split_after=sorted(self.cut_after),
            fuse_after=sorted(self.fuse_after.difference(own.cut_after)),
        )


@dataclass(frozen=True)
class Result:
    subject: Subject
    steering: Steering
    file: Path


@dataclass(frozen=True)
class Tunings:
    """Where a compile looks: in the results of a file that the user named, in the usual places, or nowhere."""

    given: tuple[Result, ...] = ()
    searches: bool = True

    @classmethod
    def of(cls, tuning: str | os.PathLike[str] | bool) -> Self:
        if isinstance(tuning, bool):
            return cls((), tuning)
        require(isinstance(tuning, str | os.PathLike), f"tuning= takes a file's path, True or False, not {tuning!r}")
        return cls(tuple(read(Path(tuning))), False)

    def results(self, graph: "LoadedGraph") -> Iterator[Result]:
        """This computer's own come before those that were shipped with the model."""
        yield from self.given
        if self.searches:
            source, own = graph.source, []
            with suppress(Error):
                own = [own_file(model_sha256(graph))] if os.path.isdir(own_folder()) else []
            for path in own + ([source.folder / (Path(source.label).name + SUFFIX)] if source.folder else []):
                yield from read(path) if os.path.isfile(path) else ()


def model_sha256(graph: "LoadedGraph") -> str:
    assert graph.source.sha256
    return graph.source.sha256


def device_name(machine: Machine) -> str:
    if isinstance(machine, Gpu):
        return f"opencl {machine.name}"
    features = (name for name in (*_FEATURES.split(), "amx_tile") if name in machine.features)  # "cpu" has no tiles
    return " ".join((machine.architecture, *features, f"L1={machine.l1_bytes >> 10}K L2={machine.l2_bytes >> 10}K"))


def own_folder() -> Path:
    """Apart from the cache, since a result takes minutes to find again."""
    try:
        return Path(os.environ.get("DYNFUSE_TUNING_DIR") or Path(platformdirs.user_data_dir(), "dynfuse", "tuning"))
    except RuntimeError:
        raise Error("there is no home folder to keep tuning results in; set DYNFUSE_TUNING_DIR") from None


def own_file(sha256: str) -> Path:
    return own_folder() / f"{sha256}{SUFFIX}"


def read(path: Path) -> list[Result]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        require(len(data) <= MAX_FILE_BYTES, f"it is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        whole = json.loads(data)
        require(isinstance(whole, dict) and whole.get("format") == FORMAT, f'it lacks "format": "{FORMAT}"')
        version = _typed(whole.get("version"), int, "version")
        require(version == VERSION, f"it has version {version}, and this dynfuse reads up to {VERSION}")
        return list(_each(whole.get("results"), "results", lambda entry, where: _result(entry, where, path)))
    except OSError as error:
        problem = f"cannot read it: {error.strerror}"
    except Error as error:
        problem = str(error)
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}"
    raise Error(f"tuning file {path}: {problem}; replace the file, or go without it (tuning=False, --no-tuning)")


def write(path: Path, subject: Subject, steering: Steering) -> None:
    """The file's results for other subjects stay."""
    with _replacing(path) as (earlier, draft):
        entries = [*(_entry(x.subject, x.steering) for x in earlier if x.subject != subject), _entry(subject, steering)]
        draft.write_text(json.dumps({"format": FORMAT, "version": VERSION, "results": entries}, indent=1) + "\n")
        draft.replace(path)


def require_writable(path: Path) -> None:
    """For before a long search."""
    with _replacing(path):
        pass


@contextmanager
def _replacing(path: Path) -> Iterator[tuple[list[Result], Path]]:
    try:
        earlier = read(path) if path.exists() else []
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            yield earlier, Path(folder, path.name)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}; see --output and DYNFUSE_TUNING_DIR") from error


def _entry(subject: Subject, steering: Steering) -> dict[str, Any]:
    settings = {
        name: {"kind": kind} | {key: getattr(value, key) for key in keys}
        for name, value in sorted(steering.settings.items())
        for kind, (made, keys) in _SETTINGS.items()
        if isinstance(value, made)
    }
    cuts = {"cut_after": sorted(steering.cut_after), "fuse_after": sorted(steering.fuse_after)}
    return {**asdict(subject), "tiles": dict(sorted(steering.tiles.items())), "settings": settings, **cuts}


def _result(entry: Any, where: str, path: Path) -> Result:
    def part(key: str, default: object = None) -> tuple[Any, str]:
        return _typed(entry, dict, where).get(key, default), f"{where}.{key}"

    subject = Subject(
        _string(*part("model_sha256")),
        _by_name(*part("inputs"), _numbers),
        _each(*part("outputs"), _string),
        _string(*part("device")),
        None if entry.get("precision") is None else _string(*part("precision")),
    )
    cuts, joins = (frozenset(_each(*part(key, []), _string)) for key in ("cut_after", "fuse_after"))
    require(not cuts & joins, f"{where} has {sorted(cuts & joins)} in both cut_after and fuse_after")
    tiles, settings = _by_name(*part("tiles", {}), _tile), _by_name(*part("settings", {}), _settings)
    return Result(subject, Steering(tiles, settings, cuts, joins), path)


def _typed(value: Any, wanted: type[_Item], where: str) -> _Item:
    if type(value) is not wanted:
        raise Error(f"{where} must be {_JSON_TYPES[wanted]}, not {json.dumps(value):.40}")
    return value


def _each(value: Any, where: str, parse: Callable[[Any, str], _Item]) -> tuple[_Item, ...]:
    return tuple(parse(item, f"{where}[{number}]") for number, item in enumerate(_typed(value, list, where)))


def _by_name(value: Any, where: str, parse: Callable[[Any, str], _Item]) -> dict[str, _Item]:
    return {name: parse(item, f"{where}[{name!r}]") for name, item in _typed(value, dict, where).items()}


def _string(value: Any, where: str) -> str:
    return _typed(value, str, where)


def _numbers(value: Any, where: str) -> tuple[int, ...]:
    return _each(value, where, lambda item, where: _typed(item, int, where))


def _tile(value: Any, where: str) -> tuple[int, int]:
    tile = _numbers(value, where)
    require(len(tile) == 2 and all(0 < n <= MAX_TILE for n in tile), f"{where} must be two sizes from 1 to {MAX_TILE}")
    return tile[0], tile[1]


def _settings(value: Any, where: str) -> TileSettings:
    """Only tile sizes: a file may not turn on anything that loosens the numerics."""
    kind = _string(_typed(value, dict, where).get("kind"), f"{where}.kind")
    require(kind in _SETTINGS, f"{where}.kind must be one of {list(_SETTINGS)}")
    made, keys = _SETTINGS[kind]
    try:
        settings: TileSettings = made(**{key: value.get(key) for key in keys})
    except Error as problem:
        raise Error(f"{where}: {problem}") from None
    return settings
