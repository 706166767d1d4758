"""Only the first call is slow: precompile, the warning on shapes, eviction and the log."""

import gc
import logging
import re
import threading
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_replayed, assert_same, count_compiles, empty_pool, sample, usage
from jax import ShapeDtypeStruct

import gtrees
from gtrees._api import shapes
from gtrees._api.modules.wrapper import function_behind
from gtrees._compile import Subgraph


@pytest.fixture(autouse=True)
def no_buckets_yet():
    shapes.bucket_sizes.clear()


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "gtrees")
    return lambda text: [each for each in caplog.messages if text in each]


def device_array(seed, *shape):
    return jax.device_put(sample(seed, *shape))


# ---- precompile


@pytest.mark.parametrize("capture", ["always", "never"])
@pytest.mark.parametrize("example", [ShapeDtypeStruct((3,), np.float32), np.zeros(3, np.float32)])
def test_precompile_leaves_nothing_to_compile(capture, example):
    gtrees.config.capture = capture
    f = gtrees.jit(lambda x, n, scale: x[:n] * scale, static_argnums=1)
    f.precompile(example, 2, scale=1.0)
    assert (f.stats().calls, f.stats().compiles, f.stats().recordings) == (0, 1, 0)
    gtrees.trim(jax.device_put(np.zeros(4)), 3)  # The first use of a GPU compiles a tiny program.
    with count_compiles() as compiles:
        for i, place in enumerate(
            [jax.device_put, np.asarray, lambda x: gtrees.trim(jax.device_put(x), 3)]
        ):
            assert_same(f(place(sample(i, 3)), 2, scale=3.0), 3 * sample(i, 3)[:2])
    assert compiles == [] and f.stats().traces == 1
    assert f.stats().fallbacks == (3 if capture == "never" else 0)


def test_first_call_after_precompile_needs_no_plan_and_no_pages():
    empty_pool()
    f = gtrees.jit(lambda w, x: (x @ w) @ w).bind(np.eye(1024, dtype=np.float32))
    f.precompile(ShapeDtypeStruct((1024, 1024), np.float32))
    f._planner.plan, x, reserved = (
        None,
        jax.device_put(np.eye(1024, dtype=np.float32)),
        usage().reserved_bytes,
    )
    for _ in range(3):
        x = f(x)
    np.testing.assert_array_equal(x, np.eye(1024))
    assert usage().reserved_bytes == reserved


@pytest.mark.parametrize("capture", ["always", "never"])
def test_precompile_runs_nothing(capture):
    gtrees.config.capture = capture
    generator, x = gtrees.random.Generator(0), device_array(0, 2)
    f = gtrees.jit(lambda x: x + generator.uniform(2), donate_argnums=0)
    f.precompile(x)
    assert not x.is_deleted() and generator.offset == 0
    with count_compiles() as compiles:
        got = f(x)
    assert compiles == []
    assert_same(got, sample(0, 2) + gtrees.random.Generator(0).uniform(2))


def test_precompile_with_large_and_small_arrays():
    f = gtrees.jit(lambda big, small: (big + 1, [x + 1 for x in small]))
    arguments = device_array(0, 1 << 16), [device_array(i, 2) for i in range(20)]
    f.precompile(*jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), arguments))
    with count_compiles() as compiles:
        assert_same(f(*arguments)[0], sample(0, 1 << 16) + 1)
    assert compiles == [] and f.stats().fallbacks == 0


def test_precompile_for_keys_weak_types_and_placements():
    key, x = jax.random.key(0), np.arange(4, dtype=np.float32)
    devices = jax.devices("cpu")
    split = jax.NamedSharding(jax.sharding.Mesh(devices[:2], "x"), jax.P("x"))
    f = gtrees.jit(lambda x: x if x.dtype != key.dtype else jax.random.key_data(x))
    for value in (key, jnp.full(4, 1.0), jax.device_put(x, devices[1]), jax.device_put(x, split)):
        sharding = value.sharding if value.committed else None
        weak_type = jax.typeof(value).weak_type
        f.precompile(
            ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding, weak_type=weak_type)
        )
        with count_compiles() as compiles:
            got = f(value)
        assert compiles == []
        assert_same(got, jax.random.key_data(key) if value is key else value)


@pytest.mark.always_captures
def test_precompile_a_function_that_is_cut_into_pieces():
    seen = []

    def noisy(x):
        jax.debug.callback(lambda value: seen.append(float(value)), x)
        return x * 2

    f = gtrees.jit(lambda w, x: jax.lax.cond(x > 0, noisy, jnp.negative, x + w) + 1).bind(0.5)
    f.precompile(ShapeDtypeStruct((), np.float32))
    assert "in pieces" in str(gtrees.explain(f)) and not seen
    with count_compiles() as compiles:
        assert [float(f(np.float32(x))) for x in (-2, 3)] == [2.5, 8]
    jax.effects_barrier()
    assert compiles == [] and seen == [3.5]


