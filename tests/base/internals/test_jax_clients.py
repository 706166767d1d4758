"""Pins what gtrees assumes of XLA's clients and executables."""

import os
import threading

import jax
import jax.extend.core
import jax.numpy as jnp
import pytest
from checks import array, assert_same, count_compiles, sample

from gtrees._base import internals

CPU = jax.devices("cpu")[1]


def test_put_gives_the_sharding_of_a_result():
    x = internals.put(sample(0, 2), CPU)
    assert x.committed
    assert x.sharding == jax.jit(jnp.sin)(x).sharding == internals.sharding_on(CPU)


def test_an_empty_call_ends_after_the_threads_earlier_calls():
    long = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: jnp.tanh(x @ x), x))
    result = long(internals.put(sample(0, 200, 200), CPU))
    _, second = internals.clients._empty_executables([jax.devices("cpu")[0], CPU])
    internals.clients._start(second, 0).block_until_ready()
    assert result.is_ready()


def test_the_stream_of_an_ended_thread_is_known():
    long = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, x: jnp.tanh(x @ x), x))
    x, results = internals.put(sample(0, 200, 200), CPU), []
    thread = threading.Thread(target=lambda: results.append(long(x)))
    thread.start()
    thread.join()
    (empty,) = internals.clients._empty_executables([CPU])
    for stream in internals.streams.of_ended_threads():
        internals.clients._start(empty, stream).block_until_ready()
    assert results[0].is_ready()


def run_bare(device):
    constant = array(1, 100)
    sharding = internals.sharding_on(device)
    jitted = jax.jit(lambda x: (x + constant, -x))
    compiled = jitted.lower(jax.ShapeDtypeStruct((100,), "float32", sharding=sharding)).compile()
    results = internals.BareExecutable(compiled, device)([internals.put(sample(0, 100), device)])
    assert device not in jax.devices()
    assert all(result.devices() == {device} for result in results)
    assert_same(results, [sample(0, 100) + sample(1, 100), -sample(0, 100)])


@pytest.mark.parametrize("single_worker", [False, True])
def test_private_cpu_device(single_worker):
    environment = dict(os.environ)
    run_bare(internals.make_inline_cpu_device(single_worker))
    assert os.environ == environment
    assert internals.cuda_ordinal(CPU) is None


@pytest.mark.gpu
def test_private_cuda_device():
    ordinal = internals.cuda_ordinal(jax.devices()[0])
    assert ordinal == 0
    run_bare(internals.make_private_cuda_device(ordinal))


def test_an_executable_moves_to_another_client_without_a_compile():
    first, second = (internals.make_inline_cpu_device() for _ in range(2))
    argument = jax.ShapeDtypeStruct((100,), "float32", sharding=internals.sharding_on(first))
    compiled = jax.jit(lambda x: x + sample(1, 100)).lower(argument).compile()
    with count_compiles() as compiles:
        (y,) = internals.BareExecutable(compiled, second)([internals.put(sample(0, 100), second)])
    assert (y.devices(), compiles) == ({second}, [])
    assert_same(y, sample(0, 100) + sample(1, 100))


@pytest.mark.gpu
def test_cuda_plugin_version():
    assert internals.cuda_plugin_version() == jax.__version_info__
