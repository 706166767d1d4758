"""Marked loops and branches compute what the originals did, if each runs as its marks say.

On a GPU conditional nodes obey the marks. Here they become the tests of ordinary loops.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same, fresh, sample
from control_flow import random_program
from jax import lax

from gtrees._base import internals
from gtrees._base.internals import ir, stablehlo
from gtrees._compile import costs
from gtrees._compile.cuda import hlo, regions


def operations_named(module, name):
    found = []

    def visit(operation):
        found.extend([operation] * (operation.name == name))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def is_mark(call):
    return call is not None and call.attributes["call_target_name"].value == hlo.MARK


def obey(module):
    """Each link gets its mark's flag, and each region goes on while its link is set."""
    calls = operations_named(module, "stablehlo.custom_call")
    for loop in operations_named(module, "stablehlo.while"):
        if is_mark(regions._producer(loop.operands[1], "stablehlo.custom_call")):
            test = loop.regions[0].blocks[0]
            with ir.InsertionPoint(end := regions._operations(test)[-1]):
                end.operands[0] = regions._compare(test.arguments[1], "NE", np.int8(0))
    for call in calls:
        with ir.InsertionPoint(call):
            kind = call.result.type
            if not is_mark(call):
                new = stablehlo.convert(ir.RankedTensorType.get([], kind.element_type), junk())
                new = stablehlo.broadcast_in_dim(kind, new, [])
            else:
                new = stablehlo.convert(kind, call.operands[0])
        call.result.replace_all_uses_with(new)
        call.erase()


def junk():
    return regions._constant(np.int32(55))


def marked(fun, *args, dropped=()):
    """Returns the compiled function, and the role of each mark."""
    lowered = jax.jit(fresh(fun)).lower(*args)
    module = internals.module_of(lowered)
    regions.mark(module, dropped)
    module.operation.verify()
    marks = filter(is_mark, operations_named(module, "stablehlo.custom_call"))
    roles = [hlo.Role(each.attributes["backend_config"]["role"].value).name for each in marks]
    with module.context, ir.Location.unknown():
        obey(module)
    return lowered.compile(), roles


@pytest.mark.parametrize("seed", range(6))
def test_random_control_flow(seed, monkeypatch):
    monkeypatch.setattr(costs, "is_unrolled", lambda trips, size: seed % 2 == 0)
    fun, rng = random_program(seed, None), np.random.default_rng(seed)
    inputs = [list(rng.integers(0, 97, (3, 3), np.int32)) for _ in range(12)]
    compiled, plain = marked(fun, inputs[0])[0], jax.jit(fun)
    assert_same(list(map(compiled, inputs)), list(map(plain, inputs)))


def count_to(n, x):
    return lax.scan(lambda x, _: (jnp.sin(x), None), x, length=n)[0]


LOOP, BRANCH = ["BEFORE_LOOP", "INSIDE"], ["BEFORE_BRANCH", "INSIDE"]
MARKS = {
    "a while": (lambda i, x: lax.fori_loop(0, i, lambda _, x: jnp.sin(x), x), LOOP),
    "a short scan": (lambda i, x: count_to(50, x), []),
    "a long scan": (lambda i, x: count_to(5000, x), LOOP),
    "short scans that are long together": (
        lambda i, x: lax.fori_loop(0, 100, lambda _, x: count_to(100, x), x),
        LOOP,
    ),
    "two branches": (lambda i, x: lax.cond(i > 0, jnp.sin, jnp.cos, x), 2 * BRANCH),
    "a branch that does nothing": (lambda i, x: lax.cond(i > 0, jnp.sin, lambda x: x, x), BRANCH),
    "a branch of constants": (lambda i, x: lax.cond(i > 0, jnp.zeros_like, jnp.sin, x), BRANCH),
    "branches that swap": (
        lambda i, x: lax.cond(i > 0, lambda a, b: (a, b), lambda a, b: (b, a), x, -x),
        BRANCH,
    ),
    "a constant index": (lambda i, x: lax.cond(True, jnp.sin, jnp.cos, x), []),
}


@pytest.mark.parametrize("name", MARKS)
def test_what_is_marked(name):
    fun, wanted = MARKS[name]
    compiled, roles = marked(fun, 0, sample(0, 4))
    assert roles == wanted
    for i in range(3):
        assert_same(compiled(i, sample(i, 4)), jax.jit(fun)(i, sample(i, 4)))


def test_one_call_of_a_function_can_lose_its_loop_while_another_keeps_it():
    inner = jax.jit(MARKS["a while"][0])
    outer = jax.jit(lambda i, x: inner(i, x) + 1)
    x = sample(0, 4)
    compiled, roles = marked(lambda i, x: (outer(i, x), outer(i, -x)), 0, x, dropped={0})
    assert roles == LOOP
    assert_same(compiled(2, x), (outer(2, x), 1 - x))


def test_loops_that_only_jaxs_lowering_shows_are_marked():
    def draw(key):
        return jax.random.gamma(key, 0.5, (8,))

    compiled, roles = marked(draw, jax.random.key(0))
    assert "BEFORE_LOOP" in roles
    assert_same(compiled(jax.random.key(1)), draw(jax.random.key(1)))