def test_precompile_errors():
    branching = gtrees.jit(lambda x: x if x > 0 else -x)
    with pytest.raises(TypeError, match=r"reads array values.*Call it with real arrays"):
        branching.precompile(ShapeDtypeStruct((), np.float32))
    assert float(branching(-2.0)) == 2
    f = gtrees.jit(lambda x: x + 1)
    with pytest.raises(TypeError, match="str"):
        f.precompile("text")
    with pytest.raises(RuntimeError, match="inside a JAX transformation"):
        jax.jit(f.precompile)(1.0)


# ---- Later calls


@pytest.mark.always_captures
def test_later_calls_neither_compile_nor_collect_nor_map():
    empty_pool()
    f, x = gtrees.jit(lambda xs: [x + 1 for x in xs]), [np.zeros(1 << 18, np.int32)] * 6
    x = f(jax.device_put(x))
    collections = []
    gc.callbacks.append(note := lambda phase, info: collections.append(info["generation"]))
    maps = gtrees.memory.stats()["num_device_alloc"]
    with count_compiles() as compiles:
        for _ in range(20):
            x = f(x)
    gc.callbacks.remove(note)
    assert compiles == [] and 2 not in collections
    assert gtrees.memory.stats()["num_device_alloc"] == maps
    assert np.all(np.asarray(x[-1]) == 21)
    assert_replayed(f)


def test_turning_plain_compiles_on_another_thread(log):
    f, other = gtrees.jit(lambda xs: [x + 1 for x in xs]), jax.jit(lambda xs: [x - 2 for x in xs])
    xs, rounds, threads = other(f([jnp.zeros(2, jnp.int32)] * 30)), 1, []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            threads.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(listen)
    while f.stats().fallbacks < 3 and rounds < 200_000:
        xs, rounds = other(f(xs)), rounds + 1
    jax.monitoring.unregister_event_duration_listener(listen)
    assert f.stats().fallbacks == 3 and xs[0].tolist() == [-rounds] * 2
    assert len(threads) == 1 and threads[0] is not threading.current_thread()
    threads[0].join()
    assert len(log("compiled plain")) == 1


# ---- The warning


def shape_warnings(calls):
    """For each call, the warnings that it gave."""
    gtrees.config.capture = "never"
    f, given = gtrees.jit(lambda weights, batch: None), []
    for ids in calls(f):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            f(np.zeros(3), {"ids": ids})
        given.append(caught)
    return given


def test_one_warning_at_the_ninth_shape():
    given = shape_warnings(lambda _: [np.zeros((2, n)) for n in (1, 1, *range(2, 13))])
    assert list(map(len, given)) == [0] * 9 + [1, 0, 0, 0]
    (warning,) = given[9]
    assert "9 shapes" in str(warning.message) and warning.filename == __file__
    assert "Axis 1 of batch['ids'] has had the sizes 1, 2, 3, 4, 5, 6, 7, 8, 9." in str(
        warning.message
    )
    assert "gtrees.pad_to_bucket(batch['ids'], axis=1)" in str(warning.message)


def test_the_warning_names_the_users_line_through_a_wrapper_of_gtrees():
    pytest.importorskip("equinox")
    from gtrees.equinox import filter_jit

    gtrees.config.capture = "never"
    f = filter_jit(lambda x: None)
    with pytest.warns(UserWarning, match="9 shapes") as caught:
        for n in range(1, 10):
            f(np.zeros(n))
    assert caught[0].filename == __file__


def test_padded_shapes_never_warn():
    def calls(_):
        for n in range(3, 36, 3):
            padded, _ = gtrees.pad_to_bucket(np.zeros((7 - n % 2, n - 1)), 1, sizes=range(3, 99, 3))
            yield padded

    assert not any(shape_warnings(calls))


def test_an_axis_beside_the_padded_one_warns():
    given = shape_warnings(
        lambda _: [gtrees.pad_to_bucket(np.zeros((20 + n, n)), 1)[0] for n in range(9)]
    )
    assert not any(given[:8]) and "Axis 0 of batch['ids']" in str(given[8][0].message)


@pytest.mark.filterwarnings("error")
def test_precompiled_shapes_and_other_changes_never_warn():
    def precompiled(f):
        for n in range(10):
            f.precompile(np.zeros(3), {"ids": ShapeDtypeStruct((n,), np.float32)})
        return [np.zeros(n, np.float32) for n in range(10)]

    assert not any(shape_warnings(precompiled))
    assert not any(shape_warnings(lambda _: [[1.0] * n for n in range(10)]))


# ---- Eviction and the log


def launcher_of(f, x):
    return weakref.ref(f._prepare((x,), {})[0].program.capture.launcher)


