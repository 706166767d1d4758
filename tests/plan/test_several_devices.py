"""Functions on other devices than the default one, and on several at once."""

import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same, is_pooled, run_python, sample
from counts import Counts

import gtrees

_PATIENCE = 60  # Seconds. Only a failing test waits for them.


@pytest.fixture
def cpus():
    return jax.devices("cpu")


def on(device, seed, *shape):
    return jax.device_put(sample(seed, *shape), device)


def assert_same_place(got, want):
    assert_same(got, want, 1e-4)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.devices(), a.committed) == (b.devices(), True)


def test_one_device_leaves_the_others_alone():
    """In a process of its own, where no other test has used them."""
    done = run_python(
        """
        import jax, jax.numpy as jnp, numpy as np, gtrees
        jax.config.update("jax_num_cpu_devices", 4)
        own = jax.devices()[2]

        def grow(x):
            while x.sum() < 20:
                x = x * x + 0.5
            return x.sum()

        x = jax.device_put(np.ones(2, np.float32), own)
        results = [f(x) for f in map(gtrees.grad, [jnp.sum, grow]) for _ in range(3)]
        results += [gtrees.vjp(f, x)[1](1.0)[0] for f in (jnp.sum, grow)]
        assert all(each.devices() == {own} and each.committed for each in results)
        stats = gtrees.stats(own)
        assert stats == gtrees.stats() and stats.replays and not stats.handoffs + stats.fallbacks
        reserved = [gtrees.memory.stats(d)["reserved_bytes.all.peak"] for d in jax.devices()]
        assert [each > 0 for each in reserved] == [False, False, True, False], reserved
        """,
        JAX_PLATFORMS="cpu",
    )
    assert done.returncode == 0, done.stderr


def split_model(first, second):
    def loss(params, x, y):
        hidden = jax.device_put(jnp.tanh(x * params[0]), second)
        return ((hidden * params[1] + params[2] - y) ** 2).mean()

    def arguments(seed):
        params = on(first, seed, 3), on(second, seed + 1, 3), on(second, seed + 2, 3)
        return params, sample(seed + 3, 2, 3), sample(seed + 4, 2, 3)

    return loss, arguments


@pytest.mark.parametrize("inner", [lambda f: f, gtrees.jit])
@pytest.mark.parametrize("pair", ["two CPUs", "default first", "default second"])
def test_a_split_model(cpus, pair, inner):
    first, second = {
        "two CPUs": (cpus[1], cpus[2]),
        "default first": (jax.devices()[0], cpus[1]),
        "default second": (cpus[1], jax.devices()[0]),
    }[pair]
    loss, arguments = split_model(first, second)
    fast = gtrees.value_and_grad(inner(loss))
    with Counts() as counts, Counts(first) as on_first, Counts(second) as on_second:
        for seed in range(4):
            got = fast(*arguments(seed))
            assert is_pooled(got)
            assert_same_place(got, jax.value_and_grad(loss)(*arguments(seed)))
    assert (counts.traces, counts.fallbacks, counts.handoffs) == (1, 0, 0)
    # Forward on the first, forward and backward on the second, and backward on the first.
    assert (on_first.launches, on_second.launches, counts.launches) == (8, 4, 12)


def test_a_training_step_keeps_each_weight_on_its_device(cpus):
    loss, arguments = split_model(cpus[1], cpus[2])

    def step(params, x, y, rate):
        gradient = gtrees.grad(loss)(params, x, y)
        return jax.tree.map(lambda p, g: p - rate * g, params, gradient)

    fast = gtrees.jit(step, donate_argnums=0)
    got, want = arguments(0)[0], arguments(0)[0]
    for seed in range(5):
        batch, donated = arguments(seed)[1:], got
        got = fast(got, *batch, 0.1)
        want = jax.tree.map(lambda p, g: p - 0.1 * g, want, jax.grad(loss)(want, *batch))
        assert_same_place(got, want)
        assert all(each.is_deleted() for each in donated)
    assert (fast.stats().traces, fast.stats().fallbacks) == (1, 0)
    assert f"on {cpus[1]}, then" in str(gtrees.explain(fast))


