"""What the generator of kernels assumes of JAX's lowering."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gtrees._base import internals


def text_of(function, *arguments, substitutes=None, target_of=lambda _: None):
    jaxpr = internals.with_custom_calls(jax.jit(function).trace(*arguments).jaxpr, target_of)
    return str(internals.lower_for_kernel(jaxpr, substitutes or {}))


def nested(x):
    return lax.fori_loop(0, 9, lambda _, x: lax.cond(x > 0, jax.jit(jnp.sin), jnp.exp, x), x)


def test_a_substitute_replaces_a_primitive_at_any_depth():
    text = text_of(nested, 1.0, substitutes={lax.sin_p: lambda x, **_: lax.tanh(x)})
    assert "stablehlo.tanh" in text and "stablehlo.sine" not in text
    assert "stablehlo.sine" in text_of(nested, 1.0)


def test_a_custom_call_replaces_an_equation_at_any_depth():
    text = text_of(nested, 1.0, target_of=lambda x: "mine" if x.primitive is lax.sin_p else None)
    assert "custom_call @mine" in text and "stablehlo.sine" not in text


def test_the_module_takes_every_argument_and_holds_every_constant():
    table = np.arange(100, dtype=np.float32)
    main = text_of(lambda unused, x: x * table, 1, 1.0).partition("@main(")[2].partition("\n")[0]
    assert main.count("%arg") == 2 and main.index("i32") < main.index("f32")


def test_the_results_of_a_scan_start_undefined():
    assert "AllocateBuffer" in text_of(lambda x: lax.scan(lambda x, _: (x, -x), x, length=9), 1.0)
