"""Run a function and its gradient with probes, to find the line behind a wrong number."""

from .._internals.imports import defer_pallas

defer_pallas()