def test_the_least_recently_used_executable_is_freed(log):
    gtrees.config.max_signatures, gtrees.config.max_executables = 2, 3
    f, launchers = gtrees.jit(lambda x: x + 1), {}
    for i, size in enumerate([1, 2, 1, 3, 1, 4]):
        assert_same(f(sample(i, size)), sample(i, size) + 1)
        launchers[size] = launcher_of(f, sample(i, size))
    assert [size for size, launcher in launchers.items() if launcher() is None] == [2]
    assert len(log("evicted a signature and 1 recordings")) == 2
    assert len(log("evicted an executable")) == 1 and log("max_executables is 3")
    compiles = []
    for size in (1, 3, 2):
        assert_same(f(sample(size, size)), sample(size, size) + 1)
        compiles.append(f.stats().compiles)
    assert compiles == [4, 4, 5] and f.stats().fallbacks == 0


def live_executables(f):
    gc.collect()
    return len(function_behind(f)._planner.shelf.executables)


@pytest.mark.parametrize("kind", ["branches", "pieces", "gradient", "devices"])
def test_the_limit_counts_every_executable(kind):
    gtrees.config.max_executables = 5
    fun = {
        "branches": lambda x: jnp.sin(x).sum() if x[0] < 99 else 0,
        "pieces": lambda x: jnp.sin(jax.debug.callback(lambda _: None, x + 1) or x).sum(),
        "gradient": lambda x: -jnp.cos(x).sum(),
        "devices": lambda x: jax.device_put(jnp.sin(x), jax.devices("cpu")[1]).sum(),
    }[kind]
    f, counts = (gtrees.grad if kind == "gradient" else gtrees.jit)(fun), []
    for size in range(1, 8):
        x = jax.device_put(sample(size, size), jax.devices()[0])
        np.testing.assert_allclose(np.sum(np.asarray(f(x))), np.sin(np.asarray(x)).sum(), atol=1e-5)
        counts.append(live_executables(f))
    assert 4 <= max(counts) <= 5 and f.stats().compiles > 5


def test_one_tree_cannot_pass_the_limit():
    gtrees.config.max_executables = 3
    f = gtrees.jit(lambda n: jnp.arange(n).sum() + n)
    with pytest.warns(UserWarning, match="max_executables"):
        assert [int(f(n)) for n in range(1, 7)] == [1, 3, 6, 10, 15, 21]
    assert (live_executables(f), f.stats().fallbacks) == (3, 3)


def test_shapes_in_a_cycle_level_off():
    """examples/benchmarks/shapes.py does this with 1,000 shapes and the default limits."""
    gtrees.config.max_signatures = 4
    empty_pool()
    f, levels = gtrees.jit(lambda x: x + 1), []
    with pytest.warns(UserWarning, match="9 shapes") as caught:
        for cycle in range(4):
            for size in range(1, 13):
                assert_same(f(sample(cycle, 1000 * size)), sample(cycle, 1000 * size) + 1)
            levels.append((f.stats().compiles, usage().reserved_bytes, usage().nodes))
    assert len(caught) == 1 and levels[1] == levels[2] == levels[3] and levels[0][0] == 12
    launchers = [launcher_of(f, sample(0, 1000 * size)) for size in range(12, 8, -1)]
    assert [each().drop_recordings() for each in launchers] == [1] * 4
    assert launcher_of(f, sample(0, 8000))().drop_recordings() == 0


def test_an_evicted_signature_finds_its_program_without_reading_its_jaxpr(monkeypatch):
    """That would make each call of a long cycle take as long as its function is large."""
    gtrees.config.max_signatures = 2
    f, inputs, keyed = gtrees.jit(lambda x: 2 * x), [sample(n, n) for n in (1, 2, 3)], []
    key = Subgraph.key
    monkeypatch.setattr(Subgraph, "key", lambda self: keyed.append(None) or key(self))
    for _ in range(3):
        assert_same(list(map(f, inputs)), [2 * x for x in inputs])
    assert (len(keyed), f.stats().compiles, f.stats().fallbacks) == (3, 3, 0)
    f.clear_cache()
    assert_same(f(inputs[0]), 2 * inputs[0])
    assert len(keyed) == 4


def test_log_gives_causes_and_durations(log):
    def step(x):
        return x + 1

    gtrees.config.max_recordings = 2
    f, x = gtrees.jit(step), device_array(0, 2)
    for _ in range(10):
        x = f(x)
    f(sample(0, 3))
    lines = log("step: ")
    assert all(re.fullmatch(r"step: .+ in \d+\.\d+ ms, because: .+", line) for line in lines)
    changed = "x changed from float32[2] to float32[3]"
    for event in ("traced", "compiled and captured"):
        assert [line.split("because: ")[1] for line in log(f"step: {event}")] == [
            "the first call",
            changed,
        ]
    assert len(log("step: made a recording")) == f.stats().recordings == 3
    assert not log("evicted")
    held = [f(x) for _ in range(3)]
    assert log("step: evicted a recording") and log("max_recordings is 2")
    assert_same(held[-1], sample(0, 2) + 11)


def test_log_names_the_read_that_made_a_new_path(log):
    f = gtrees.jit(lambda x: x + 1 if x > 0 else x - 1)
    assert (float(f(1.0)), float(f(-1.0))) == (2, -2)
    first, second = log("traced")
    assert first.endswith("the first call") and re.search(
        r"test_shapes.py:\d+.* read a new value", second
    )
