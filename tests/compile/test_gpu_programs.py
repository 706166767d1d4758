"""Programs that between them use XLA's emitters and the libraries it calls, against jax.jit.

They matter most on a GPU, where each is captured and moved. Most run on a CPU too.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_replayed, assert_same, fresh
from jax import lax

import gtrees

pytestmark = pytest.mark.always_captures

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


def normal(dtype):
    return lambda *shape: lambda rng: rng.normal(size=shape).astype(dtype)


f32, f16, bf16, fp8 = map(normal, [np.float32, np.float16, jnp.bfloat16, jnp.float8_e4m3fn])


def ints(limit, *shape, dtype=np.int32):
    return lambda rng: np.asarray(rng.integers(0, limit, shape), dtype)


KEY = ints(2**32, 2, dtype=np.uint32)
TABLE = np.linspace(-1, 1, 4096, dtype=np.float32)


def with_gradient(fun, argnums):
    def total(*args):
        return jnp.sin(fun(*args).astype(jnp.float32)).mean()

    def value_and_gradient(*args):
        value, gradients = jax.value_and_grad(total, argnums)(*args)
        # Scaled up, or any small numbers would be within the tolerance.
        return value, [g / jnp.abs(g).max() for g in gradients]

    return value_and_gradient


def convolve(x, w, **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w / 8, (1, 1), "SAME", dimension_numbers=numbers, **options)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID")


def attention(implementation):
    return lambda q, k, v: jax.nn.dot_product_attention(
        q, k, v, is_causal=True, implementation=implementation
    )


def product(dtype):
    return lambda a, b: jnp.dot(a, b, preferred_element_type=dtype)


def scaled_product(a, b, scale):
    return (a.astype(jnp.float32) * scale) @ b.astype(jnp.float32).T


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 8 + x),) * 2, xs[0], xs)[1]


def stacked_layers(scales, x):
    return lax.scan(jax.checkpoint(lambda h, s: (jnp.tanh(h * s) + h, None)), x, scales)[0]


def nested_scan(xs):
    def inner(total, row):
        return lax.scan(lambda t, x: (0.5 * t + x, t), total, row)

    return lax.scan(inner, xs[0, 0], xs, reverse=True)


def adam(w, m, v, g):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v * v + 0.01 * g * g
    return w - 0.1 * m / (jnp.sqrt(v) + 0.1), m, v


def decode(cache, row, position):
    cache = lax.dynamic_update_slice(cache, row, (position, 0))
    return cache, jax.nn.softmax((cache * row).sum(1)), lax.dynamic_slice_in_dim(cache, position, 4)


def cross_entropy(logits, labels):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)


def draws(key):
    a, b, c = jax.random.split(jax.random.wrap_key_data(key), 3)
    return jax.random.normal(a, (999,)), jax.random.uniform(b), jax.random.randint(c, (9,), 0, 99)


def pallas(x, y, aliases=None):
    from jax.experimental import pallas as pl

    triton = pytest.importorskip("jax.experimental.pallas.triton")  # The newest JAX has none.

    def kernel(x, y, out):
        out[...] = jnp.maximum(x[...], 0) * y[...] + pl.program_id(0)

    block = pl.BlockSpec((16, 64), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(4,),
        in_specs=[block, block],
        out_specs=block,
        input_output_aliases=aliases or {},
        compiler_params=triton.CompilerParams(),
        interpret=jax.default_backend() == "cpu",
    )(x + 1, y)


IMAGES, HEADS = (2, 8, 8, 8), (1, 128, 2, 64)
PROGRAMS = {
    "elementwise": (lambda x, y: jnp.tanh(x) * jnp.exp(-y * y), f32(1000), f32(1000)),
    "scalars": (lambda x, y: (x + y, x < y), f32(), f32()),
    "integers": (lambda i: (i // 7, i << 3, lax.population_count(i)), ints(9999, 257)),
    "booleans": (lambda m: (m.any(0), m.all(1), ~m), ints(2, 5, 3, dtype=bool)),
    "complex": (lambda a, b: jnp.exp(1j * a) * lax.complex(b, a), f32(33), f32(33)),
    "bit casts": (lambda x: (x.view(jnp.uint8), x.astype(jnp.float8_e5m2)), f32(64)),
    "constants": (lambda x: (x + TABLE, jnp.zeros(999), jnp.arange(70), TABLE), f32(4096)),
    "forwarded inputs": (lambda x, y: (y, x, x), f32(300), f32(300)),
    "rotated inputs": (lambda x, y, z: (y + z, z, x), f32(300), f32(300), f32(300)),
    "transpose": (lambda x: (x.transpose(2, 0, 1), x[0].T), f32(3, 64, 64)),
    "slices": (lambda x: (x[8:], x[:, ::2], jnp.pad(x, 1), jnp.vstack([x, -x])), f32(16, 32)),
    "reductions": (lambda x: (x.sum(0), x.max(1), x.argmin(1), x.mean()), f32(200, 300)),
    "long reduction": (lambda x: (x * x).mean(), f32(2**18)),
    "softmax": (jax.nn.softmax, f32(32, 512)),
    "layer norm gradient": (
        with_gradient(lambda x, g: jax.nn.standardize(x) * g, (0, 1)),
        *(f32(16, 128), f32(128)),
    ),
    "cross entropy gradient": (with_gradient(cross_entropy, (0,)), f32(32, 10), ints(10, 32)),
    "adam": (adam, *[f32(64, 64)] * 4),
    "float32 product": (jnp.dot, f32(64, 64), f32(64, 64)),
    "exact product": (lambda a, b: jnp.dot(a, b, precision="highest"), f32(33, 17), f32(17, 9)),
    "matrix and vector": (jnp.dot, f32(128, 256), f32(256)),
    "bfloat16 product": (jnp.dot, bf16(64, 128), bf16(128, 64)),
    "batched float16 product": (product(jnp.float32), f16(4, 32, 32), f16(32, 32)),
    "int8 product": (product(jnp.int32), *[ints(100, 32, 32, dtype=np.int8)] * 2),
    "fp8 product": (product(jnp.float32), fp8(64, 64), fp8(64, 64)),
    "scaled fp8 product": (scaled_product, fp8(32, 64), fp8(32, 64), f32()),
    "dense layer": (
        lambda x, w, b: jax.nn.gelu(x @ w / 8 + b),
        bf16(32, 64),
        bf16(64, 64),
        bf16(64),
    ),
    "convolution": (convolve, f32(*IMAGES), f32(3, 3, 8, 8)),
    "bfloat16 convolution": (
        lambda x, w, b: jax.nn.relu(convolve(x, w) + b),
        *(bf16(*IMAGES), bf16(3, 3, 8, 8), bf16(8)),
    ),
    "depthwise convolution": (
        lambda x, w: convolve(x, w, feature_group_count=8),
        *(f32(*IMAGES), f32(3, 3, 1, 8)),
    ),
    "convolution gradient": (with_gradient(convolve, (0, 1)), f32(*IMAGES), f32(3, 3, 8, 8)),
    "max pool gradient": (with_gradient(max_pool, (0,)), f32(2, 8, 8)),
    "attention": (attention("xla"), *[f32(1, 16, 2, 16)] * 3),
    "cuDNN attention": (attention("cudnn"), *[bf16(*HEADS)] * 3),
    "cuDNN attention gradient": (with_gradient(attention("cudnn"), (0, 1, 2)), *[bf16(*HEADS)] * 3),
    "decode step": (decode, f32(32, 64), f32(1, 64), ints(28)),
    "gather": (lambda table, i: table[i], f32(100, 16), ints(100, 7, 5)),
    "scatter add": (lambda x, i, y: x.at[i].add(y), f32(50, 8), ints(50, 99), f32(99, 8)),
    "scatter max": (lambda x, i, y: x.at[i].max(y), f32(500), ints(500, 99), f32(99)),
    "histogram": (lambda i: jnp.bincount(i, length=20), ints(20, 5000)),
    "sort": (lambda x: (jnp.sort(x), jnp.argsort(x, axis=0)), f32(20, 100)),
    "radix sort": (jnp.sort, ints(2**30, 2**16)),
    "sort by key": (lambda k, v: lax.sort_key_val(k, v), ints(2**30, 2**15), f32(2**15)),
    "top k": (lambda x: lax.top_k(x, 8), f32(4, 4096)),
    "search": (lambda x, y: jnp.searchsorted(jnp.sort(x), y), f32(100), f32(30)),
    "cumulative sum": (lambda i, x: (i.cumsum(), lax.cummax(x)), ints(9, 5000), f32(300)),
    "associative scan": (lambda x: lax.associative_scan(jnp.add, x), f32(16, 4)),
    "recurrence": (recurrence, f32(16, 16), f32(10, 4, 16)),
    "checkpointed scan gradient": (with_gradient(stacked_layers, (0, 1)), f32(4, 32), f32(32)),
    "nested scan": (nested_scan, f32(3, 5, 8)),
    "counted loop": (lambda x: lax.fori_loop(0, 9, lambda i, y: y.at[i].mul(y[i + 1]), x), f32(16)),
    "random draws": (draws, KEY),
    "dropout": (lambda key, x: jax.random.bernoulli(key, 0.5, x.shape) * x, KEY, f32(32, 32)),
    "sampling": (jax.random.categorical, KEY, f32(8, 100)),
    "shuffle": (jax.random.permutation, KEY, f32(200)),
    "Pallas": (pallas, f32(64, 64), f32(64, 64)),
    "Pallas in place": (lambda x, y: pallas(x, y, {0: 0}), f32(64, 64), f32(64, 64)),
}


def compare(fun, *makers):
    """Runs on JAX's arrays, its own results and NumPy's, and holds every result to the end."""

    def step(inputs):
        return fun(*inputs), [jnp.roll(x, 1) for x in inputs]

    def run(step):
        rng, results = np.random.default_rng(0), []
        for put in (jnp.array, np.array, jax.device_put):
            inputs = [put(make(rng)) for make in makers]
            for _ in range(3):
                result, inputs = step(inputs)
                results.append(result)
            results.append(inputs)
        return results

    want = run(jax.jit(step))
    is_narrow = any(x.dtype.itemsize < 4 for x in want[-1])
    functions = [gtrees.jit(fresh(step), donate_argnums=donated) for donated in [(), 0]]
    for fast in functions:
        assert_same(run(fast), want, tolerance=3e-2 if is_narrow else 3e-3)
    return functions


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.gpu] if "cuDNN" in n else []) for n in PROGRAMS]
)
@pytest.mark.always_captures
def test_program_is_replayed(name, monkeypatch):
    # Left to itself, gtrees would keep most graphs this small in one chain.
    monkeypatch.setattr("gtrees._compile.costs.LANES_WORTH_IT", float("inf"))
    for fast in compare(*PROGRAMS[name]):
        assert_replayed(fast, max_recordings=3)
