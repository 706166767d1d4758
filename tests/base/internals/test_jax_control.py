"""Pins how JAX's calls, loops and scans keep their jaxprs and order their operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gtrees._base import internals
from gtrees._plan.operations import interpret


def last_equation(fun, *args):
    return internals.prune(jax.jit(fun).trace(*args).jaxpr).jaxpr.eqns[-1]


def test_parts_of_a_while():
    def loop(limit, step, x):
        return lax.while_loop(lambda x: x < limit, lambda x: x + step, x)

    test, trip, *counts = internals.parts_of_while(last_equation(loop, 1.0, 2.0, 3.0))
    assert (counts, len(test.in_avals), len(trip.in_avals)) == ([1, 1], 2, 2)
    batched = last_equation(jax.vmap(loop, (None, None, 0)), 1.0, 2.0, np.ones(2))
    assert internals.parts_of_while(batched).test.out_avals[0].shape == (2,)
    assert internals.parts_of_scan(batched) is None


def test_parts_of_a_scan():
    def scan(step, x, xs):
        def trip(carry, each):
            return (carry[0] + step, carry[1] * carry[0]), each + carry[1]

        return lax.scan(trip, (x, 2 * x), xs, reverse=True, unroll=2)

    trip, *counts, options = internals.parts_of_scan(last_equation(scan, 1.0, 2.0, np.ones(5)))
    assert (counts, len(trip.in_avals), len(trip.out_avals)) == ([1, 2], 4, 3)
    assert options == {"length": 5, "reverse": True, "unroll": 2}


def with_a_rule(a, b):
    scale = jax.custom_vjp(lambda x: x * a + 1)
    scale.defvjp(lambda x: (x * a + 1, None), lambda _, g: (g,))
    return scale(b)


def solve(a, b):
    twice, thrice = 2 * a, 3 * a
    return lax.custom_linear_solve(
        lambda x: a * x, b, lambda _, x: x * 2 / twice, lambda _, x: x * 3 / thrice
    )


CALLS = {
    "jit": jax.jit(lambda a, b: a - b),
    "custom_jvp": lambda a, b: jax.nn.relu(a - b),
    "custom_vjp": with_a_rule,
    "checkpoint": jax.checkpoint(lambda a, b: a - b),
    "checkpoint in a gradient": jax.grad(jax.checkpoint(lambda a, b: jnp.sin(a * b))),
    "linear solve": solve,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_calls_body_gives_what_the_call_does(name):
    args, opened = (np.float32(5), np.float32(2)), []

    def evaluate(jaxpr, inputs):
        return interpret(jaxpr, getattr(jaxpr, "consts", ()), inputs, apply, lambda _, x: x)

    def apply(equation, operands):
        if (body := internals.body_of_call(equation)) is None:
            return internals.bind(equation.primitive, operands, equation.params)
        opened.append(equation)
        return evaluate(body, internals.inputs_of_call(equation, operands))

    jaxpr = internals.prune(jax.jit(lambda a, b: CALLS[name](a, b)).trace(*args).jaxpr).jaxpr
    inlined = jax.jit(lambda *inputs: evaluate(jaxpr, inputs)[0])
    assert float(inlined(*args)) == pytest.approx(float(CALLS[name](*args)))
    assert opened and opened[0] is jaxpr.eqns[-1]
    assert ("optimization_barrier" in inlined.lower(*args).as_text()) == ("gradient" in name)


def test_stablehlo_shows_a_loop_that_the_jaxpr_hides():
    hidden = last_equation(lax.igamma, np.float32(1), np.float32(2))
    assert "stablehlo.while" in internals.stablehlo_of(hidden, "cuda")


def test_a_change_to_the_lowered_module_is_compiled():
    lowered = jax.jit(lambda x: x + 3).lower(1)
    module = internals.module_of(lowered)
    (main,) = module.body.operations
    *_, end = main.body.blocks[0].operations
    with module.context, end.location, internals.ir.InsertionPoint(end):
        end.operands[0] = internals.stablehlo.negate(end.operands[0])
    assert lowered.compile()(1) == -4
