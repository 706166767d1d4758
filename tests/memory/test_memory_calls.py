"""The memory of `gtrees.jit`'s calls: statistics, limits and leaks."""

import copy
import gc
import os
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_replayed, assert_same, both, empty_pool, run_python, sample

import gtrees
from gtrees import memory

MIB = 2**20
FIELDS = ("current", "peak", "allocated", "freed")


def held(stats):
    """Without the scratch, which only a GPU has."""
    scratch = stats["scratch_bytes.all.current"]
    return np.subtract(
        [stats["allocated_bytes.all.current"], stats["requested_bytes.all.current"]], scratch
    )


def read(x):
    """A view, as NumPy would take, may hold the block for a moment after it is dropped."""
    return np.frombuffer(x._read_bytes(), np.float32)


def test_statistics_are_true_after_replays():
    empty_pool()
    f, x = gtrees.jit(lambda x: (x + 1, x.sum())), array(0, 250)
    before, kept = held(memory.stats()), []
    for count in range(1, 41):
        x, total = f(x)
        kept = [*kept[-2:], total] if count < 20 else [*kept, total]
        if count % 5 == 0:
            wanted = [1024 + 512 * len(kept), 1000 + 4 * len(kept)]
            assert (held(memory.stats()) - before).tolist() == wanted
    assert_replayed(f)
    assert_same(np.asarray(x), sample(0, 250) + 40, tolerance=1e-4)


def test_the_peak_sees_replays_that_nobody_watched():
    f, x = gtrees.jit(lambda x: x * 2), array(0, 1000)
    for _ in range(3):
        [f(x) for _ in range(4)]
    gc.collect()
    memory.reset_peak_stats()
    before, counters = memory.stats(), f.stats()
    [f(x) for _ in range(4)]
    after = memory.stats()
    assert (f.stats().replays, f.stats().restores) == (counters.replays + 4, counters.restores)
    rises = {field: after[key := f"requested_bytes.all.{field}"] - before[key] for field in FIELDS}
    assert rises == {"current": 0, "peak": 16000, "allocated": 16000, "freed": 16000}


def test_statistics_have_pytorchs_keys():
    stats = """allocation segment active inactive_split allocated_bytes reserved_bytes active_bytes
        inactive_split_bytes requested_bytes scratch_bytes"""
    classes = ("all", "small_pool", "large_pool")
    wanted = {f"{s}.{c}.{field}" for s in stats.split() for c in classes for field in FIELDS}
    wanted |= {"num_ooms", "num_alloc_retries", "num_device_alloc", "num_device_free"}
    assert set(memory.stats()) == wanted
    assert memory.Pool().stats() == dict.fromkeys(wanted, 0)


@pytest.mark.always_captures
def test_the_summary_names_the_largest_holders():
    def widen(x):
        return jnp.tile(x, 4 * MIB)

    empty_pool()
    f = gtrees.jit(widen)
    memory.record_history()
    try:
        _results = [f(array(seed, 1)) for seed in range(3)]
    finally:
        memory.record_history(False)
    table, _, holders = memory.summary().partition("Largest holders:\n")
    row = next(line for line in table.splitlines() if line.startswith("Held in blocks"))
    assert row.split()[3:5] == [f"{memory.stats()['allocated_bytes.all.current'] / MIB:.2f}", "MiB"]
    assert (
        f"48.00 MiB in 3 blocks: a result of widen, made at {__file__}:" in holders.split("\n")[0]
    )


@pytest.mark.gpu
@pytest.mark.always_captures
def test_scratch_is_shown_as_what_it_is():
    empty_pool()
    f = gtrees.jit(lambda x: (x @ x) @ x.T)
    f(array(0, 1024, 1024))
    (scratch,) = [each for each in memory.snapshot()["segments"] if each["part"] == "scratch"]
    assert scratch["allocated_size"] == memory.stats()["scratch_bytes.all.current"] > 0
    assert scratch["blocks"][0]["holder"] == "scratch and library workspaces"
    assert "scratch and library workspaces" in memory.summary()


