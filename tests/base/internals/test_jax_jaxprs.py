"""Pins what gtrees assumes of JAX's traces and jaxprs."""

import inspect
import traceback

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, sample
from jax.experimental.layout import Format, Layout

import gtrees
from gtrees._base import internals

CPU = jax.devices("cpu")[1]


def jaxpr_of(fun, *args):
    return jax.jit(fun).trace(*args).jaxpr


def equations_of(fun, *args):
    return internals.open_jaxpr(jaxpr_of(fun, *args)).eqns


def test_only_arrays_that_others_hold_are_copied():
    held, number = np.ones(3, np.float32), np.array(2, np.float32)
    own = jax.make_jaxpr(lambda x: jax.nn.gelu(2 * x) + np.arange(3.0, dtype="f"))(held)
    assert internals.as_first_seen(own) is own
    inner = jax.jit(lambda x: x * held * number)
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.cond(x[0] > 0, inner, jnp.negative, x))(held)
    copy = internals.as_first_seen(jaxpr)
    held[:], number[()] = 5, 7
    assert internals.as_first_seen(jaxpr) is copy
    assert internals.jaxpr_as_fun(copy)(jnp.ones(3))[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("is_given_the_copy", [False, True])
def test_jax_reuses_its_copy_of_a_numpy_array_until_it_forgets_it(is_given_the_copy):
    scale = np.ones(2)

    def converted():
        return jax.make_jaxpr(lambda x: x * scale)(jnp.ones(2)).consts[0]

    copy = converted()
    scale *= 5
    assert converted() is copy
    internals.forget_conversion(copy if is_given_the_copy else scale)
    assert converted().tolist() == [5, 5]


def test_static_arguments_and_their_names():
    jitted = jax.jit(lambda x, n, *rest, mode: x, static_argnames=("n", "mode"))
    assert internals.static_arguments(jitted) == ((1,), {"n", "mode"})
    assert [internals.parameter_name(jitted, i) for i in (1, 2, 3)] == ["n", "args[2]", "args[3]"]


def test_trace_options():
    def read(**options):
        return internals.read_trace(jax.jit(lambda x, y: x, **options).trace(1.0, 2.0))

    options = {"xla_embed_ir_in_executable": True}
    trace = read(donate_argnums=1, keep_unused=True, compiler_options=options)
    assert (trace.donated, trace.keep_unused) == ((1,), True)
    assert dict(trace.compiler_options) == options
    assert trace.is_ordinary and not trace.is_placed
    assert not read(in_shardings=None, out_shardings=None).is_placed
    assert read(out_shardings=internals.sharding_on(CPU)).is_placed
    assert read(in_shardings=internals.sharding_on(CPU)).is_placed


def test_one_trace_is_one_jaxpr_object():
    jaxpr = jaxpr_of(jnp.negative, 1.0)
    assert jaxpr is jaxpr_of(jnp.negative, 2.0)
    copy = jaxpr.replace()
    assert copy is not jaxpr and str(copy) == str(jaxpr)


def test_argument_names_and_pruning():
    jaxpr = jaxpr_of(lambda tree, y: (jnp.sin(y), jnp.cos(tree["w"]))[1], {"w": 1.0}, 2.0)
    assert internals.argument_names(jaxpr) == ("tree['w']", "y")
    live, _, used = internals.prune(jaxpr)
    assert (used, len(live.eqns)) == ([True, False], 1)


def test_pruning_opens_composite_primitives():
    live, _, used = internals.prune(jaxpr_of(jnp.searchsorted, jnp.ones(9), 1.0))
    assert (live.is_high, used) == (False, [True, True])


def test_inner_jaxprs_and_source_lines():
    def fun(x):
        return jax.lax.cond(True, jax.lax.sin, jax.lax.cos, x)

    equation = equations_of(fun, 1.0)[-1]
    inner = [each.eqns[0].primitive.name for each in internals.inner_jaxprs(equation)]
    assert inner == ["cos", "sin"]
    lines = internals.lines_of(internals.origin_of(equation, None))
    own = next(number for file, number in lines if file == __file__)
    assert own == inspect.getsourcelines(fun)[1] + 1


@pytest.mark.parametrize("target", [None, CPU])
def test_device_put_names_its_target(target):
    (equation,) = equations_of(lambda x: jax.device_put(x, target), 1.0)
    assert internals.moves_data(equation) == (target is not None)


def test_hoisted_constants_are_the_executables_hidden_arguments():
    constant = array(0, 100)
    traced = jax.jit(lambda x: x + constant).trace(1.0)
    hidden = traced.lower().compile()._params.const_args
    assert [id(x) for x in internals.hoisted_constants(traced.jaxpr)] == [id(x) for x in hidden]


def test_a_jit_has_one_value_for_every_sharding_that_was_not_given():
    (equation,) = jax.make_jaxpr(jax.jit(lambda x, y: x + y))(1.0, 2.0).eqns
    (value,) = {*equation.params["in_shardings"], *equation.params["out_shardings"]}
    assert type(value) is internals.Unspecified and not vars(value)


def test_choice_of_platform():
    def choose(x):
        x = jax.lax.platform_dependent(x, cuda=jnp.sin, default=jnp.cos)
        return jax.lax.cond(x > 0, jnp.sin, jnp.cos, x)

    conds = [each for each in equations_of(choose, 1.0) if each.primitive.name == "cond"]
    assert list(map(internals.is_choice_of_platform, conds)) == [True, False]


def test_names_that_jax_extend_also_has():
    public = jax.extend.core
    for name in ("jaxpr_as_fun", "set_current_trace", "Literal"):
        assert getattr(internals, name) is getattr(public, name)
    assert (public.Jaxpr, public.ClosedJaxpr) == internals.JAXPR_TYPES


def test_the_traces_that_draws_tell_apart():
    seen = []

    def look(x):
        codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        trace = internals.trace_under_derivatives()
        kind = "eager" if trace is internals.EVAL_TRACE else internals.staged_for(trace)
        seen.append((kind, any(map(internals.makes_jaxpr, codes))))
        return x

    jax.grad(jax.grad(look))(1.0)
    jax.jit(jax.grad(look))(1.0)
    jax.vmap(jax.grad(look))(jnp.ones(1))
    jax.lax.scan(lambda x, _: (look(x), None), 1.0, length=1)
    assert seen == [("eager", False), ("jit", True), (None, False), ("scan", True)]


def test_the_frame_of_a_callback():
    codes = []

    def note():
        codes.extend(frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))

    jax.jit(lambda: jax.debug.callback(note))()
    jax.effects_barrier()
    assert any(map(internals.runs_callback, codes))


