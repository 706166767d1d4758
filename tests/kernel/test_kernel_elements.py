"""Every elementwise operation on every type that it takes, at the edges of that type."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import running
from jax import lax
from running import WARP, check

from gtrees._kernel import Unsupported

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(each) for each in (jnp.bfloat16, np.float16, np.float32, np.float64)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
LOGIC = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda a, _: ~a]
ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lambda a, b: lax.clamp(a, b, a * a)]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
ROUNDINGS = [lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite, lax.square]
FUNCTIONS = [
    *(lax.acos, lax.acosh, lax.asin, lax.asinh, lax.atan, lax.atanh, lax.cbrt, lax.cos, lax.cosh),
    *(lax.erf, lax.erf_inv, lax.erfc, lax.exp, lax.exp2, lax.expm1, lax.lgamma, lax.log),
    *(lax.log1p, jnp.log2, lax.logistic, lax.rsqrt, lax.sin, lax.sinh, lax.sqrt, lax.tan, lax.tanh),
]


@pytest.fixture(autouse=True)
def with_64_bits():
    with jax.enable_x64(True):
        yield


def edges(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
        near = [0, 1, 2, 3, 7, bits - 1, bits, bits + 1, 100, -1, -2, -100]
        return np.concatenate(
            [np.array(near).astype(dtype), np.array([limits.min, limits.max], dtype)]
        )
    numbers = [0.0, 0.25, 0.5, 1.0, 1.5, 2.5, 3.0, 11.0, np.inf]
    return np.array([*numbers, *map(operator.neg, numbers), np.nan]).astype(dtype)


def all_pairs(dtype):
    return [each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype))]


def exact_results(dtype, a, b):
    """Returns what must not differ from XLA's by more than one rounding."""
    binary, unary = [*COMPARISONS, lambda a, b: jnp.where(a < b, a, b)], []
    if dtype == np.bool_:
        binary += [*LOGIC, jnp.add, jnp.multiply]
    elif dtype in INTEGERS:
        binary += [*LOGIC, *ARITHMETIC, *SHIFTS]
        unary += [lax.neg, lax.sign, jnp.abs, lax.population_count, lax.clz]
    else:
        binary += [*ARITHMETIC, *[lax.nextafter] * (dtype.itemsize > 2)]
        unary += [lax.neg, lax.sign, lax.abs, *ROUNDINGS]
    return [*(each(a, b) for each in binary), *(each(a) for each in unary)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arithmetic_and_conversions(dtype):
    def function(a, b, large):
        alike = [x for x in DTYPES[1:] if x.itemsize == dtype.itemsize and dtype != np.bool_]
        casts = [lax.bitcast_convert_type(a, each) for each in alike if each in INTEGERS]
        conversions = [x.astype(each) for x in (a, large) for each in DTYPES]
        return exact_results(dtype, a, b), casts, conversions

    with np.errstate(over="ignore", invalid="ignore"):
        sizes = np.array([127.5, 128, 255.5, 256, 40_000, 2.0**31, 2.0**32, 2.0**63, 2.0**64, 1e30])
        large = np.concatenate([sizes, -sizes]).astype(dtype) if dtype in FLOATS else edges(dtype)
    sanitizer = "undefined,float-cast-overflow" if dtype.itemsize in (2, 4) else None
    tolerance = {np.dtype(jnp.bfloat16): 2**-7, np.dtype(np.float16): 2**-10}.get(dtype, 3e-7)
    check(
        function, *all_pairs(dtype), large, teams=[WARP], tolerance=tolerance, sanitizer=sanitizer
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_floats(dtype):
    def function(x, a, b):
        return [each(x) for each in FUNCTIONS], lax.pow(a, b), lax.atan2(a, b)

    tolerance = 1e-9 if dtype.itemsize == 8 else 40 * float(jnp.finfo(dtype).eps)
    check(function, edges(dtype), *all_pairs(dtype), teams=[WARP], tolerance=tolerance)


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
def test_zeros_keep_their_signs(dtype):
    def function(a, b):
        unary = [lax.neg, lax.sign, lax.abs, lax.ceil, lax.round, jnp.rint, lax.sqrt]
        results = [lax.max(a, b), lax.min(a, b), a * b, a + b, *(each(a) for each in unary)]
        return [jnp.signbit(each) & (each == 0) for each in results]

    check(function, *all_pairs(dtype), teams=[WARP])


@pytest.mark.parametrize("dtype", [DTYPES[0], INTEGERS[0], INTEGERS[7], *FLOATS[::2]], ids=str)
def test_constants_fold_to_what_they_would_be_at_run_time(dtype):
    a, b = all_pairs(dtype)

    def folded():
        # Without the barrier, JAX would have NumPy convert them.
        return computed(*lax.optimization_barrier((a, b, edges(dtype))))

    def computed(a, b, edges):
        return exact_results(dtype, a, b), [a.astype(each) for each in DTYPES], edges

    outputs = running.run(running.source_of(running.region_of(folded), WARP), [])
    running.assert_equal(outputs, running.expected(computed, a, b, edges(dtype)), 2**-7)


def test_a_barrier_keeps_a_product_from_being_fused():
    def error_of_product(a, b, product):
        return lax.optimization_barrier(a * b) - product

    a, b = np.float32([1.1, 2.3, 1 / 3]), np.float32([1.7, 0.9, 7.7])
    kernel = running.source_of(running.region_of(error_of_product, a, b, a * b), WARP)
    assert not running.run(kernel, [a, b, a * b])[0].any() and "= rounded_product(" in kernel.text


def test_random_bits_are_equal():
    def function(data):
        key = jax.random.fold_in(jax.random.wrap_key_data(data), 7)
        one, other = jax.random.split(key)
        return jax.random.bits(one, (33,), np.uint64), jax.random.uniform(other, (5,), np.float32)

    check(function, np.uint32([1, 2**32 - 1]), teams=[WARP], tolerance=0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: lax.zeta(x, x), "`zeta`"),
        (lambda x: (x * 1j).imag, "complex"),
        (lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype), "f8E4M3FN"),
        (lambda x: lax.bitcast_convert_type(x, np.uint8), "`bitcast_convert`"),
        (functools.partial(lax.reduce_precision, exponent_bits=5, mantissa_bits=2), "`reduce_prec"),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (1,), "VALID"), "`reduce_window`"),
        (lambda x: jnp.linalg.eigh(jnp.outer(x, x))[0], "custom call"),
        (lambda x: x.at[x.astype(int)].apply(jnp.sin), "scatters with a function"),
        (lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"), "algorithm"),
    ],
)
def test_what_is_not_listed_is_refused_by_name(function, reason):
    with pytest.raises(Unsupported, match=reason):
        running.region_of(function, np.ones(4, np.float32))