@pytest.mark.always_captures
def test_empty_cache_between_calls_keeps_results_and_executables():
    empty_pool()
    f, reference = both(lambda x: (jnp.sin(x), x[0]))
    x = want = array(0, MIB)
    kept = []
    for step in range(12):
        (x, first), (want, wanted_first) = f(x), reference(want)
        kept.append((first, wanted_first))
        if step % 4 == 3:
            reserved = memory.stats()["reserved_bytes.all.current"]
            memory.empty_cache()
            assert memory.stats()["reserved_bytes.all.current"] <= reserved - 4 * MIB
    assert_same(x, want)
    assert_same(*map(list, zip(*kept, strict=True)))
    assert_replayed(f)
    assert f.stats().compiles == 1


@pytest.mark.always_captures
def test_memory_returns_after_fifty_functions_were_made_and_dropped():
    def figures():
        gc.collect()
        stats = memory.stats()
        return stats["allocated_bytes.all.current"], stats["reserved_bytes.all.current"]

    empty_pool()
    at_first, x = figures(), array(0, MIB // 2)
    for index in range(50):
        f = gtrees.jit(lambda x, index=index: x + index)
        assert read(f(f(x)))[0] == pytest.approx(sample(0, 1)[0] + 2 * index)
        assert f.stats().fallbacks == 0
    del f
    allocated, reserved = figures()
    assert allocated == at_first[0] and reserved <= at_first[1] + 8 * MIB
    memory.empty_cache()
    assert figures() == at_first


def addresses(pool):
    segments = pool.snapshot()["segments"]
    return {b["address"] for each in segments for b in each["blocks"] if b["state"] != "inactive"}


@pytest.mark.parametrize("expandable", [True, False])
def test_functions_share_the_pool_that_they_are_given(expandable):
    def double(x):
        return x * 2

    # Left to itself, the CPU back end would run arrays of this size plain.
    pool, other = memory.Pool(expandable=expandable), memory.Pool()
    f, g = gtrees.jit(double, pool=pool), gtrees.jit(pool=pool)(lambda x: x + 1)
    elsewhere = gtrees.jit(double, pool=other)
    for seed in range(8):
        x = f(array(seed, MIB // 4))
        y = elsewhere(x)
        z = g(y)
        assert_same(np.asarray(z), sample(seed, MIB // 4) * 4 + 1)
    assert {x.unsafe_buffer_pointer(), z.unsafe_buffer_pointer()} <= addresses(pool)
    assert y.unsafe_buffer_pointer() in addresses(other) - addresses(pool)
    for each in (f, g, elsewhere):
        assert_replayed(each)


def test_every_branch_of_a_function_uses_its_pool():
    def fold(x):
        return x - 1 if x[0] > 0 else x + 1

    f = gtrees.jit(fold, pool=(pool := memory.Pool()))
    results = [f(np.full(MIB // 4, sign, np.float32)) for sign in (3, -3, 4, -4)]
    assert [np.asarray(each)[-1] for each in results] == [2, -2, 3, -3]
    assert {each.unsafe_buffer_pointer() for each in results} <= addresses(pool)
    assert f.stats().fallbacks == 0


def test_results_outlive_their_pool_and_take_its_memory_with_them():
    empty_pool()
    before = memory.stats()["reserved_bytes.all.current"]
    y = gtrees.jit(jnp.negative, pool=memory.Pool())(array(0, MIB))
    gc.collect()
    assert memory.stats()["reserved_bytes.all.current"] == before + 4 * MIB
    assert_same(read(y), -sample(0, MIB))
    del y
    gc.collect()
    assert memory.stats()["reserved_bytes.all.current"] == before


def test_a_call_at_the_limit_says_why_and_loses_nothing():
    def spread(state, size):
        return state + 1, jnp.full(size, state[0])

    pool = memory.Pool(limit=24 * MIB)
    f = gtrees.jit(spread, static_argnums=1, donate_argnums=0, pool=pool)
    state, kept = jnp.zeros(3), []
    memory.record_history()
    try:
        with pytest.raises(MemoryError) as caught:
            for _ in range(4):
                state, result = f(state, 3 * MIB // 2)
                kept.append(result)
    finally:
        memory.record_history(False)
    wanted = r"limit of 24.00 MiB: .* were asked for, with 18.00 MiB held and 20.00 MiB reserved.*"
    wanted += rf"18.00 MiB in 4 blocks: a result of spread, made at {re.escape(__file__)}:\d+.*"
    assert re.search(wanted + "pool.limit", str(caught.value), re.DOTALL), caught.value
    assert (pool.stats()["num_alloc_retries"], pool.stats()["num_ooms"]) == (1, 1)

    state, small = f(state, 2)
    assert (state.tolist(), small.tolist()) == ([4, 4, 4], [3, 3])
    assert [set(np.unique(np.asarray(each))) for each in kept] == [{0}, {1}, {2}]
    assert f.stats().fallbacks == 0


def test_a_restore_by_hand_is_refused_while_a_graph_tree_uses_the_pool():
    pool = memory.Pool()
    checkpoint = pool.checkpoint()
    f = gtrees.jit(lambda x: x + 1, pool=pool)
    f(array(0, 2))
    with pytest.raises(ValueError, match=r"graph tree is using this pool.*gtrees.reset"):
        pool.restore(checkpoint)
    gtrees.reset()
    assert pool.restore(checkpoint) == []


@pytest.mark.parametrize("in_arena", [True, False])
def test_a_stray_block_is_reported_with_its_stack_at_the_next_recording(in_arena):
    def make_the_leak():
        pool._handle.leak(1234, in_arena)

    f = gtrees.jit(lambda x: x + 1, pool=(pool := memory.Pool()))
    kept = f(array(0, 2))
    memory.record_history()
    try:
        make_the_leak()
    finally:
        memory.record_history(False)
    with pytest.raises(RuntimeError, match=r"(?s)does not know.*1234 bytes.*in make_the_leak"):
        f(array(1, 3))
    assert_same([read(f(array(1, 3))), read(kept)], [sample(1, 3) + 1, sample(0, 2) + 1])
    assert held(pool.stats()).tolist() == [512, 8]


def test_a_pool_that_does_not_suit_the_call():
    with pytest.raises(TypeError, match=r"pool must be a gtrees\.memory\.Pool"):
        gtrees.jit(jnp.sin, pool=1)
    f = gtrees.jit(jnp.negative, pool=(pool := memory.Pool(jax.devices("cpu")[1])))
    with pytest.raises(ValueError, match=r"its pool is on CpuDevice\(id=1\).*device_put"):
        f(1.0)
    y = copy.deepcopy(f)(jax.device_put(1.0, pool.device))
    assert (float(y), addresses(pool)) == (-1, {y.unsafe_buffer_pointer()})
    with pytest.raises(TypeError, match="Pool cannot be pickled"):
        pickle.dumps(pool)


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the whole GPU to itself")
@pytest.mark.always_captures
def test_a_program_that_needs_jaxs_reservation_runs_plain():
    gtrees.reset()
    process = run_python(
        """
        import gtrees, jax, jax.numpy as jnp, numpy as np

        # Each array takes a 40th of JAX's 75%. The driver has room for 13 at most.
        count = min(jax.devices()[0].memory_stats()["bytes_limit"] // 160, 2**31 - 1)
        fill = gtrees.jit(lambda x: jnp.full(count, x))
        state = [fill(np.float32(i)) for i in range(28)]
        assert fill.stats().fallbacks > 0 and type(state[0]) is gtrees.Array, fill.stats()

        # XLA can still load kernels and libraries.
        x = np.ones((256, 256), np.float32)
        assert np.asarray(gtrees.jit(lambda x: x @ x)(x))[0, 0] == 256

        step = gtrees.jit(lambda state: [x + 1 for x in state], donate_argnums=0)
        state = step(step(state))
        assert step.stats().fallbacks == 2, step.stats()
        last = gtrees.jit(lambda state: jnp.stack([x[-1] for x in state]))(state)
        assert last.tolist() == list(range(2, 30)), last

        # Even capturing this one finds no room.
        del state
        many = gtrees.jit(lambda x: [jnp.full(count, x + i) for i in range(20)])
        assert float(many(np.float32(1))[-1][-1]) == 20 and many.stats().fallbacks == 1
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="true",
    )
    assert process.returncode == 0, process.stderr
