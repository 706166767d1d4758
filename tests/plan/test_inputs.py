"""Whatever `jax.jit` takes as an argument gives the same answer, and is never read stale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_plain, assert_replayed, assert_same, both, pooled, sample
from jax.experimental.layout import Format, Layout

import gtrees


def weigh(x):
    """Tells each element's place, so a transposed read shows."""
    return x * jnp.arange(x.size).reshape(x.shape)


SOURCES = {
    "NumPy": np.array,
    "device_put": jax.device_put,
    "committed": lambda x: jax.device_put(x, jax.devices()[0]),
    "jax.jit": jax.jit(lambda x: x * 1),
}


@pytest.mark.parametrize("size", [4, 700_000])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.always_captures
def test_fresh_batch_each_step(source, size):
    fast = gtrees.jit(lambda total, batch: total + batch[0] + batch[-1], donate_argnums=0)
    total, batch = jnp.int32(0), np.zeros(size, np.int32)
    for i in range(40):
        total = fast(total, SOURCES[source](batch + i))
    assert int(total) == 2 * sum(range(40))
    assert_replayed(fast, max_recordings=2)


@pytest.mark.parametrize("count", [1, 12])
def test_weights_a_b_a(count):
    fast, plain = both(lambda ws, x: sum(w * x * k for k, w in enumerate(ws, 1)))
    a, b = ([array(100 * model + k, 4) for k in range(count)] for model in range(2))
    for i, weights in enumerate([a, b, a] * 5):
        assert_same(fast(weights, sample(i, 4)), plain(weights, sample(i, 4)))
    assert_replayed(fast, max_recordings=2)


def test_consumer_of_a_pool_value_is_given_other_kinds():
    fast, plain = both(weigh)
    for i, put in enumerate([pooled, pooled, jnp.array, np.array, pooled, jnp.array]):
        assert_same(fast(put(sample(i, 2, 3))), plain(sample(i, 2, 3)))
    assert_replayed(fast)
    assert fast.stats().captures == 1


def read_only(x):
    x.flags.writeable = False
    return x


def misaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


NUMPY_FORMS = {
    "strided": lambda x: x[::2, 1::2],
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "Fortran": np.asfortranarray,
    "read-only": read_only,
    "misaligned": misaligned,
    "float64": lambda x: x.astype(np.float64),
    "int64": lambda x: (100 * x).astype(np.int64),
    "strided bfloat16": lambda x: x.astype(jnp.bfloat16).T,
    "zero-dimensional": lambda x: np.array(x[0, 0]),
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[0, 0],
    "float64 scalar": lambda x: np.float64(x[0, 0]),
    "bool scalar": lambda x: x[0, 0] > 0,
}


@pytest.mark.parametrize("form", NUMPY_FORMS)
def test_numpy_forms(form):
    fast, plain = both(weigh)
    for i in range(3):
        x = NUMPY_FORMS[form](sample(i, 4, 6))
        assert_same(fast(x), plain(x))
    assert_replayed(fast)


@pytest.mark.always_captures
def test_numpy_array_is_changed_right_after_the_call():
    fast = gtrees.jit(lambda x: x[::1000] + 1)
    x, results = np.zeros(300_000, np.int32), []
    for i in range(30):
        x[:] = i
        results.append(fast(x))
        x[:] = -1
    assert_same(results, [np.full(300, i + 1, np.int32) for i in range(30)])
    assert_replayed(fast)


def test_donated_numpy_array_is_not_written():
    fast = gtrees.jit(lambda x: x + 1, donate_argnums=0)
    for i in range(3):
        x = sample(i, 4)
        assert_same((fast(x), x), (sample(i, 4) + 1, sample(i, 4)))
    assert_replayed(fast)


def column_major(x):
    x = jnp.array(x)
    return jax.device_put(x, Format(Layout(major_to_minor=(1, 0)), x.sharding))


def fortran_dlpack(x):
    """XLA keeps the strides only of memory that it need not copy, such as its own."""
    return jnp.from_dlpack(column_major(x))