def test_the_backward_pass_starts_where_its_cotangent_is(cpus):
    def fun(x):
        return jnp.sin(jax.device_put(x, cpus[3]))

    x, cotangent = on(cpus[1], 0, 3), on(cpus[3], 1, 3)
    _, pullback = gtrees.vjp(fun, x)
    with Counts() as counts, Counts(cpus[3]) as at_root, Counts(cpus[1]) as at_leaf:
        got = pullback(cotangent)
    assert_same_place(got, jax.vjp(fun, x)[1](cotangent))
    assert (at_root.launches, at_leaf.launches, counts.launches) == (1, 1, 2)


def test_several_roots(cpus):
    def fun(x):
        return [jnp.sin(jax.device_put(x, each) * each.id) for each in cpus[1:]]

    x, cotangents = on(cpus[1], 0, 3), [on(each, each.id, 3) for each in cpus[1:]]
    got, want = gtrees.vjp(fun, x), jax.vjp(fun, x)
    assert_same_place(got[0], want[0])
    with Counts(cpus[0]) as elsewhere:
        assert_same_place(got[1](cotangents), want[1](cotangents))
    assert elsewhere.launches == 0


def test_a_loop_that_goes_back_and_forth(cpus):
    def fun(x, w, until):
        trips = 0
        while trips < until:
            y = jnp.sin(jax.device_put(x, cpus[2]) * w) + trips
            x = x + 0.1 * jax.device_put(y, cpus[1])
            trips += 1
        return x.sum() if y[0] > -9 else 0.0

    fast, args = gtrees.grad(fun, (0, 1)), (on(cpus[1], 0, 3), on(cpus[2], 1, 3))
    first, *others = (jax.device_put(trips, cpus[1]) for trips in (4, 3, 6, 3))
    fast(*args, first)
    with Counts() as counts:
        got = [fast(*args, trips) for trips in others]
    assert (counts.compiles, counts.xla_compiles, counts.fallbacks) == (0, 0, 0)
    assert_same_place(got, [jax.grad(fun, (0, 1))(*args, trips) for trips in (3, 6, 3)])


def test_what_crosses_keeps_its_type(cpus):
    def fun(x, key, number):
        moved = jax.device_put(
            {"x": x > 0, "weak": number * 2, "half": x.astype("bfloat16")}, cpus[2]
        )
        key = jax.device_put(jax.random.fold_in(key, 1), cpus[2])
        return moved, moved["x"], key, jax.random.uniform(key), jax.device_put(7, cpus[3])

    fast = gtrees.jit(fun)
    for seed in range(2):
        args = on(cpus[1], seed, 2, 2), jax.device_put(jax.random.key(seed), cpus[1]), seed + 0.5
        assert_same_place(fast(*args), fun(*args))
    assert fast.stats().fallbacks == 0


def test_each_placement_is_a_signature(cpus):
    fast = gtrees.jit(lambda a, b, c: (a + 1, b * c))
    for ids in [(1, 2, 2), (2, 1, 1), (3, 1, 1), (1, 1, 1), (1, 2, 2)]:
        a, b, c = (on(cpus[i], seed, 2) for seed, i in enumerate(ids))
        assert_same_place(fast(a, b, c), (a + 1, b * c))
    with pytest.raises(ValueError, match=r"(?s)incompatible devices.*`mul.*jax.device_put"):
        fast(a, a, c)
    assert fast.stats().fallbacks == 0


def test_a_closed_over_array_keeps_its_device(cpus):
    data = on(cpus[2], 0, 3)
    fast = gtrees.grad(lambda w: (w * w * data).sum())
    assert_same_place(fast(sample(1, 3)), 2 * sample(1, 3) * data)
    assert fast.stats().fallbacks == 0


def test_under_eager_grad_and_without_capture(cpus):
    loss, arguments = split_model(cpus[1], cpus[2])
    want = jax.grad(loss)(*arguments(0))
    assert_same_place(jax.grad(gtrees.jit(loss))(*arguments(0)), want)
    gtrees.config.capture = "never"
    with Counts() as counts:
        assert_same_place(gtrees.jit(jax.grad(loss))(*arguments(0)), want)
    assert counts.fallbacks == counts.launches == 3


def calling(callback):
    """The identity. It calls `callback(pass)` on its way forward and on its way back."""

    def through(x, which):
        return jax.pure_callback(lambda x: (callback(which), x)[1], x, x)

    @jax.custom_vjp
    def identity(x):
        return through(x, "forward")

    identity.defvjp(lambda x: (identity(x), None), lambda _, g: (through(g, "backward"),))
    return identity


