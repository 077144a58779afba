"""Act as soon as a script has imported JAX.

Importing it sooner would freeze the settings that the script puts in the environment.
"""

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder(importlib.abc.MetaPathFinder):
    """It also follows jaxsafe's own modules: they import JAX, and `action` needs them whole."""

    def __init__(self, action: Callable[[], None]):
        self._action: Callable[[], None] | None = action
        self._loading = 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "jax" and not name.startswith("jaxsafe."):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        self._loading += 1
        try:
            yield
        finally:
            self._loading -= 1
        self.act_if_ready()

    def act_if_ready(self) -> None:
        if self._action and not self._loading and "jax" in sys.modules:
            action = self._action
            self.remove()
            action()

    def remove(self) -> None:
        self._action = None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    def __init__(self, loader: Any, finder: _Finder):
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        with self._finder.loading():
            self._loader.exec_module(module)


@contextlib.contextmanager
def once_jax_is_imported(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` in whichever thread or task imports JAX, before that import returns."""
    finder = _Finder(action)
    sys.meta_path.insert(0, finder)
    try:
        finder.act_if_ready()
        yield
    finally:
        finder.remove()
