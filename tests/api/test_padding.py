"""gtrees.pad_to_bucket and gtrees.trim."""

import jax
import jax.experimental.layout
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    assert_replayed,
    assert_same,
    count_compiles,
    empty_pool,
    is_pooled,
    sample,
    usage,
)

import gtrees
from gtrees import pad_to_bucket, trim


def in_pool(value):
    return trim(jax.device_put(value), len(value))


def padded(x, axis, size, fill):
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return np.pad(x, widths, constant_values=np.asarray(fill, x.dtype))


@pytest.mark.parametrize("place", [np.asarray, jax.device_put, in_pool])
def test_random_arrays_match_numpy_and_compile_nothing(place):
    rng = np.random.default_rng(0)
    dtypes = [np.bool_, np.int8, jnp.bfloat16, np.int32, np.float32, np.complex64]
    in_pool(np.zeros(1))
    with count_compiles() as compiles:
        for _ in range(150):
            shape = tuple(rng.integers(0, 12, rng.integers(1, 5)))
            x = (9 * rng.normal(size=shape)).astype(dtypes[rng.integers(len(dtypes))])
            axis, fill = int(rng.integers(-x.ndim, x.ndim)), int(rng.integers(2))
            got, length = pad_to_bucket(place(x), axis, fill=fill)
            size = next(size for size in (1, 2, 4, 8, 16) if size >= x.shape[axis])
            back = trim(got, length, axis)
            assert_same((got, back), (padded(x, axis, size, fill), x), tolerance=0)
            assert type(length) is int
            assert type(got) is type(back) is (np.ndarray if place is np.asarray else gtrees.Array)
    assert compiles == []


@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 3), (5, 600_001)])
def test_large_arrays_with_a_fill_of_several_bytes(shape):
    x = sample(0, *shape)
    got, length = pad_to_bucket(jax.device_put(x), 1, fill=-np.inf)
    np.testing.assert_array_equal(got, padded(x, 1, got.shape[1], -np.inf))
    np.testing.assert_array_equal(trim(got, length, 1), x)


def test_sixteen_byte_elements():
    with jax.enable_x64():
        got, _ = pad_to_bucket(jax.device_put(np.array([1j, 2, 3])), fill=4 + 5j)
        assert (got.dtype, got.tolist()) == (np.complex128, [1j, 2, 3, 4 + 5j])


def test_given_sizes_in_any_order():
    sizes = [pad_to_bucket(np.ones(n), sizes=(100, 10, 30))[0].size for n in (0, 10, 11, 100)]
    assert sizes == [10, 10, 30, 100]


def test_pytree():
    batch = {"x": jax.device_put(sample(0, 3, 2)), "y": np.arange(3)}
    got, length = pad_to_bucket(batch)
    assert (got["x"].shape, got["y"].tolist(), length) == ((4, 2), [0, 1, 2, 0], 3)
    assert_same(trim(got, length), batch)


def test_weak_type_and_placement_are_kept():
    weak = pad_to_bucket(jnp.full(3, 1.0))[0]
    assert weak.weak_type and not weak.committed
    elsewhere = jax.devices("cpu")[2]
    placed = trim(jax.device_put(np.arange(3), elsewhere), 2)
    assert placed.committed and placed.device == elsewhere and placed.tolist() == [0, 1]


def test_donating_the_copy_leaves_the_original():
    step = gtrees.jit(lambda x: x + 1, donate_argnums=0)
    for x in (in_pool(np.arange(4)), jnp.arange(4)):
        assert step(pad_to_bucket(x)[0]).tolist() == step(trim(x, 4)).tolist() == [1, 2, 3, 4]
        assert x.tolist() == [0, 1, 2, 3]


def test_kept_results_stay_valid_and_dropped_ones_free_their_memory():
    before = (in_pool(np.zeros(1)), usage().live_bytes)[1]
    kept = [pad_to_bucket(jax.device_put(np.full(n, n)), fill=7)[0] for n in range(1, 60)]
    for n, each in enumerate(kept, 1):
        assert each.tolist() == [n] * n + [7] * (len(each) - n)
    del kept, each
    assert usage().live_bytes <= before


def test_changing_lengths_reserve_no_more_than_the_longest():
    rows = np.arange(64 * 48_000, dtype=np.int32).reshape(64, -1)
    source, reserved = jax.device_put(rows), []
    for lengths in ([64] * 3, np.random.default_rng(0).integers(6, 65, 100)):
        empty_pool()
        for n in lengths:
            longer, length = pad_to_bucket(trim(source, n))
            result = trim(longer, length)
        np.testing.assert_array_equal(result, rows[:length])
        reserved.append(usage().reserved_bytes)
        del longer, result
    assert reserved[1] <= reserved[0]


