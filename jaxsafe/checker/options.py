import dataclasses
import fnmatch
import os
from collections.abc import Iterable
from pathlib import PurePath

from ..report import Severity
from .rules import exemptions, known
from .thresholds import Thresholds

PLATFORMS = ("cuda", "rocm", "tpu", "cpu")
Names = str | Iterable[str]


@dataclasses.dataclass(frozen=True)
class Options:
    """What to look for, and what to make of it. Only the first four have a library argument."""

    platform: str = "cuda"
    ignore: frozenset[str] = frozenset()
    thresholds: Thresholds = dataclasses.field(default_factory=Thresholds)
    select: frozenset[str] = frozenset()
    severity: tuple[tuple[str, Severity], ...] = ()
    per_file: tuple[tuple[str, frozenset[str]], ...] = ()
    """The rules to ignore in the files that match a pattern, relative to `root`."""
    per_library: tuple[tuple[str, frozenset[str]], ...] = ()
    root: str = ""

    @classmethod
    def validated(
        cls, platform: str, ignore: Names, thresholds: Thresholds | None, select: Names = ()
    ) -> "Options":
        if platform not in PLATFORMS:
            raise ValueError(
                f"Unknown platform {platform!r}. The platforms are: {', '.join(PLATFORMS)}."
            )
        if thresholds is not None and not isinstance(thresholds, Thresholds):
            raise TypeError(
                f"thresholds must be a jaxsafe.Thresholds, not {thresholds!r}. "
                "Write, for example, jaxsafe.Thresholds(scalar_elements=64)."
            )
        return cls(platform, exemptions(ignore), thresholds or Thresholds(), known(select))

    def also_ignoring(self, rules: frozenset[str]) -> "Options":
        return dataclasses.replace(self, ignore=self.ignore | rules)

    def ignores_in_file(self, rule: str, file: str) -> bool:
        patterns = [pattern for pattern, rules in self.per_file if rule in rules or "*" in rules]
        if not patterns:
            return False
        paths = {os.path.abspath(file), os.path.realpath(file)}
        relative = [
            PurePath(p).relative_to(self.root)
            for p in paths
            if PurePath(p).is_relative_to(self.root)
        ]
        candidates = [*(path.as_posix() for path in relative), os.path.basename(file)]
        return any(_matches(path, pattern) for path in candidates for pattern in patterns)

    def ignores_in_libraries(self, rule: str, libraries: Iterable[str | None]) -> bool:
        named = {name for name, rules in self.per_library if rule in rules or "*" in rules}
        return bool(named) and not named.isdisjoint(libraries)


def _matches(path: str, pattern: str) -> bool:
    """As in Ruff, `*` crosses folders. A folder's pattern covers all that is in it."""
    pattern = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
    spellings = {pattern, pattern.replace("**/", "")}
    return any(fnmatch.fnmatch(path, s) or fnmatch.fnmatch(path, f"{s}/*") for s in spellings)
