"""How the user steers one compilation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dynfuse.ir.errors import require
from dynfuse.ir.settings import Settings

PRECISIONS = {None: "float32", "f16": "float16", "f16_relaxed": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Options:
    fuse: bool = True
    precision: str | None = None
    settings: Mapping[str, Settings] = field(default_factory=dict)
    cut_after: Sequence[str] = ()
    # The tuner's choices name tensors as they are after the rewrites.
    split_after: Sequence[str] = ()  # where it prefers a cut
    fuse_after: Sequence[str] = ()  # where it prefers none
    tiles: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the tuner's (pixels, vectors), by component

    def __post_init__(self) -> None:
        require(
            self.precision in list(PRECISIONS),
            f'precision={self.precision!r} must be None, "f16", "f16_relaxed" or "bf16"',
        )
        require(isinstance(self.settings, Mapping | None), "settings= must map components' names to settings objects")
        require(not isinstance(self.cut_after, str), f"cut_after= takes a list of names, such as [{self.cut_after!r}]")
        for name, value in (self.settings or {}).items():
            require(
                isinstance(value, Settings), f"settings[{name!r}] is a {type(value).__name__}, not a settings object"
            )
        object.__setattr__(self, "settings", dict(sorted((self.settings or {}).items(), key=lambda item: str(item[0]))))
        object.__setattr__(self, "cut_after", tuple(sorted(set(self.cut_after or ()), key=str)))

    @property
    def float_storage(self) -> str:
        """What float32 tensors are kept in between the inputs and the outputs."""
        return PRECISIONS[self.precision]

    @property
    def is_relaxed(self) -> bool:
        """Whether every component of floats has `fast_relaxed_math`."""
        return self.precision == "f16_relaxed"
