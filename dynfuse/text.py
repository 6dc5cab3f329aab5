"""Names and quantities as people read them."""

import unicodedata


def printable(text: object) -> str:
    """Names and labels come from files, and must not steer a terminal or break an XML document."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" else c for c in str(text)
    )


def shortened(name: str, length: int = 72) -> str:
    """A converter may join the names of all the operators that it merged."""
    name, half = printable(name), length // 2
    return name if len(name) <= length else f"{name[: half - 1]}…{name[-half:]}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_rounded(seconds * scale)} {unit}"


def size(nbytes: int) -> str:
    unit, scale = ("MiB", 2**20) if nbytes >= 2**20 else ("KiB", 2**10)
    return f"{nbytes} B" if nbytes < 2**10 else f"{_rounded(nbytes / scale)} {unit}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _rounded(value: float) -> str:
    return f"{value:.{(value < 100) + (value < 10)}f}"
