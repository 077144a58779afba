from ...report.units import size
from ..rule import Fault, Rule


def fault(shape: tuple[int, ...], nbytes: int, cards: int) -> Fault:
    return Fault(
        rule=RULE,
        message=f"a sharded batch or activation is gathered whole onto each of {cards:,} cards "
        f"({size(nbytes)}, of shape {shape})",
        hint="If the samples are independent, put this operation in jax.shard_map over the batch "
        "axis. If weights are sharded too, pin the activations to that axis with "
        "jax.lax.with_sharding_constraint. If it does need every sample, exempt the line.",
    )


RULE = Rule(
    "all-gather",
    "warning",
    "Every card then holds the whole array and repeats the same work, so more cards do not help.",
    is_advisory=True,
    summary="A sharded batch or activation is gathered onto every card.",
    failing="""
    mesh = jax.sharding.AbstractMesh((4,), ("cards",), (jax.sharding.AxisType.Auto,))
    by_row = jax.NamedSharding(mesh, jax.P("cards"))
    x = jax.ShapeDtypeStruct((256, 512), "float32", sharding=by_row)
    report = jaxsafe.preview(lambda x: jnp.fft.rfft(x, axis=0), x, wrt=None).report
    """,
    fixed="""
    mesh = jax.sharding.AbstractMesh((4,), ("cards",), (jax.sharding.AxisType.Auto,))
    by_column = jax.NamedSharding(mesh, jax.P(None, "cards"))
    x = jax.ShapeDtypeStruct((256, 512), "float32", sharding=by_column)
    spec = by_column.spec
    f = jax.shard_map(lambda x: jnp.fft.rfft(x, axis=0), mesh=mesh, in_specs=spec, out_specs=spec)
    report = jaxsafe.preview(f, x, wrt=None).report
    """,
)
