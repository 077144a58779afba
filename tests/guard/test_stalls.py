import collections
import logging
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsafe
from tests.helpers import installed, marker, ones, only, profiled, related, setting_up

pytestmark = pytest.mark.jaxsafe(False)


def update(w):
    return 0.99 * w, jnp.sum(w**2)


step, other = jax.jit(update), jax.jit(lambda w: w + 1)
log = logging.Logger("steps")
log.addHandler(logging.StreamHandler())
LIBRARY = installed("""
import numpy as np
def log_scalar(value): return float(value)
def validate(value): assert (value >= 0).all()
def plot(values): return np.asarray(values)
def fit(step, w, n):
    for _ in range(n):
        w, loss = step(w)
        float(loss)
def check_then_fit(step, w, n):
    validate(w)
    fit(step, w, n)
""")


def train(read, steps=20, step=step):
    w = ones(8)
    for _ in range(steps):
        w, loss = step(w)
        read(loss)


def is_minor(report):
    return report.errors + report.warnings == ()


@pytest.mark.parametrize(
    ("read", "severity"),
    [
        (lambda x: float(x), "error"),  # here
        (lambda x: x.item(), "error"),  # here
        (lambda x: 1 if x > 1 else 0, "error"),  # here
        (lambda x: np.asarray(x), "error"),  # here
        (lambda x: np.isnan(x), "error"),  # here
        (lambda x: float(jnp.sqrt(x).mean()), "error"),  # here
        (lambda x: jax.tree.all(jax.tree.map(jnp.isfinite, [x])), "error"),  # here
        (lambda x: f"{x:.3f}", "warning"),  # here
        (lambda x: "%.3f" % x, "warning"),  # noqa: UP031 # here
        (lambda x: print(x), "warning"),  # here
        (lambda x: print({"loss": x}), "warning"),  # here
        (lambda x: log.info("%f", x), "warning"),  # here
        (lambda x: jax.device_get({"a": x, "b": x}), "warning"),  # here
        (lambda x: x.block_until_ready(), "warning"),  # here
        (lambda x: jax.block_until_ready([x, x]), "warning"),  # here
        (lambda x: jnp.nonzero(x[None]), "warning"),  # here
        (lambda x: LIBRARY.log_scalar(x), "warning"),  # here
    ],
)
def test_a_read_at_every_step_however_it_is_spelled(read, severity):
    finding = only(profiled(train, read), "host-sync", "eager")
    assert (finding.severity, finding.count) == (severity, 20)
    assert finding.frequency == "on 20 of 20 steps" and finding.frequency in str(finding)


@pytest.mark.parametrize("jit", [eqx.filter_jit, jaxsafe.jit])
def test_a_wrapper_that_waits_is_no_fault_but_is_mentioned(jit):
    assert profiled(train, id, 40, jit(update)).findings == ()
    report = profiled(train, lambda x: x.item(), 40, jit(update))  # here
    finding = only(report, "host-sync", "eager")
    assert finding.count == 40 and "equinox, waits for each call too" in finding.hint


@given(every=st.integers(1, 12), steps=st.integers(20, 90), calls=st.integers(1, 3))
def test_the_grade_follows_the_rate(every, steps, calls):
    def loop():
        w = ones(8)
        for i in range(steps):
            w = other(w) if calls > 1 else w
            w = other(w) if calls > 2 else w
            w, loss = step(w)
            if i % every == every - 1:
                float(loss)

    (finding,) = profiled(loop).findings
    assert finding.count == steps // every
    assert finding.severity == ("error" if every == 1 else "note")


def test_the_reads_of_one_step_are_one_stall():
    def read(loss):
        float(loss)  # here
        float(loss + 1)  # also

    finding = only(profiled(train, read, 2000), "host-sync", "eager")
    assert finding.frequency == "on 2,000 of 2,000 steps"
    assert [marker(place) for place in related(finding, "also")] == ["also"]


@pytest.mark.parametrize("lag", [1, 5, 30])
def test_a_result_of_an_earlier_step_is_ready(lag):
    queue = collections.deque()

    def read(loss):
        queue.append(loss)
        return len(queue) > lag and float(queue.popleft())

    assert is_minor(profiled(train, read, 100))


def epochs(read_each_batch):
    w = ones(8)
    for _ in range(15):
        for _ in range(30):
            w = other(w)
        for _ in range(4 if read_each_batch else 1):
            float(step(w)[1])  # here


def test_an_evaluation_is_judged_by_its_own_loop():
    assert is_minor(profiled(epochs, False))
    assert only(profiled(epochs, True), "host-sync", "eager").frequency == "on 60 of 60 steps"


def first_steps():
    w = ones(8)
    for i in range(300):
        w, loss = step(w)
        if i < 20 or i % 100 == 0:
            float(loss)