@pytest.mark.parametrize("put", [column_major, fortran_dlpack])
@pytest.mark.parametrize("first", [0, 1])
def test_array_in_another_layout(put, first):
    fast, plain = both(weigh)
    for i in range(first, first + 6):
        x = put(sample(i, 4, 6)) if i % 2 else SOURCES["committed"](sample(i, 4, 6))
        assert_same(fast(x), plain(sample(i, 4, 6)))
    assert (fast.stats().fallbacks, fast.stats().replays) == (3, 2)
    assert "row-major" in str(gtrees.explain(fast))


def test_array_in_host_memory():
    host = array(0).sharding.with_memory_kind("pinned_host")
    fast, plain = both(lambda x: jax.device_put(x, jax.memory.Space.Device) + 1)
    for i in range(2):
        x = jax.device_put(sample(i, 4), host)
        assert_same(fast(x), plain(x))
    assert_plain(fast, "plain: ")


DTYPES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 bfloat16
    float16 float32 float64 complex64 complex128
""".split()  # noqa: SIM905


def values_of(dtype, seed):
    x = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 7, (3, 5))
    return (x + 1j * x[::-1] if "complex" in dtype else x).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype):
    fast, plain = both(lambda x, y: jnp.concatenate([x[::-1], y]))
    with jax.enable_x64(dtype in ("int64", "uint64", "float64", "complex128")):
        for i, put in enumerate([np.array, jnp.array, pooled]):
            x, y = values_of(dtype, i), values_of(dtype, i + 9)
            got = fast(put(x), y)
            assert got.dtype == dtype
            assert_same((got, gtrees.to_jax(got)), (plain(x, y),) * 2, tolerance=0)
    assert_replayed(fast)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_types_narrower_than_a_byte_run_plain(dtype):
    fast, plain = both(lambda x: x.astype(jnp.int8).astype(dtype))
    for i, put in enumerate([np.array, jnp.array]):
        assert_same(fast(put(values_of(dtype, i))), plain(values_of(dtype, i)))
    assert_plain(fast, "cannot hold")


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_result_made_under_x64_is_used_outside_it():
    fast, plain = both(lambda x: x + 1)
    with jax.enable_x64():
        got, want = fast(np.array([1 + 2**-40])), plain(np.array([1 + 2**-40]))
    assert got.tolist() == [2 + 2**-40]
    assert_same(fast(got), plain(want))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("donate", [(), 0])
def test_typed_keys(impl, donate):
    def run(draw):
        key, drawn = jax.random.key(1, impl=impl), []
        for _ in range(4):
            key, bits = draw(key)
            drawn.append(bits)
        return key, drawn

    def draw(key):
        key, other = jax.random.split(key)
        return key, jax.random.bits(other, (3,))

    fast, plain = both(draw, donate_argnums=donate)
    assert_same(run(fast), run(plain))
    assert_replayed(fast)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "values", [(1, -2, 2**31 - 1), (0.1, -2.5, 1e-30), (True, False, True), (1j, 0.1 - 2j, 3j)]
)
def test_python_scalars_are_dynamic_and_weak(values, x64):
    fast, plain = both(lambda x, s: (s, x * s))
    with jax.enable_x64(x64):
        for s in values:
            assert_same(fast(np.ones(2, np.int8), s), plain(np.ones(2, np.int8), s), tolerance=0)
    assert_replayed(fast)
    assert fast.stats().traces == 1


def test_weak_result_stays_weak_as_an_argument():
    make, scale = gtrees.jit(lambda s: s + 1), gtrees.jit(lambda x, s: x * s)
    x = jnp.ones(2, jnp.bfloat16)
    for s in (1.0, 2.0):
        assert_same((scale(x, make(s)), x * make(s)), (x * (s + 1),) * 2)
    assert scale(x, make(np.float32(1))).dtype == jnp.float32
    assert_replayed(scale)


def test_call_goes_to_the_device_of_its_inputs():
    fast = gtrees.jit(lambda x, y: x + y)
    for i, device in enumerate([*jax.devices("cpu"), jax.devices()[0]] * 2):
        before = gtrees.stats(device)
        got = fast(jax.device_put(sample(i, 4), device), array(9, 4))
        assert (got.devices(), got.committed) == ({device}, True)
        assert_same(fast(got, sample(9, 4)), sample(i, 4) + sample(9, 4) + sample(9, 4))
        after = gtrees.stats(device)
        assert (after.calls - before.calls, after.handoffs) == (2, before.handoffs)
    assert fast.stats().replays > 0
