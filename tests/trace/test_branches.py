"""Python's `if` and `while` on array values give eager JAX's answers."""

import concurrent.futures
import gc
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from branching import INPUTS, assert_matches_eager, counted, eager, line_of
from checks import array, assert_same, empty_pool, is_pooled, pooled, python_frames, usage

import gtrees


def halve(x, limit=1.0):
    trips = 0
    while x.max() > limit:
        x, trips = x / 2, trips + 1
    return x, trips


def count_up(x):
    for i in range((x > 0).sum()):
        x = x + i
    return x


def write_to_numpy(x):
    offsets = np.zeros(4, np.float32)
    before = x + offsets
    offsets[0] = 5
    return before + offsets if x[0] > 0 else before


def mask_around_a_branch(x):
    mask = x > 0
    total = x[mask] + x[mask]
    if total.sum() > 3:
        total += 1
    return total + x[mask]


READS = {
    "if": lambda x: 2 * x if x[0] > 0 else -x,
    "while": halve,
    "and, or, not": lambda x: (not x[3] and x[1]) or x[2],
    "int": lambda x: x * int(x[0]),
    "float": lambda x: x * math.exp(float(x[0])),
    "item": lambda x: x + x.item(2) + sum(x.tolist()),
    "range": count_up,
    "list index": lambda x: [x, x, 2 * x, -x][x.argmax()],
    "formatting": lambda x: list(f"{x[0]:.1f} {x[1]}".encode())[:6],
    "np.asarray": lambda x: np.sort(np.asarray(x.reshape(2, 2).T), axis=0),
    "shape": lambda x: jnp.zeros((x > 0).sum()),
    "mask": lambda x: x[x > 0],
    "one mask before and after a branch": mask_around_a_branch,
    "size that JAX passes on": lambda x: jax.lax.top_k(x, (x > 0).sum()),
    "structures": lambda x: {"x": x, "again": x} if x[0] > 0 else (1, 2.0, None, np.ones(2)),
    "NumPy array that changes": write_to_numpy,
}


@pytest.mark.parametrize("name", READS)
def test_read(name):
    fast = assert_matches_eager(READS[name])
    assert fast.stats().fallbacks == 0, gtrees.explain(fast)


def test_function_that_jax_accepts_is_one_subgraph():
    fast, runs = counted(lambda x: jnp.where(x > 0, x, 0) if x.ndim else x)
    for x in INPUTS:
        assert_same(fast(x), np.maximum(x, 0))
    assert (len(runs), fast.stats().traces, fast.stats().compiles) == (1, 1, 1)


def test_what_jax_merely_probes_makes_no_guard():
    def fun(x):
        n = (x > 0).sum()
        y = jnp.roll(x, n)[n] ** n
        return y if y.to_concrete_value() is not None or x[2] > 0 else -y

    fast = gtrees.jit(fun)
    assert_same([fast(x) for x in INPUTS], [np.float32(0.25), np.float32(-3.375)])
    assert fast.stats().traces == 1


def test_known_path_runs_no_bytecode():
    fast, x = gtrees.jit(halve), pooled(INPUTS[1])
    frames = [python_frames(lambda: fast(x, 0.5)) for _ in range(3)]
    assert "halve" in frames[0]
    assert frames[1:] == [[], []]
    assert is_pooled(fast(x, 0.5))
    stats = fast.stats()
    assert (stats.recordings + stats.replays, stats.fallbacks) == (4 * 5, 0)


def test_kinds_of_argument_share_their_paths():
    fast, runs = counted(halve)
    fast(INPUTS[0], 1.0)
    runs.clear()
    for x in (jnp.array(INPUTS[0]), pooled(INPUTS[0]), INPUTS[0].astype(np.float64)):
        assert_same(fast(x, jnp.asarray(1.0)), eager(halve, INPUTS[0]))
    assert not runs


@pytest.mark.parametrize("put", [lambda x: x, np.asarray, jnp.asarray, pooled])
def test_argument_as_the_guard(put):
    fast = gtrees.jit(lambda flag, n: [1.0 for _ in range(n)] if flag else None)
    for flag, n in [(True, 2), (False, 2), (True, 1)] * 2:
        assert_same(fast(put(flag), put(n)), [np.float32(1)] * n if flag else None)
    assert fast.stats().traces == 3


def test_truth_is_pythons():
    fast = gtrees.jit(lambda x: 1 if x else 0)
    values = np.array([0.0, -0.0, 1e-45, np.nan, -2.0], np.float32)
    assert [int(fast(x)) for x in values] == [0, 0, 1, 1, 1]
    assert fast.stats().traces == 2


def test_static_arguments():
    def fun(scale, x, *, mode):
        return x * scale if x[0] > 0 and mode == "scale" else x

    fast = gtrees.jit(fun, static_argnums=0, static_argnames="mode")
    x = np.array([3], np.int32)
    for scale, mode in [(1, "scale"), (1.0, "scale"), (2, "scale"), (2, "keep")] * 2:
        assert_same(fast(scale, x, mode=mode), fun(scale, jnp.array(x), mode=mode))
    assert fast.stats().traces == 4


