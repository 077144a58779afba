"""Exempt a region of code from some rules."""

import contextlib
import contextvars
import functools
from collections.abc import Iterable, Iterator

import jax

from .._internals.stacks import CallPath, Stack, call_path
from .comments import comments_at
from .rules import exemptable, exemptions

_SCOPE = "jaxsafe.allow:"
_ESCAPED = "_jaxsafe_allowed"
allowed_now: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar(
    "jaxsafe_allowed", default=frozenset()
)


def allow(*rules: str) -> "contextlib._GeneratorContextManager[None]":
    """Exempt a block, or a decorated function, from `rules`; from all of them if none is named.

    It covers what is traced inside, and the gradient of that.

    ```python
    def step(x):
        with jaxsafe.allow("host-callback"):
            jax.debug.print("x = {}", x)
        return 2 * x

    assert jaxsafe.check(step, jnp.ones(3)).ok
    ```

    Args:
        *rules: The names of rules. `unchecked` cannot be among them.

    Returns:
        A context manager, which is also a decorator.

    Raises:
        ValueError: If a name is unknown, or is `"unchecked"`.
        TypeError: If it is used as a decorator without its parentheses.
    """
    if len(rules) == 1 and callable(rules[0]):
        raise TypeError("allow needs its parentheses as a decorator: write @jaxsafe.allow().")
    return region(exemptions(rules) or exemptable())


@contextlib.contextmanager
def region(rules: frozenset[str]) -> Iterator[None]:
    """Mark all that can leave a block: its equations, its eager faults and its exception."""
    # The named scope stays on the equations, through caches and transformations.
    scope = jax.named_scope(_SCOPE + ",".join(sorted(rules))) if rules else contextlib.nullcontext()
    token = allowed_now.set(allowed_now.get() | rules)
    try:
        with scope:
            yield
    except Exception as error:
        vars(error)[_ESCAPED] = allowed_at(error) | rules
        raise
    finally:
        allowed_now.reset(token)


def allowed_in(scopes: Iterable[str]) -> set[str]:
    """The rules that are exempted for an equation with these named scopes."""
    lists = (scope.removeprefix(_SCOPE) for scope in scopes if scope.startswith(_SCOPE))
    return {rule for names in lists for rule in names.split(",")}


def commented(stack: Stack) -> frozenset[str]:
    """The rules that comments exempt, on any statement of a stack."""
    comments = (c for frame in stack.frames for c in comments_at(frame.file, frame.line))
    return frozenset().union(*(comment.rules for comment in comments))


@functools.lru_cache(maxsize=4096)
def _commented_on(path: CallPath) -> frozenset[str]:
    return commented(path.stack)


def allowed_here(path: CallPath | None = None) -> frozenset[str]:
    """The rules that are exempted for the running code, by `allow` or by a caller's comment."""
    return allowed_now.get() | _commented_on(path or call_path())


def allowed_at(error: BaseException) -> frozenset[str]:
    """The rules that were exempted where an exception was raised."""
    return vars(error).get(_ESCAPED, frozenset())