def collected():
    losses = []
    train(losses.append, 300)
    return LIBRARY.plot(losses), [float(loss) for loss in losses]


def table():
    w = other(ones(30))
    return [f"{w[i].item():.3f}" for i in range(30)]


def schedule():
    rates, w = ones(300), ones(8)
    for i in range(300):
        w = other(w * rates[i])


def read_by_another_thread():
    def read(loss):
        thread = threading.Thread(target=float, args=[loss])
        thread.start(), thread.join()

    train(read)


@pytest.mark.parametrize(
    "fn",
    [
        *(first_steps, collected, table, schedule, read_by_another_thread),
        lambda: train(LIBRARY.validate),
        lambda: [LIBRARY.plot(other(ones(8))) for _ in range(20)],
        lambda: LIBRARY.fit(step, ones(8), 20),
        lambda: LIBRARY.fit(lambda w: step(w), ones(8), 20),
        lambda: train(jaxsafe.allow("host-sync")(float)),
    ],
)
def test_what_costs_little_is_at_most_a_note(fn):
    report = profiled(fn)
    assert is_minor(report), report


def animate(read, plot_every):
    w = ones(8)
    for i in range(40):
        w, loss = step(w)
        read(loss)
        if i % plot_every == 0:
            LIBRARY.plot(other(w))


def test_printing_adds_nothing_to_a_loop_that_plots_every_step():
    report = profiled(animate, print, 1)
    assert [f.severity for f in report.findings] == ["note", "note"]
    assert all("as for a plot" in f.hint for f in report.findings)


@pytest.mark.parametrize(
    ("read", "plot_every", "severity"),
    [(print, 2, "warning"), (print, 40, "warning"), (float, 1, "error")],
)
def test_a_plot_excuses_no_other_stall(read, plot_every, severity):
    report = profiled(animate, read, plot_every)
    assert [f.severity for f in report.errors + report.warnings] == [severity]


def test_a_librarys_note_shows_the_read_that_it_repeats():
    (note,) = profiled(LIBRARY.check_then_fit, step, ones(8), 20).findings
    assert [place.function for place in related(note, "library")] == ["fit"]
    assert "progress bar" in note.hint


def test_a_single_plot_needs_no_advice():
    (note,) = profiled(lambda: LIBRARY.plot(other(ones(8)))).findings
    assert note.hint.startswith("None is needed")


def test_a_long_loop_over_elements_is_still_an_error():
    assert only(profiled(lambda: sum(ones(300))), "scalar-indexing", "eager").count == 300  # here


def test_notes_are_folded_and_the_report_ends_with_what_was_watched():
    fresh = jax.jit(lambda w: update(w))
    report = profiled(lambda: (train(id, 1200, fresh), first_steps()))
    assert "-->" not in str(report) and "1 note (1 host-sync)" in str(report)
    assert "on 22 of 1,500 steps" in report.to_text(verbose=True)
    assert str(report).splitlines()[-1].startswith("watched: 2 programs in 1,500 steps")
    assert report.watched.compilations >= 1 and report.watched.compile_seconds > 0
    assert jaxsafe.Report.from_json(report.to_json()) == report
    assert str(profiled(int)) == "nothing was watched: no JAX program ran in the guarded code"


def test_the_costliest_line_comes_first():
    def loops():
        for _ in range(20):
            float(step(ones(8))[1])  # short
        for _ in range(50):
            float(step(ones(8))[1])  # long

    assert list(map(marker, profiled(loops).errors)) == ["long", "short"]


def test_a_check_that_runs_only_on_failure_is_a_warning():
    checked = jax.jit(lambda x: eqx.error_if(x, x < 0, "negative"))  # here
    assert only(profiled(checked, ones()), "host-callback").severity == "warning"


def test_a_profile_never_raises_and_leaves_an_outer_guard_strict():
    with setting_up(), pytest.raises(jaxsafe.UnsafeError), jaxsafe.guard():
        profiled(train, float)


def eager_gradient():
    loss, w = jax.jit(lambda w: jnp.sum(w**2)), ones(8)
    for _ in range(20):
        value, _ = jax.value_and_grad(loss)(w)
        float(value)  # here


def eager_optimiser():
    adam, w = optax.adam(0.1), ones(8)
    state = adam.init(w)
    for _ in range(20):
        w, loss = step(w)
        _, state = adam.update(w, state)  # which calls jitted helpers of its own
        float(loss)  # here


@pytest.mark.parametrize("loop", [eager_gradient, eager_optimiser])
def test_a_step_among_eager_work(loop):
    assert only(profiled(loop), "host-sync", "eager").frequency == "on 20 of 20 steps"
