"""What reads, `block_until_ready`, `is_ready` and `copy_to_host_async` wait for."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_replayed

import gtrees
from gtrees._base import downloads

# After this many launches a function is no longer marked for being new.
NEW = 64
LARGE = downloads.MIN_BYTES


def powers(m):
    return jax.lax.fori_loop(0, 200, lambda _, m: m @ m, m)[0, 0]


@pytest.fixture(params=["gtrees", "jax"])
def busy(request):
    """Queues tens of milliseconds of work, and returns its result."""
    identity = jnp.eye(4096 if request.param == "gtrees" else 8192)
    if request.param == "gtrees":
        slow = gtrees.jit(powers)
    else:
        # JAX queues few kernels sooner than the GPU can run them.
        slow = jax.jit(lambda m: jnp.linalg.matrix_power(m, 2**30)[0, 0])
    for _ in range(2):
        slow(identity).block_until_ready()
    return lambda: slow(identity)


def counter(launches, size=1):
    """Returns a function that has been launched that often, and its finished result."""
    step, x = gtrees.jit(lambda x: x + 1), jnp.full(size, -launches)
    for _ in range(launches):
        x = step(x)
    return step, x.block_until_ready()


def poll(x):
    while not x.is_ready():
        time.sleep(0)
    return x


WAYS = {
    "read": np.asarray,
    "device_get": jax.device_get,
    "block_until_ready": jax.block_until_ready,
    "is_ready": poll,
}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, LARGE])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.always_captures
def test_result_is_there_while_later_work_runs(busy, way, size):
    step, x = counter(4, size)
    x = step(x)
    later = busy()
    assert (np.asarray(WAYS[way](x)) == 1).all()
    assert not later.is_ready()
    assert float(later) == 1
    assert later.is_ready()
    assert_replayed(step)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, LARGE])
@pytest.mark.always_captures
def test_copy_to_host_async_gets_ahead_of_later_work(busy, size):
    step, x = counter(NEW + 4, size)
    x = step(x)
    x.copy_to_host_async()
    later = busy()
    assert (np.asarray(x) == 1).all()
    assert not later.is_ready()


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.always_captures
def test_pending_result_is_waited_for(busy, way):
    step, x = counter(4)
    busy()
    x = step(x)
    assert not x.is_ready()
    assert WAYS[way](x).tolist() == [1]
    assert x.is_ready()


@pytest.mark.gpu
@pytest.mark.always_captures
def test_previous_loss_is_read_while_the_next_step_runs():
    @gtrees.jit
    def step(m, count):
        return count + jax.lax.fori_loop(0, 200, lambda _, m: m @ m, m)[0, 0]

    identity, loss = jnp.eye(2048), jnp.zeros(())
    for _ in range(NEW + 4):
        loss = step(identity, loss)
    overlaps = 0
    for i in range(2 * NEW):
        previous, loss = loss, step(identity, loss)
        assert float(previous) == NEW + 4 + i
        # Asking makes a mark for the next read, so most reads go unwatched.
        overlaps += i % 8 == 7 and not loss.is_ready()
    assert overlaps >= 12
    assert_replayed(step)


@pytest.mark.parametrize("size", [1, LARGE // 4])
def test_copies_in_flight_meet_donation_and_reuse(size):
    step = gtrees.jit(lambda x: (x + 1, x + 0.5), donate_argnums=0)
    x, held = jnp.zeros(size), []
    for i in range(3 * NEW):
        x, half = step(x)
        x.copy_to_host_async()
        half.copy_to_host_async()
        held.append((half, i + 0.5))
        if i % 7 == 0:
            assert (np.asarray(x) == i + 1).all()
        if len(held) > 2:
            old, expected = held.pop(0)
            assert i % 3 == 0 or (np.asarray(old) == expected).all()
    step(x)
    for method in (x.copy_to_host_async, x.is_ready, x.tolist):
        with pytest.raises(RuntimeError, match="deleted"):
            method()


def test_threads_read_late_while_others_launch():
    step = gtrees.jit(lambda x: x + 1, donate_argnums=0)
    double, wrong = gtrees.jit(lambda x: x * 2), []

    def run(start):
        x = jnp.full(64, start)
        previous = double(x)
        for i in range(start, start + 300):
            x = step(x)
            if (np.asarray(previous) != 2 * i).any():
                wrong.append(i)
            previous = double(x)

    threads = [threading.Thread(target=run, args=(1000 * i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert step.stats().calls == 900


def test_read_joins_a_copy_that_has_begun_and_cancels_one_that_has_not():
    began, may_end, copied = threading.Event(), threading.Event(), []

    class Slow:
        def _read_bytes(self):
            began.set()
            may_end.wait()
            copied.append(self)

    first, second, dropped = Slow(), Slow(), Slow()
    for each in (first, second, dropped):
        downloads.start(each)
    last = downloads.pending[id(dropped)]
    del each, dropped
    began.wait()
    downloads.join(second)
    threading.Timer(0.01, may_end.set).start()
    downloads.join(first)
    assert copied == [first]
    last.result()
    assert copied == [first]