def test_the_array_constructor_converts_a_tracer_that_has_a_value():
    # A stand-in for a Python number would divide as Python does, and raise.
    fast = gtrees.grad(lambda w, k: w * (jnp.asarray(k) / 0 > 0))
    assert float(fast(1.0, 1)) == 1


def test_threefry():
    assert np.array(internals.threefry(*np.zeros(4, np.uint32))).tolist() == [
        0x6B200159,
        0x99BA4EFE,
    ]


def test_flat_jit_options():
    sharding = internals.sharding_on(CPU)
    placed = Format(Layout((1, 0)), sharding)
    jitted = jax.jit(lambda a, b: a[0] + b, donate_argnums=1, out_shardings=placed)
    options = internals.flat_jit_options(jitted.trace([sample(0, 2, 3)], sample(1, 2, 3)), 1)
    assert "in_shardings" not in options
    assert (options["donate_argnums"], options["out_shardings"]) == ((1,), (placed,))


def test_a_jaxpr_becomes_one_equation_that_xla_inlines():
    constant, x = jnp.arange(3.0), jnp.ones(3)
    call = internals.as_one_equation(jax.jit(lambda x: jnp.sin(x) * constant).trace(x).jaxpr)
    traced = jax.jit(lambda x: call(x)[0]).trace(x)
    compiled = traced.lower().compile()
    assert len(traced.jaxpr.eqns) == 1 and " call(" not in compiled.as_text()
    np.testing.assert_allclose(compiled(x), jnp.sin(x) * constant, rtol=1e-6)
