"""Modules that a warm start has no need of."""

import importlib
from typing import Any


class Deferred:
    """Stands for a module, and imports it on first use. importlib's LazyLoader is unsafe in threads before 3.12."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)
