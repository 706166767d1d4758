"""Pins what eager operations assume of JAX's private names."""

import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import run_python
from jax._src import config

from gtrees._base import internals


def only_equation(function, *args):
    (equation,) = jax.make_jaxpr(function)(*args).eqns
    return equation.primitive, [each.aval for each in equation.invars], equation.params


def test_every_setting_that_eager_code_reads_is_in_the_key():
    root = pathlib.Path(internals.JAX_FOLDER, "_src")
    files = [
        path for name in ("numpy", "lax", "nn", "random") for path in (root / name).rglob("*.py")
    ]
    names = {
        name for path in files for name in re.findall(r"config\.(\w+)\.value", path.read_text())
    }
    read = {getattr(config, name).name for name in names if hasattr(config, name)}
    in_key = {*internals.context(), *(each.name for each in internals.EAGER_SETTINGS)}
    assert "jax_check_static_indices" in in_key
    # The first only checks JAX itself. The others are for functions that are not routed.
    assert read - in_key <= {
        "jax_enable_checks",
        "jax_use_magma",
        "jax_use_rgv3",
        "jax_ragged_dot_use_ragged_dot_instruction",
    }


def test_which_primitives_keep_values():
    x = jnp.ones(2)
    kept = [jax.device_put, jnp.copy, internals.weaken]
    changed = [
        lambda x: jax.device_put(x, jax.devices()[0]),
        lambda x: jax.device_put(x, donate=True),
        lambda x: x.astype(jnp.float16),
    ]
    answers = [internals.keeps_values(*only_equation(each, x)) for each in kept + changed]
    assert answers == [True] * 3 + [False] * 3


def test_which_primitives_rearrange():
    functions = [jnp.transpose, lambda x: jax.lax.reshape(x, (4,)), jax.lax.neg]
    primitives = [only_equation(each, jnp.ones((2, 2)))[0] for each in functions]
    assert list(map(internals.rearranges, primitives)) == [True, True, False]


@pytest.mark.skipif(internals.fuses_across_barriers(jax.devices()[0]), reason="XLA drops them")
def test_a_barrier_keeps_a_product_and_a_sum_apart():
    x, y, z = jnp.asarray(np.random.default_rng(0).normal(size=(3, 256)))
    together = jax.jit(lambda x, y, z: jax.lax.optimization_barrier(x * y) + z)
    np.testing.assert_array_equal(together(x, y, z), x * y + z)


def test_small_names():
    key = jax.random.key(3)
    assert internals.key_data(key).tolist() == [0, 3]
    assert internals.type_of(1.0) == jax.typeof(1.0)
    assert (
        jax.tree.map(lambda _: sys._getframe(1).f_globals["__name__"], 0) == internals.TREE_MODULE
    )


@pytest.mark.parametrize("make", [jnp.zeros, lambda n: jax.random.split(jax.random.key(0), n)])
def test_iteration_takes_its_rows_in_blocks(make):
    rows = iter(x := make(internals.ROWS_TAKEN_AHEAD + 1))
    next(rows)
    x.delete()
    for _ in range(internals.ROWS_TAKEN_AHEAD - 1):
        next(rows)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        next(rows)


def test_started_clients_are_seen():
    source = """
        import jax
        from gtrees._base.internals import has_started_clients
        print(has_started_clients(), jax.devices("cpu") and has_started_clients())
    """
    assert run_python(source, JAX_PLATFORMS="cpu").stdout == "False True\n"