@pytest.mark.parametrize("put", [jnp.array, pooled])
def test_donation(put):
    fast = gtrees.jit(lambda w, x: w + x if x[0] > 0 else w, donate_argnums=0)
    w, wanted = put(np.zeros(4, np.float32)), np.zeros(4, np.float32)
    for x in INPUTS * 4:
        old, w = w, fast(w, x)
        wanted = wanted + x if x[0] > 0 else wanted
        assert old.is_deleted()
        assert_same(w, wanted)
    with pytest.raises(RuntimeError, match=r"deleted: w of gtrees.jit"):
        fast(old, INPUTS[0])
    assert fast.stats().fallbacks == 0


def test_results_of_all_paths_stay_valid():
    fast = gtrees.jit(halve)
    inputs = [abs(array(seed, 4)) * 4 for seed in range(40)]
    results = [fast(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        assert_same(result, eager(halve, x))


def test_typed_keys_cross_a_guard():
    def fun(key):
        key, other = jax.random.split(key)
        return (key, 1) if jax.random.key_data(other)[0] % 2 else (other, 0)

    keys = [jax.random.key(seed) for seed in range(4)]
    assert assert_matches_eager(fun, keys).stats().fallbacks == 0


def with_ref(x):
    ref = jax.new_ref(x)
    if ref[0] > 0:
        ref[1] = 5.0
    return ref[...]


def with_x64(x):
    with jax.enable_x64(True):
        y = x.astype(jnp.float64) + 2.0**-40
        return (y - x if y[0] > 0 else y).astype(jnp.float32) * 2.0**40


@pytest.mark.parametrize("fun", [with_ref, with_x64])
def test_values_that_the_pool_cannot_hold(fun):
    assert "plain: " in str(gtrees.explain(assert_matches_eager(fun)))


def test_results_follow_a_committed_argument():
    device = jax.devices("cpu")[1]
    fast = gtrees.jit(lambda x: jnp.ones(2) if x[0] > 0 else x)
    for x in INPUTS * 2:
        result = fast(jax.device_put(x, device))
        assert (result.device, result.committed) == (device, True)
    assert not fast(INPUTS[0]).committed


def test_sharded_argument():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "i")
    sharding = jax.NamedSharding(mesh, jax.P("i"))

    def fun(x):
        total = jax.shard_map(
            lambda x: jax.lax.psum(x, "i"), mesh=mesh, out_specs=jax.P(), in_specs=jax.P("i")
        )(x)
        return 2 * x if total[1] > 0 else x + 1

    fast = assert_matches_eager(fun, [jax.device_put(x, sharding) for x in INPUTS])
    assert fast(jax.device_put(INPUTS[0], sharding)).sharding.is_equivalent_to(sharding, 1)


def test_effects_happen_once_and_in_order():
    log = []

    def note(x):
        log.append(float(x))

    def fun(x):
        while x > 1:
            jax.debug.callback(note, x, ordered=True)
            x = x / 2
        jax.debug.callback(note, -x, ordered=True)

    fast = gtrees.jit(fun)
    for x, wanted in [(2, [2, -1]), (8, [8, 4, 2, -1]), (3, [3, 1.5, -0.75]), (4, [4, 2, -1])]:
        log.clear()
        fast(np.float32(x))
        jax.effects_barrier()
        assert log == wanted


def test_nested_functions_join_the_outer_tree():
    inner, runs = counted(halve)
    fast = gtrees.jit(lambda x: inner(gtrees.jit(jnp.abs)(x))[0] + 1)
    for _ in range(2):
        runs.clear()
        assert_same(fast(INPUTS[1]), abs(INPUTS[1]) / 4 + 1)
    assert not runs and inner.stats().calls == 0


def test_settings_that_need_jax_run_it_eagerly():
    fast = gtrees.jit(lambda x: jnp.log(x) if x[0] > 0 else x)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        fast(INPUTS[0])
    with jax.disable_jit():
        assert_same(fast(jnp.array(INPUTS[1])), INPUTS[1])


def test_threads_grow_one_tree():
    fast = gtrees.jit(halve)
    sizes = [float(2**n) for n in np.random.default_rng(0).integers(1, 9, 64)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda size: fast(np.full(4, size, np.float32)), sizes))
    assert [(x.tolist(), int(n)) for x, n in results] == [([1] * 4, math.log2(s)) for s in sizes]
    assert "17 subgraphs" in str(gtrees.explain(fast))
    assert gc.isenabled()


def test_dropped_function_frees_its_tree():
    empty_pool()
    before = usage().live_bytes
    weights = array(0, 4)
    fast = gtrees.jit(lambda x, weights=weights: halve(x * weights))
    fast(INPUTS[1])
    remains = [weakref.ref(fast), weakref.ref(weights)]
    del fast, weights
    gc.collect()
    assert [each() for each in remains] == [None, None]
    assert usage().live_bytes == before


def test_explain_shows_lines_and_counts():
    def fun(x):
        if x[0] > 0:  # "first"
            return x
        return halve(x)

    fast = gtrees.jit(fun)
    for x in (INPUTS[0], INPUTS[1], INPUTS[1]):
        fast(x)
    report = gtrees.explain(fast)
    ways = [line.strip() for line in str(report).splitlines() if " -> " in line]
    loop = line_of(halve, "while")
    assert ways == [
        f'called 3 times -> {line_of(fun, "if x")} `if x[0] > 0:  # "first"`',
        "True once -> return",
        f"False 2 times -> {loop} `while x.max() > limit:`",
        f"True 4 times -> back to {loop}",
        "False 2 times -> return",
    ]
    assert r"# \"first\"" in report.to_dot()
    assert report.to_dot().count(" -> ") == 1 + len(ways)
