"""Hand each event to the tallies, and gather their faults."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ..._internals.events import Launch
from ..._internals.stacks import CallPath, call_path
from ..._program.locate import beneath_user, user_frame
from ...checker.rule import Fault
from ...checker.thresholds import Thresholds
from ...report.report import Watched
from ..programs import Ran
from .compilations import Compilations
from .copies import Copies
from .operations import Operations
from .stalls import Stalls
from .timeline import Site, Timeline
from .uploads import Uploads


def _site_at(sites: dict[Hashable, Site], path: CallPath, function: str) -> Site:
    # One call of a library may take several steps, each at a line of its own.
    return sites.setdefault((user_frame(path.stack), beneath_user(path.stack), function), Site())


class Profile:
    def __init__(self, thresholds: Thresholds):
        self.timeline = Timeline()
        self.stalls = Stalls(self.timeline, thresholds)
        self._uploads = Uploads(thresholds)
        self._operations, self._copies = Operations(thresholds), Copies(thresholds)
        self._compilations = Compilations(thresholds)
        self._site_at = functools.lru_cache(4096)(functools.partial(_site_at, {}))
        self._programs = self._steps = self._iterations = self._eager = self._compiled = 0
        self._compile_seconds = 0.0

    def compiled(self, seconds: float) -> None:
        self._compiled += 1
        self._compile_seconds += seconds
        self._compilations.compiled(call_path().stack, seconds, self.timeline.step)

    def uploaded(self, values: Sequence[Any]) -> None:
        self._uploads.see(values, call_path(), self.timeline.iteration)

    def launched(self, launch: Launch, ran: Ran) -> bool:
        """Returns whether the launch was a step."""
        timeline, function = self.timeline, ran.function
        is_step = launch.is_precompiled or bool(function and function.is_step)
        if launch.is_transformed and not is_step:
            return False  # the programs that it was turned into have been counted
        path, name = call_path(), function.name if function else ""
        self._compilations.launched(is_explained=is_step and launch.compile_seconds is not None)
        if is_step:
            site = self._site_at(path, name)
            starts_iteration = timeline.advance(site)
            self._steps += 1
            self._programs += ran.is_new
            self._iterations += starts_iteration
            self.stalls.step()
            self._operations.step(path, starts_iteration)
            self._uploads.step(launch, site, path, timeline.iteration)
        else:
            self._eager += 1
            self._operations.launch(path, name, timeline.iteration)
            self._uploads.see(launch.args, path, timeline.iteration)
        if launch.is_transformed:
            timeline.adopt_latest(path)
        else:
            timeline.record(launch.results, path)
        if ran.examined and ran.examined.updates:
            self._copies.see(launch, ran.examined.updates, path.stack, is_eager=not is_step)
        return is_step

    def advice(self) -> Iterator[Fault]:
        """The faults of the advisory rules."""
        yield from self._uploads.faults()
        yield from self._copies.faults()
        yield from self._operations.faults(self._steps, self._iterations)

    def faults(self) -> Iterator[Fault]:
        yield from self.stalls.faults(self._steps)
        yield from self._compilations.faults()
        yield from self.advice()

    def watched(self) -> Watched:
        counts = self._programs, self._steps, self._eager, self._compiled
        return Watched(*counts, self._compile_seconds)
