"""Mark, with named scopes, why a result is made NaN, so that `diagnose` can say it."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

_CAUSE, _SPOILING = "jaxsafe.cause:", "jaxsafe.spoil"
_texts: dict[str, tuple[str, str]] = {}


def or_because(failed: Any, fails: Any, key: str, what: str, fix: str) -> Any:
    """`failed | fails`, marked with what a true `fails` means. `key` is a short name for that."""
    _texts[key] = what, fix
    with jax.named_scope(_CAUSE + key):
        return jax.lax.bitwise_or(*jnp.broadcast_arrays(failed, fails))


def cause_of(scopes: Iterable[str]) -> tuple[str, str] | None:
    """What has happened, and the fix, if an equation's scopes mark it as an `or_because`."""
    keys = (scope.removeprefix(_CAUSE) for scope in scopes if scope.startswith(_CAUSE))
    return _texts.get(next(keys, ""))


def spoiling() -> contextlib.AbstractContextManager[None]:
    """Marks the equations that write NaN after a failure."""
    return jax.named_scope(_SPOILING)


def is_spoiling(scopes: Iterable[str]) -> bool:
    return _SPOILING in scopes
