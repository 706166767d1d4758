"""`gtrees.config`, `gtrees.stats` and `gtrees.reset`."""

import ctypes
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    array,
    assert_plain,
    assert_replayed,
    assert_same,
    empty_pool,
    is_pooled,
    run_python,
    sample,
    usage,
)

import gtrees


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("capture", "sometimes"),
        ("capture", True),
        ("strict", 1),
        ("poison", "false"),
        ("pool_limit", -1),
        ("pool_limit", 1e9),
        ("max_recordings", 0),
        ("max_recordings", 2**64),
        ("max_signatures", None),
    ],
)
def test_bad_value_is_refused_and_changes_nothing(name, value):
    before = getattr(gtrees.config, name)
    with pytest.raises(ValueError, match=f"gtrees.config.{name} must be"):
        setattr(gtrees.config, name, value)
    assert getattr(gtrees.config, name) == before


def test_misspelt_setting_lists_the_real_ones():
    with pytest.raises(AttributeError, match=r"no 'stirct'.*strict"):
        gtrees.config.stirct = True


def test_environment_variables():
    process = run_python(
        """
        import os, sys
        try:
            import gtrees
        except ValueError as error:
            print(error)
        os.environ["GTREES_POOL_LIMIT"] = "4096"
        from gtrees import config
        print(config.capture, config.strict, config.pool_limit, config.poison)
        """,
        GTREES_CAPTURE="never",
        GTREES_STRICT="True",
        GTREES_POOL_LIMIT="lots",
        GTREES_POISON="0",
    )
    assert process.stdout.splitlines() == [
        "GTREES_POOL_LIMIT must be a positive integer or None: 'lots'",
        "never True 4096 False",
    ], process.stderr


def test_capture_setting_applies_to_a_warm_function():
    fast = gtrees.jit(lambda x: x + 1)
    for i, mode in enumerate(["always", "never", "always"]):
        gtrees.config.capture = mode
        got = fast(sample(i, 4))
        assert_same(got, sample(i, 4) + 1)
        assert is_pooled(got) == (mode == "always")
    assert fast.stats().fallbacks == 1


def test_auto_leaves_large_cpu_arrays_to_xla():
    cpu = jax.devices("cpu")[0]
    alone = gtrees.jit(lambda x: x + 1)
    mixed = gtrees.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)
    with jax.default_device(cpu):
        xs = [jnp.zeros(100_000), *(jnp.zeros(2) + k for k in range(20))]
        for i in range(4):
            assert_same(alone(xs[0]), np.full(100_000, i + 1, np.float32))
            old, xs = xs, mixed(xs)
            assert all(x.is_deleted() for x in old)
    assert_same(xs[0], np.full(100_000, 4, np.float32))
    assert [x.tolist() for x in xs[1:]] == [[k + 4] * 2 for k in range(20)]
    assert is_pooled(xs[1:]) and not is_pooled(xs[0])
    assert_plain(alone, "large arrays")
    assert_replayed(mixed)


def test_strict_turns_a_fallback_into_an_error():
    def noisy(x):
        jax.debug.callback(lambda _: None, x)
        return x + 1

    fast = gtrees.jit(noisy, donate_argnums=0)
    gtrees.config.strict = True
    x = array(0, 4)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"noisy.*would run plain.*test_config.py:\d+"):
            fast(x)
    gtrees.config.strict = False
    assert_same(fast(x), sample(0, 4) + 1)


@pytest.mark.parametrize("poison", [False, True])
@pytest.mark.always_captures
def test_poison_overwrites_freed_blocks(poison):
    gtrees.config.poison = poison
    make = gtrees.jit(lambda x: jnp.full(400_000, x))
    other = gtrees.jit(lambda x: x + 1)
    x = jax.device_put(np.int32(7), jax.devices("cpu")[0])
    address = make(x).unsafe_buffer_pointer()
    other(x)
    assert ctypes.c_int32.from_address(address).value == (-1 if poison else 7)


def test_max_recordings():
    gtrees.config.max_recordings = 1
    fast, x = gtrees.jit(lambda x: x + 1), jnp.int32(0)
    for _ in range(50):
        x = fast(x)
    assert int(x) == 50
    assert_replayed(fast, max_recordings=1)


def test_evicted_signature_comes_back_without_compiling():
    gtrees.config.max_signatures = 2
    fast = gtrees.jit(lambda x: x + 1)
    for i, size in enumerate([1, 2, 3] * 3):
        assert_same(fast(sample(i, size)), sample(i, size) + 1)
    assert (fast.stats().traces, fast.stats().compiles) == (3, 3)


def test_an_idle_wrapper_gives_up_its_executables():
    gtrees.config.max_executables = 3
    idle = gtrees.jit(lambda x: x + 1)
    busy = gtrees.jit(idle.__wrapped__)
    for i, (fast, size) in enumerate(
        [(idle, 1), (idle, 2), (idle, 3), *[(busy, 4), (busy, 5)] * 4]
    ):
        assert_same(fast(sample(i, size)), sample(i, size) + 1)
    assert (busy.stats().compiles, busy.stats().fallbacks) == (2, 0)


def test_counters_of_a_function_a_device_and_the_process():
    device, idle = jax.devices()[0], jax.devices("cpu")[3]
    before = [gtrees.stats(), gtrees.stats(device), gtrees.stats(idle)]
    fast = gtrees.jit(lambda x: x + 1)
    for i in range(5):
        fast(sample(i, 4))
    jax.vmap(fast)(array(0, 2, 4))
    own = dataclasses.asdict(fast.stats())
    want = {"calls": 5, "traces": 1, "compiles": 1, "captures": 1, "recordings": 1, "replays": 4}
    assert own == {**own, **want, "fallbacks": 0, "handoffs": 0}
    for old, new in zip(before[:2], [gtrees.stats(), gtrees.stats(device)], strict=True):
        assert {name: getattr(new, name) - getattr(old, name) for name in own} == own
    assert gtrees.stats(idle) == before[2]


def test_stats_takes_a_device():
    with pytest.raises(TypeError, match=r"jax.devices\(\).*'gpu'"):
        gtrees.stats("gpu")


@pytest.mark.always_captures
def test_reset_gives_memory_back_and_functions_go_on_working():
    empty_pool()
    at_first = usage().reserved_bytes
    fast = gtrees.jit(lambda x: jnp.full(2**20, x))
    results = [fast(i) for i in range(8)]
    assert usage().reserved_bytes >= 32 * 2**20
    del results
    gtrees.reset()
    assert (usage().reserved_bytes, usage().nodes) == (at_first, 1)
    assert [int(fast(i)[-1]) for i in (8, 9)] == [8, 9]
    assert fast.stats().captures == 2
    assert_replayed(fast)