def two_towers(cpus, callback):
    def fun(x):
        x = jnp.sin(x)
        left = calling(callback)(x) ** 2
        right = calling(callback)(jax.device_put(x, cpus[2])) ** 3
        return (left * jax.device_put(right, cpus[1])).sum()

    return fun


def test_two_queues_run_at_once(cpus):
    # Neither tower can pass until the other has begun.
    barrier, met = threading.Barrier(2, timeout=_PATIENCE), []

    def meet(which):
        barrier.wait()
        met.append(which)

    fast = gtrees.jit(jax.grad(two_towers(cpus, meet)))
    x = on(cpus[1], 0, 3)
    with Counts(cpus[1]) as first, Counts(cpus[2]) as second:
        assert_same_place(fast(x), jax.grad(lambda x: (jnp.sin(x) ** 5).sum())(x))
    assert met == ["forward", "forward", "backward", "backward"]
    assert (first.handoffs, second.handoffs, fast.stats().handoffs) == (2, 2, 4)


def test_long_launches_overlap_and_short_ones_stay_on_the_callers_thread(cpus):
    def fun(a, b):
        return jax.device_put(a @ a, cpus[2]) + jax.device_put(b @ b, cpus[2])

    for size, handoffs in [(4, 0), (100, 2)]:
        a, b = on(cpus[1], 0, size, size), on(cpus[3], 1, size, size)
        with Counts() as counts:
            got = gtrees.jit(fun)(a, b)
        assert_same_place(got, fun(a, b))
        assert (counts.handoffs, counts.fallbacks) == (handoffs, 0)


def test_an_error_reaches_the_caller_and_the_queue_lives_on(cpus):
    faults = []

    def fail(which):
        if faults and which == faults[-1]:
            raise ZeroDivisionError(f"fault going {which}")

    fast, x = gtrees.jit(jax.grad(two_towers(cpus, fail))), on(cpus[1], 0, 3)
    want = fast(x)
    for which in ("forward", "backward"):
        faults.append(which)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"fault going {which}"):
            fast(x)
        faults.clear()
        before = fast.stats().handoffs
        assert_same_place(fast(x), want)
        assert fast.stats().handoffs == before + 4


def test_threads_share_the_queues(cpus):
    fast = gtrees.jit(lambda a, b: jax.device_put(a @ a, cpus[2]) + jax.device_put(b @ b, cpus[2]))
    results = {}

    def work(scale):
        a, b = (jax.device_put(scale * np.eye(100, dtype="float32"), cpus[i]) for i in (1, 3))
        results[scale] = [float(np.asarray(fast(a, b)).trace()) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {scale: [200 * scale**2] * 10 for scale in range(4)}


def generated(seed, devices):
    """Each operation reads two earlier values, of which the second is moved if it must be."""

    rng, places, operations = random.Random(seed), [*devices, None, None], []
    for _ in range(12):
        a, b = rng.choices(range(len(places)), k=2)
        must_move = places[b] is not None and places[a] is not places[b]
        places.append(places[a] or rng.choice(devices) if must_move else places[a])
        operations.append((rng.choice([jnp.add, jnp.multiply]), a, b, must_move and places[-1]))

    def program(*inputs):
        values = [*inputs, jnp.full(3, 0.5)]
        for combine, a, b, target in operations:
            moved = jax.device_put(values[b], target) if target else values[b]
            values.append(combine(jnp.sin(values[a]), moved))
        return sum(jax.device_put(x, devices[0]).sum() for x in values[-4:]), values[-5]

    return program


@pytest.mark.parametrize("seed", range(2))
def test_generated_programs(cpus, seed):
    program = generated(seed, cpus[1:])
    fast = gtrees.value_and_grad(program, (0, 1, 2), has_aux=True)
    for point in (0, 10):
        args = *(on(each, point + each.id, 3) for each in cpus[1:]), sample(point, 3)
        assert_same(fast(*args), jax.value_and_grad(program, (0, 1, 2), has_aux=True)(*args), 1e-4)
    assert (fast.stats().traces, fast.stats().fallbacks) == (1, 0)
