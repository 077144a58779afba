"""Watch a running program. The underscore leaves the name `jaxsafe.guard` to the function."""

from .._internals.imports import defer_pallas

defer_pallas()  # the plugin and the command import this package directly
