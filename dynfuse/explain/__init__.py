"""What the compiler decided, and why: as text, as data, as a picture and as a page."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from dynfuse import text
from dynfuse.explain.layout import laid_out
from dynfuse.explain.links import links
from dynfuse.ir.errors import require
from dynfuse.ir.graph import Graph
from dynfuse.ir.program import Program, write_files

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=jinja2.select_autoescape(["html.j2", "svg.j2"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(printable=text.printable, shortened=text.shortened, size=text.size, counted=text.counted)


class Explanation:
    """It prints as text, and a notebook shows it as a picture. `graph` is the one that `program` was made from."""

    def __init__(self, program: Program, graph: Graph | None = None, tuning: Path | None = None) -> None:
        self.program, self.tuning = program, tuning
        self.links = links(program, graph)

    def as_dict(self) -> dict[str, Any]:
        program = self.program
        kernels = [
            {"number": number, "name": x.name, "components": x.components, **asdict(x.report)}
            | {"weights_bytes": x.weights_bytes, "scratch_bytes": x.scratch_bytes}
            | {"after": [n for (kind, n), reader in self.links if kind == "kernel" and reader == ("kernel", number)]}
            for number, x in enumerate(program.kernels)
        ]
        return {
            "target": program.machine.name,
            "tuning": self.tuning and str(self.tuning),
            "arena_bytes": program.arena_bytes,
            "scratch_bytes": program.scratch_bytes,
            "weights_bytes": program.weights.nbytes,
            "bytes_moved": sum(x.report.bytes_moved for x in program.kernels),
            "bytes_saved": sum(x.report.bytes_saved for x in program.kernels),
            "kernels": kernels,
        }

    def svg(self) -> str:
        return self._picture(linked=False)

    def html(self) -> str:
        """One page that needs no other file and runs no script."""
        sources = [kernel.source for kernel in self.program.kernels]
        return self._rendered("page.html.j2", picture=self._picture(linked=True), sources=sources)

    def write(self, path: str | os.PathLike[str]) -> None:
        """In the form that the file's extension names."""
        path = Path(path)
        forms = {".html": self.html, ".svg": self.svg, ".txt": self.__repr__, ".json": self._json}
        require(path.suffix.lower() in forms, f"{path}: the name must end in one of {', '.join(forms)}")
        write_files(path.parent, {path.name: forms[path.suffix.lower()]().encode() + b"\n"})

    def __repr__(self) -> str:
        return self._rendered("text.j2").rstrip()

    def _repr_svg_(self) -> str:
        return self.svg()

    def _json(self) -> str:
        return json.dumps(self.as_dict(), indent=2, default=int)

    def _picture(self, linked: bool) -> str:
        return _TEMPLATES.get_template("picture.svg.j2").render(
            layout=laid_out(self.program, self.links), linked=linked
        )

    def _rendered(self, template: str, **more: object) -> str:
        return _TEMPLATES.get_template(template).render(whole=self.as_dict(), **more)
