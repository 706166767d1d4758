"""The one store of compiled work, and the constants of what is compiled late."""

import concurrent.futures
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_replayed, assert_same, sample

import gtrees
from gtrees._compile import store


class Entry:
    pass


def scaling(factor):
    def scaled(x):
        return x * factor

    return gtrees.jit(scaled)


def test_equal_functions_compile_once_and_others_apart():
    factors = [np.float32([1, 2]), np.float32([1, 2]), np.float32([1, 3])]
    functions = list(map(scaling, factors))
    for seed in range(4):
        for f, factor in zip(functions, factors, strict=True):
            assert_same(f(sample(seed, 2)), sample(seed, 2) * factor)
    assert [f.stats().compiles for f in functions] == [1, 0, 1]
    assert_replayed(functions[1])


def test_a_key_that_holds_its_entry_does_not_keep_it_alive():
    owner = Entry()
    owner.entry = store.get(("key", owner), Entry)
    assert store.get(("key", owner), Entry) is owner.entry
    entry = weakref.ref(owner.entry)
    del owner
    gc.collect()
    assert entry() is None


def test_threads_wait_only_for_the_same_entry():
    meeting, made = threading.Barrier(2, timeout=30), []

    def make():
        meeting.wait()  # This passes only while both keys are being made at once.
        made.append(Entry())
        return made[-1]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda key: store.get(key, make), "abab"))
    assert len(made) == 2 and got[:2] == got[2:] and got[0] is not got[1]


def test_clear_cache_reaches_every_wrapper_of_the_function():
    state = [1.0]

    def scaled(x):
        return x * state[0]

    first, second = gtrees.jit(scaled), gtrees.jit(scaled)
    assert (float(first(1.0)), float(second(1.0))) == (1, 1)
    state[0] = 2.0
    first.clear_cache()
    assert (float(second(1.0)), float(first(1.0))) == (2, 2)
    assert first.stats().fallbacks == second.stats().fallbacks == 0


def take_a_rare_callback(f):
    return f(jnp.ones(4), True)


def fill_the_pool(f):
    pool = gtrees._ops.Device.of(jax.devices()[0])
    held = [f(jnp.ones(4), False)]
    pool.configure(1, True)
    try:
        while not f.stats().fallbacks:
            held.append(f(jnp.ones(4), False))
    finally:
        pool.configure(None, True)
    return held[-1]


def debug_nans(f):
    with jax.debug_nans():
        return f(jnp.ones(4), False)


def lose_the_executable(f):
    gtrees.reset()
    return f(jnp.ones(4), False)


def check(f):
    gtrees.config.check = True
    return f(jnp.ones(4), False)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "late", [take_a_rare_callback, fill_the_pool, debug_nans, lose_the_executable, check]
)
def test_what_compiles_late_has_the_constants_of_the_first_call(late, is_nested):
    gtrees.config.capture = "always"
    table, number, weights = np.ones(4, np.float32), np.array(1, np.float32), jnp.ones(4)

    def product(x):
        return jnp.tile(x * table * number * weights, 4096)

    def step(x, logs):
        if late is take_a_rare_callback:
            jax.lax.cond(logs, lambda: jax.debug.callback(lambda: None), lambda: None)
        return jax.jit(product)(x) if is_nested else product(x)

    f = gtrees.jit(step)
    assert float(f(jnp.ones(4), False)[0]) == 1 and f.stats().fallbacks == 0
    table[:], number[()] = 5, 7
    if is_compiled_in(weights):
        weights.delete()
    assert np.unique(late(f)).tolist() == [1]
    assert f.stats().fallbacks + f.stats().compiles > 1


def is_compiled_in(array):
    """Returns whether JAX compiles the array in. Otherwise it needs it on every call."""
    return not gtrees._base.internals.hoisted_constants(jax.make_jaxpr(lambda x: x * array)(1.0))


def test_a_jitted_function_on_a_new_branch_keeps_its_first_constants():
    table = np.ones(4, np.float32)
    inner = jax.jit(lambda x: x * table)
    f = gtrees.jit(lambda x: inner(x) if x[0] > 0 else -inner(x))
    assert f(jnp.ones(4)).tolist() == [1] * 4
    table[:] = 5
    assert f(-jnp.ones(4)).tolist() == [1] * 4 and f.stats().fallbacks == 0


def test_a_callbacks_metadata_that_is_equal_but_not_alike():
    def function_for(key):
        def call_back(x):
            return jax.pure_callback(sign, x, {key: x})

        return gtrees.jit(lambda x: jax.lax.cond(x > 0, call_back, lambda x: x, x))

    def sign(tree):
        return np.float32(np.copysign(1, *tree))

    functions = [function_for(key) for key in (0.0, -0.0)]
    assert [float(each(jnp.float32(2))) for each in functions] == [1, -1]
    assert [each.stats().traces for each in functions] == [1, 1]


def test_lowering_late_has_the_first_values_of_a_closure():
    weights = np.ones(3, np.float32)
    scale, x = gtrees.jit(lambda x: x * weights), jnp.ones(3)
    scale(x)
    weights[:] = 5
    assert scale.lower(x).compile()(x).tolist() == scale(x).tolist() == [1, 1, 1]
    assert scale.stats().fallbacks == 0