def test_what_the_pool_cannot_copy_goes_through_the_host():
    x = np.arange(6).reshape(2, 3)
    column_major = jax.experimental.layout.Format(
        jax.experimental.layout.Layout((1, 0)), jnp.zeros(1).sharding
    )
    arrays = [jax.device_put(x.astype(jnp.int4)), jax.device_put(jnp.array(x), column_major)]
    pad_to_bucket(jnp.ones(3))  # Starting a GPU takes a compile.
    with count_compiles() as compiles:
        for array in arrays:
            got, length = pad_to_bucket(array, 1, fill=7)
            assert not is_pooled(got) and got.dtype == array.dtype
            assert got.tolist() == [[0, 1, 2, 7], [3, 4, 5, 7]]
            assert trim(got, length, 1).tolist() == x.tolist()
    assert compiles == []


def test_full_pool():
    x = sample(0, 3 << 20)
    gtrees.reset()
    gtrees.config.pool_limit = 1
    got, _ = pad_to_bucket(jax.device_put(x))
    assert not is_pooled(got)
    np.testing.assert_array_equal(got, padded(x, 0, 4 << 20, 0))


def test_typed_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    got, length = pad_to_bucket(keys, axis=-1)
    assert (got.shape, got.dtype) == ((4,), keys.dtype)
    assert_same(trim(got, length, axis=-1), keys)


def test_sharded_array():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    x = sample(0, 2, 3)
    got, length = pad_to_bucket(jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows"))), 1)
    assert len(got.devices()) == 2
    assert_same((got, trim(got, length, 1)), (padded(x, 1, 4, 0), x))


def test_under_a_transformation():
    def loss(x):
        longer, length = pad_to_bucket(x, fill=2.0)
        return longer.prod() + trim(longer, length - 1).sum()

    assert jax.jit(jax.grad(loss))(np.array([1.0, 2.0, 3.0])).tolist() == [13, 7, 4]


@pytest.mark.filterwarnings("error")
def test_a_thousand_lengths_take_ten_compiles():
    f = gtrees.jit(lambda x, length: jnp.where(jnp.arange(len(x)) < length, 2 * x, -1))
    in_pool(np.zeros(1))
    rng = np.random.default_rng(0)
    with count_compiles() as compiles:
        for index, n in enumerate([1, 2, *rng.integers(1, 513, 998)]):
            x = rng.integers(0, 1000, n, np.int32)
            longer, length = pad_to_bucket(jax.device_put(x) if index % 2 else x)
            np.testing.assert_array_equal(trim(f(longer, length), length), 2 * x)
    assert len(compiles) == f.stats().compiles == 10
    assert_replayed(f, max_recordings=30)


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pad_to_bucket(x, sizes=[2, 4]), ValueError, "length 5.*largest of sizes is 4"),
        (lambda x: pad_to_bucket(x, sizes=[]), ValueError, "positive integers"),
        (lambda x: pad_to_bucket(x, sizes=[-1, 8]), ValueError, "positive integers"),
        (lambda x: pad_to_bucket(x, sizes=[8.0]), TypeError, "must be an integer"),
        (lambda x: pad_to_bucket(x, sizes=8), TypeError, "list of integers"),
        (lambda x: pad_to_bucket(x, axis=1), ValueError, r"shape \(5,\), and so no axis 1"),
        (lambda x: pad_to_bucket(x, fill=0.5), ValueError, "one number that uint8 holds"),
        (lambda x: pad_to_bucket(x, fill=256), ValueError, "one number that uint8 holds"),
        (lambda x: pad_to_bucket(x, fill=None), ValueError, "one number"),
        (lambda x: pad_to_bucket(x, fill=[1, 2]), ValueError, "one number"),
        (lambda x: pad_to_bucket([x, np.ones(2)]), ValueError, r"one length.*\[2, 5\]"),
        (lambda x: pad_to_bucket({"a": [1, 2]}), TypeError, r"x\['a'\]\[0\].*np.asarray"),
        (lambda x: trim(x, 6), ValueError, "from 0 to 5"),
        (lambda x: trim(x, -1), ValueError, "from 0 to 5"),
        (lambda x: trim(x, 2.0), TypeError, "length must be an integer"),
    ],
)
def test_bad_input(place, call, error, message):
    with pytest.raises(error, match=message):
        call(place(np.arange(5, dtype=np.uint8)))


def test_deleted_array():
    for x in (jnp.arange(3), in_pool(np.arange(3))):
        x.delete()
        with pytest.raises(RuntimeError, match="deleted"):
            pad_to_bucket(x)
