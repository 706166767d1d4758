"""JAX reuses a trace while its function lives, so gtrees must not keep such a function alive."""

import dataclasses
import gc
import time

import jax
import jax.numpy as jnp
import numpy as np
from cases import JAX, PROVED, TAPED, W, case, repeat, setting, with_value
from jax import lax

import gtrees


class Env:
    rate = 1.0

    def step(self, carry, _):
        return carry * self.rate, None


@dataclasses.dataclass(frozen=True)
class Config:
    step: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    w: object
    config: object = dataclasses.field(metadata={"static": True})


def rolled_out(step, w):
    return lax.scan(step, w, None, length=2)[0].sum()


def changing(outcomes):
    assert outcomes[0] != outcomes[-1]
    return outcomes


@case(TAPED, TAPED)
def test_a_stored_tracer_and_a_method_as_an_argument(api):
    env, history = Env(), []

    def loss(w, step):
        time.time()
        history.append(rolled_out(step, w))
        return history[-1]

    return changing(repeat(lambda: api.grad(loss)(W, env.step), setting(env, "rate", 2.0), n=12))


@case(TAPED, TAPED)
def test_a_stored_tracer_and_a_numpy_array(api):
    scale, history = np.ones(2), []

    def loss(w):
        time.time()
        history.append(jax.jit(lambda y: y * scale)(w).sum())
        return history[-1]

    return changing(repeat(lambda: api.grad(loss)(W), lambda: scale.fill(2), n=12))


def test_a_stored_tracer_prints_the_values_of_its_own_call():
    def printed(api):
        scale, history = np.ones(2), []

        def loss(w, rate):
            history.append(jax.jit(lambda y: y * scale * 0.5)(w).sum() * rate)
            return history[-1]

        for rate in (1.0, 2.0, 3.0):
            api.grad(loss)(W, rate)
            scale += 1
        return list(map(repr, history))

    before = gtrees.stats(None).fallbacks
    assert printed(gtrees) == printed(jax)
    assert gtrees.stats(None).fallbacks == before


@case(JAX, JAX)
def test_a_method_inside_a_static_object(api):
    env, f = Env(), api.grad(lambda model: rolled_out(model.config.step, model.w))
    return changing(repeat(lambda: f(Model(W, Config(env.step))), setting(env, "rate", 2.0)))


@case(JAX, JAX)
def test_a_fresh_static_closure_over_a_numpy_array(api):
    scale, f = np.ones(2), api.grad(lambda model: rolled_out(model.config, model.w))
    return changing(
        repeat(lambda: f(Model(W, lambda x, _: (x * scale, None))), lambda: scale.fill(2))
    )


@case(PROVED, PROVED)
def test_a_static_closure_that_jax_has_not_traced(api):
    model = Model(W, Config(lambda x: x * 2))
    return repeat(lambda: api.grad(lambda model: model.config.step(model.w).sum())(model))


def replaced_after(change, make, f):
    """The model serves some calls, and is dropped before the next is made."""
    models = [make()]

    def replace():
        models.clear()
        change()
        models.append(make())

    return changing(repeat(lambda: f(W, models[0]), replace))


@case(PROVED, PROVED)
def test_a_method_inside_an_argument_without_a_derivative(api):
    env, f = Env(), api.grad(lambda w, model: rolled_out(model.config.step, w))
    return replaced_after(setting(env, "rate", 2.0), lambda: Model(W, Config(env.step)), f)


@case(PROVED, PROVED)
def test_a_closure_inside_an_argument_without_a_derivative(api):
    scale, f = np.ones(2), api.grad(lambda w, model: rolled_out(model.config, w))
    return replaced_after(
        lambda: scale.fill(2), lambda: Model(W, lambda x, _: (x * scale, None)), f
    )


def scaled_afresh(api, wrap, shape, has_clock):
    """JAX makes a 32-bit copy of `scale`, which ends up in what gtrees keeps."""
    model = Env()
    model.scale = np.ones(shape)

    def pure(w):
        return wrap(lambda v: v * v * model.scale)(w).sum()

    def timed(w):
        time.time()
        return pure(w)

    f = api.grad(timed if has_clock else pure)
    return changing(repeat(lambda: f(W), lambda: model.scale.fill(5), n=10))


@case(PROVED, PROVED)
def test_a_float64_array_in_a_fresh_jit(api):
    return scaled_afresh(api, jax.jit, (2,), has_clock=False)


@case(TAPED, TAPED)
def test_a_float64_number_in_a_fresh_jit_on_a_tape(api):
    return scaled_afresh(api, jax.jit, (), has_clock=True)


@case(TAPED)
def test_a_float64_number_in_a_fresh_checkpoint_on_a_tape(api):
    return scaled_afresh(api, jax.checkpoint, (), has_clock=True)


@case(PROVED)
def test_the_collector_calls_back_at_a_branch(api):
    """Hypothesis and some profilers time each collection."""
    phases = []

    def loss(w):
        return lax.cond(w[1] > 0, jnp.sin, jnp.cos, w * 2 if w[0] > 0 else w).sum()

    gc.callbacks.append(note := lambda phase, _: phases.append(phase))
    try:
        return with_value(api, loss)
    finally:
        gc.callbacks.remove(note)
