"""Findings, reports, and how they are shown. Nothing here imports JAX."""

from .finding import Finding, Location, Phase, Severity
from .report import Report, SavedBytes, UnsafeError, UnsafeWarning

__all__ = [
    "Finding",
    "Location",
    "Phase",
    "Report",
    "SavedBytes",
    "Severity",
    "UnsafeError",
    "UnsafeWarning",
]
