"""Find where a JAX function or its gradient leaves the device, without a GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from ._internals.imports import defer_pallas

if TYPE_CHECKING:
    from . import nn as nn
    from ._diagnose.diagnose import diagnose as diagnose
    from ._guard.guard import Guard as Guard
    from ._guard.guard import guard as guard
    from ._preview.preview import preview as preview
    from .arrays.flat_params import FlatParams as FlatParams
    from .arrays.flat_params import flatten as flatten
    from .arrays.labels import onecold as onecold
    from .arrays.labels import onehot as onehot
    from .arrays.one_hot import OneHot as OneHot
    from .arrays.per_field import per_field as per_field
    from .checker.allow import allow as allow
    from .checker.check import assert_safe as assert_safe
    from .checker.check import check as check
    from .checker.jit import jit as jit
    from .checker.thresholds import Thresholds as Thresholds
    from .repair.nan_on_error import nan_on_error as nan_on_error
    from .report import Finding as Finding
    from .report import Location as Location
    from .report import Report as Report
    from .report import UnsafeError as UnsafeError
    from .report import UnsafeWarning as UnsafeWarning
    from .report.preview import PassPreview as PassPreview
    from .report.preview import Preview as Preview
    from .report.preview import PreviewError as PreviewError

__version__ = "0.1.0"

# Loaded on first use, so that the command and the pytest plugin start without importing JAX.
_EXPORTS = {
    "Finding": ".report",
    "FlatParams": ".arrays.flat_params",
    "Guard": "._guard.guard",
    "Location": ".report",
    "OneHot": ".arrays.one_hot",
    "PassPreview": ".report.preview",
    "Preview": ".report.preview",
    "PreviewError": ".report.preview",
    "Report": ".report",
    "Thresholds": ".checker.thresholds",
    "UnsafeError": ".report",
    "UnsafeWarning": ".report",
    "allow": ".checker.allow",
    "assert_safe": ".checker.check",
    "check": ".checker.check",
    "diagnose": "._diagnose.diagnose",
    "flatten": ".arrays.flat_params",
    "guard": "._guard.guard",
    "jit": ".checker.jit",
    "nan_on_error": ".repair.nan_on_error",
    "nn": "",
    "onecold": ".arrays.labels",
    "onehot": ".arrays.labels",
    "per_field": ".arrays.per_field",
    "preview": "._preview.preview",
}
__all__ = list(_EXPORTS)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'jaxsafe' has no attribute {name!r}")
        defer_pallas()
        if not _EXPORTS[name]:
            return importlib.import_module(f".{name}", __name__)
        globals()[name] = getattr(importlib.import_module(_EXPORTS[name], __name__), name)
        return globals()[name]
