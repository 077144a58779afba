import jax
import jax.numpy as jnp
import pytest

import jaxsafe
from tests.helpers import f32, ones, only, profiled, watched

pytestmark = pytest.mark.jaxsafe(False)


def loaded(source, tmp_path):
    (file := tmp_path / "commented.py").write_text(source)
    namespace = {"jax": jax, "log": lambda x: jax.debug.callback(id, x)}
    exec(compile(source, str(file), "exec"), namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "body",
    [
        "log(x)  # jaxsafe: ignore[host-callback]",
        "log(x)  #jaxsafe:ignore[host-sync, host_callback] on purpose",
        "log(x)  # noqa: B018  # jaxsafe: ignore",
        "log(\n        x,\n    )  # jaxsafe: ignore[host-callback]",
        "y = (  # jaxsafe: ignore[host-callback]\n        1,\n        log(x),\n    )",
        "y = 1, \\\n        log(x)  # jaxsafe: ignore[host-callback]",
        "jax.jit(log)(x)  # jaxsafe: ignore[host-callback]",
    ],
)
def test_a_comment_exempts_its_statement_and_what_that_calls(body, tmp_path):
    f = loaded(f"def f(x):\n    {body}\n    return x\n", tmp_path)
    report = jaxsafe.check(f, f32())
    assert report.findings == () and "; 1 suppressed" in str(report)
    assert watched(jax.jit(f), ones()).findings == ()
    jaxsafe.jit(f)(ones())


@pytest.mark.parametrize(
    ("body", "remark"),
    [
        ('log(x), "# jaxsafe: ignore[host-callback]"', ""),
        ('log(x), """\n    # jaxsafe: ignore[host-callback]\n    """', ""),
        ("# jaxsafe: ignore[host-callback]\n    log(x)", ""),
        ("y = 1  # jaxsafe: ignore[host-callback]\n    log(x)", ""),
        ("if x.ndim == 0:  # jaxsafe: ignore[host-callback]\n        log(x)", ""),
        ("log(x)  # jaxsafe: ignore[host-sync]", ""),
        (
            "log(x)  # jaxsafe: ignore[callback]",
            "commented.py:2 names the unknown rule 'callback'. Did you mean 'host-callback'?",
        ),
        ("log(x)  # jaxsafe: ignore(host-sync)", "is not of the form"),
    ],
)
def test_what_exempts_nothing(body, remark, tmp_path):
    report = jaxsafe.check(loaded(f"def f(x):\n    {body}\n    return x\n", tmp_path), f32())
    assert [f.rule for f in report.errors] == ["host-callback"]
    assert remark in "".join(report.notes) and bool(remark) == bool(report.notes)


def test_unchecked_cannot_be_exempted(tmp_path):
    f = loaded("def f(x):\n    return float(x)  # jaxsafe: ignore\n", tmp_path)
    assert [finding.rule for finding in jaxsafe.check(f, f32()).errors] == ["unchecked"]


def read(x):
    return float(x)  # here


step = jax.jit(lambda x: x + x)


def test_only_the_commented_call_is_exempt():
    def loops():
        for _ in range(20):
            read(step(ones()))  # jaxsafe: ignore[host-sync]
        for _ in range(25):
            read(step(ones()))

    assert only(watched(loops), "host-sync", "eager").count == 25
    assert only(profiled(loops), "host-sync", "eager").count == 25


def test_a_commented_call_of_a_refusing_jit():
    total = jaxsafe.jit(lambda x: sum(x))
    total(ones(20))  # jaxsafe: ignore[scalar-indexing]
    with pytest.raises(jaxsafe.UnsafeError):
        total(ones(20))


def test_a_loop_and_a_definition():
    def unrolled(x):
        for _ in range(60):  # jaxsafe: ignore[unrolled-loop]
            x = jnp.sin(x)
        return x

    def anew():
        for _ in range(3):

            @jax.jit
            def same(x):  # jaxsafe: ignore[recompile]
                return x

            same(ones())

    assert jaxsafe.check(unrolled, f32()).findings == watched(anew).findings == ()
