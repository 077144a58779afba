"""Find a project's `pyproject.toml`, and the packages that it installs."""

import contextlib
import importlib.metadata
import re
import tomllib
from pathlib import Path
from typing import Any


def nearest_pyproject(start: Path) -> Path | None:
    candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next((file for file in candidates if file.is_file()), None)


def packages_of(document: dict[str, Any]) -> tuple[str, ...]:
    """The import names of the project that a `pyproject.toml` describes."""
    name = document.get("project", {}).get("name") or document.get("tool", {}).get(
        "poetry", {}
    ).get("name")
    if not isinstance(name, str) or not name:
        return ()
    packages = {re.sub(r"[-.]", "_", spelling) for spelling in (name, name.lower())}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.distribution(name).files or []
        packages |= {f.parts[0].removesuffix(".py") for f in files if f.suffix == ".py"}
    return tuple(sorted(packages))


def own_packages(start: Path) -> tuple[str, ...]:
    file = nearest_pyproject(start)
    return packages_of(tomllib.loads(file.read_text("utf-8-sig"))) if file else ()
