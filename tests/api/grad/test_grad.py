"""`gtrees.grad`, `value_and_grad` and `vjp` against JAX's own."""

import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_replayed, assert_same, is_pooled, sample, usage
from counts import Counts

import gtrees


def loss(params, x, scale=1.0):
    return scale * (jnp.tanh(x * params["w"] + params["b"]) ** 2).sum()


def arguments(seed):
    return {"w": array(seed, 3), "b": array(seed + 100, 3)}, sample(seed + 200, 2, 3)


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "vjp"])
def test_signatures_are_those_of_jax(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (gtrees, jax))
    named = [(p.name, p.kind, p.default) for p in ours.values() if p.kind != p.VAR_KEYWORD]
    assert named == [(p.name, p.kind, p.default) for p in theirs.values()][: len(named)]


@pytest.mark.parametrize(
    ("name", "argnums"), [("grad", 0), ("grad", [1, 0]), ("value_and_grad", (0, -1))]
)
def test_matches_jax(name, argnums):
    def fun(params, x, *, scale):
        return loss(params, x, scale)

    fast, slow = getattr(gtrees, name)(fun, argnums), getattr(jax, name)(fun, argnums)
    for seed in range(5):
        got = fast(*arguments(seed), scale=seed + 0.5)
        assert is_pooled(got)
        assert_same(got, slow(*arguments(seed), scale=seed + 0.5))
    assert_replayed(fast)
    assert (fast.stats().traces, fast.stats().compiles) == (1, 1)


def test_auxiliary_data():
    def fun(x):
        return (x * x).sum(), {"best": x.argmax(), "unit": "metres", "nothing": None}

    for seed in range(3):
        got, aux = gtrees.grad(fun, has_aux=True)(array(seed, 4))
        assert_same(got, 2 * array(seed, 4))
        assert aux == {"best": sample(seed, 4).argmax(), "unit": "metres", "nothing": None}
    assert_replayed(gtrees.grad(fun, has_aux=True))


def test_complex_and_integer_arguments():
    assert_same(gtrees.grad(jnp.sin, holomorphic=True)(1j), jnp.cos(1j))
    of_x, of_n = gtrees.grad(lambda x, n: x * n, (0, 1), allow_int=True)(2.0, 3)
    assert (float(of_x), of_n.dtype) == (3, jax.dtypes.float0)


WRONG = {
    "not callable": lambda m: m.grad(3),
    "not a scalar": lambda m: m.grad(jnp.sin)(jnp.ones(2)),
    "integer": lambda m: m.grad(lambda x: x * 1.0)(jnp.array(1)),
    "string": lambda m: m.grad(lambda x: 1.0)("one"),
    "argnums": lambda m: m.grad(jnp.sin, 1)(1.0),
    "no aux": lambda m: m.value_and_grad(lambda x: x, has_aux=True)(1.0),
    "reduce_axes": lambda m: m.grad(jnp.sin, reduce_axes=("i",)),
    "keyword": lambda m: m.grad(jnp.sin, argnum=0),
    "float": lambda m: m.grad(lambda x: x * float(x))(1.0),
    "cotangent's shape": lambda m: m.vjp(jnp.sin, jnp.ones(2))[1](jnp.ones(3)),
    "cotangent's tree": lambda m: m.vjp(jnp.sin, 1.0)[1]((1.0, 1.0)),
    "two cotangents": lambda m: m.vjp(jnp.sin, 1.0)[1](1.0, 1.0),
}


@pytest.mark.parametrize("name", WRONG)
def test_errors_are_those_of_jax(name):
    with pytest.raises((TypeError, ValueError, NotImplementedError)) as theirs:
        WRONG[name](jax)
    with pytest.raises(theirs.type) as ours:
        WRONG[name](gtrees)
    assert str(theirs.value)[:24] in str(ours.value)


class Norm(enum.IntEnum):
    ONE = 1
    TWO = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    axis: int


def test_other_arguments_are_static():
    def fun(x, options, settings):
        y = options["activation"](x).astype(options["dtype"]) * options["scale"]
        y = jnp.abs(y) if options["norm"] is Norm.ONE else y * y
        return getattr(y, options["reduce"])(settings.axis)[0]

    base = {"activation": jax.nn.relu, "dtype": jnp.float32, "reduce": "sum", "norm": Norm.ONE}
    changes = [{}, {"activation": jnp.tanh}, {"reduce": "mean", "norm": Norm.TWO}]
    fast = gtrees.grad(fun)
    for seed, change in enumerate(changes * 2):
        args = array(seed, 3, 3), base | change | {"scale": seed + 1.0}, Settings(seed % 3 % 2)
        assert_same(fast(*args), jax.grad(fun)(*args))
    assert fast.stats().traces == 3
    assert_replayed(fast)


def test_a_flag_stays_a_bool():
    def fun(x, flag):
        y = jax.checkpoint(lambda x: x * x if flag else x)(x)
        return y.sum(keepdims=flag).sum() * (2 if flag is True else 3), flag

    fast = gtrees.grad(fun, has_aux=True)
    for seed, flag in enumerate([True, False] * 2):
        gradient, aux = fast(array(seed, 3), flag)
        assert_same(gradient, jax.grad(fun, has_aux=True)(array(seed, 3), flag)[0])
        assert aux is flag
    assert fast.stats().traces == 2
    assert float(gtrees.vjp(lambda x, flag: x * (flag is True), 1.0, True)[1](2.0)[0]) == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: jnp.cumsum(x, axis=n),
        lambda x, n: jax.lax.fori_loop(0, n + 1, lambda _, y: y * y, x),
        lambda x, n: x * {0: 2.0, 1: 3.0}[n] if x.sum() < 100 else x,
    ],
    ids=["axis", "bound", "key"],
)
def test_an_int_is_static_where_it_must_be(use):
    def fun(x, n):
        return (use(x, n) * x).sum()

    fast = gtrees.grad(fun)
    for seed in range(6):
        x, traces = array(seed, 2, 2), fast.stats().traces
        assert_same(fast(x, seed % 2), jax.grad(fun)(x, seed % 2))
        assert seed < 2 or fast.stats().traces == traces
    assert fast.stats().fallbacks == 0


def test_a_call_that_reads_after_a_draw_draws_once():
    generator = gtrees.random.Generator(0)
    fast = gtrees.grad(lambda x, beta: x * (1 - beta) if generator.uniform() < 2 else 0.0)
    assert [float(fast(1.0, beta)) for beta in (0.5, 0.25, 0.75)] == [0.5, 0.75, 0.25]
    assert generator.offset == 12 and "reads a value after a draw" in str(gtrees.explain(fast))


def test_any_object_can_be_an_argument():
    class Plain:
        scale = 2.0

    fast, options = gtrees.grad(lambda x, options: x * options["first"].scale), Plain()
    assert float(fast(1.0, {"first": options})) == float(fast(1.0, {"first": Plain})) == 2
    options.scale = 3.0
    assert float(fast(1.0, options={"first": options})) == 3
    assert fast.stats().fallbacks == 0


def test_transformations_nest():
    def cube(x):
        return x**3

    with Counts() as counts:
        for x in (1.0, 2.0, 3.0):
            assert float(gtrees.grad(gtrees.grad(cube))(x)) == 6 * x
    assert (counts.traces, counts.fallbacks) == (1, 0)
    assert float(jax.grad(gtrees.grad(cube))(2.0)) == 12
    assert float(gtrees.grad(jax.grad(cube))(2.0)) == 12
    assert float(gtrees.grad(lambda x: gtrees.vjp(cube, x)[1](x)[0])(2.0)) == 36
    assert float(gtrees.grad(lambda x: gtrees.grad(lambda y: x * x * y)(1.0))(3.0)) == 6
    assert jax.vmap(gtrees.grad(cube))(jnp.arange(3.0)).tolist() == [0, 3, 12]


@pytest.mark.parametrize("jit", [gtrees.jit, jax.jit])
def test_inside_jit(jit):
    def step(params, x):
        return gtrees.value_and_grad(lambda p: loss(p, x))(params)

    fast = jit(step)
    with jax.checking_leaks():
        for seed in range(3):
            assert_same(fast(*arguments(seed)), jax.value_and_grad(loss)(*arguments(seed)))


def test_checkpoint_scan_and_custom_rules():
    @jax.custom_vjp
    def reverse(x):
        return x

    reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def fun(x):
        y = jax.checkpoint(lambda x: jnp.sin(jax.nn.relu(x) + x))(reverse(x))
        return jax.lax.scan(lambda c, y: (c * y + 1, None), 1.0, y)[0]

    for seed in range(3):
        assert_same(gtrees.grad(fun)(array(seed, 4)), jax.grad(fun)(array(seed, 4)))


def test_it_is_a_function():
    class Model:
        slope = gtrees.grad(lambda self, x: self.scale * x, 1)
        scale = 3.0
        __hash__ = lambda self: 0  # noqa: E731

    assert float(Model().slope(1.0)) == 3
    copy = pickle.loads(pickle.dumps(gtrees.grad(functools.partial(loss, scale=2.0))))
    assert_same(copy(*arguments(0)), jax.grad(loss)(*arguments(0), 2.0))
    assert gtrees.grad(loss).__name__ == "loss"


@pytest.mark.parametrize("setting", [jax.disable_jit, lambda: jax.debug_nans(True)])
def test_settings_that_need_jax(setting):
    fast = gtrees.grad(lambda x, name: (getattr(jnp, name)(x), name), has_aux=True)
    with setting(), Counts() as counts:
        assert fast(0.0, "sin") == (1, "sin")
    assert counts.fallbacks == 1


# ---- Pullbacks


def wave(x, w):
    return jnp.sin(x * w) * x


def test_pullbacks_in_any_order():
    inputs = [(array(seed, 3), array(seed + 10, 3)) for seed in range(3)]
    wanted = [jax.vjp(wave, *each) for each in inputs]
    with Counts() as counts:
        for seed, order in enumerate(itertools.permutations(range(3))):
            made = [gtrees.vjp(wave, *each) for each in inputs]
            gtrees.vjp(wave, *inputs[0])
            for index in (*order, order[0]):
                cotangent = sample(seed + index, 3)
                assert_same(made[index][0], wanted[index][0])
                assert_same(made[index][1](cotangent), wanted[index][1](cotangent))
    assert (counts.traces, counts.fallbacks) == (2, 0)
    assert counts.recordings + counts.replays == counts.calls == 6 * 8


def test_residuals_live_in_the_pool_until_the_pullback_goes():
    x = sample(0, 1000)
    gtrees.vjp(wave, x, x)
    gc.collect()
    before = usage().live_bytes
    _, pullback = gtrees.vjp(wave, x, x)
    assert is_pooled(pullback)
    assert usage().live_bytes >= before + 2 * x.nbytes
    del _, pullback
    for _ in range(50):
        gtrees.vjp(wave, x, x)
    assert usage().live_bytes == before


def test_a_pullback_outlives_its_arguments_and_a_reset():
    x, w = sample(0, 3), array(1, 3)
    wanted = jax.vjp(wave, jnp.array(x), w)[1](jnp.ones(3))
    _, pullback = gtrees.vjp(wave, x, w)
    x[:] = 0
    w.delete()
    gtrees.reset()
    assert_same(pullback(jnp.ones(3)), wanted)


@pytest.mark.parametrize("jit", [gtrees.jit, jax.jit])
def test_a_pullback_is_a_pytree(jit):
    traces = []
    apply = jit(lambda pullback, ct: traces.append(None) or pullback(ct))
    for seed in range(3):
        x, w, ct = (array(seed + i, 3) for i in range(3))
        _, pullback, aux = gtrees.vjp(lambda x, w: (wave(x, w), x.argmax()), x, w, has_aux=True)
        assert_same(apply(pullback, ct), jax.vjp(wave, x, w)[1](ct))
        assert int(aux) == x.argmax()
    assert len(traces) == 1


def test_a_backward_rule_that_calls_back_is_left_to_jax():
    @jax.custom_vjp
    def square(x):
        return x * x

    def backward(x, g):
        return (jax.pure_callback(lambda x, g: 2 * np.asarray(x) * g, x, x, g),)

    square.defvjp(lambda x: (x * x, x), backward)
    with Counts() as counts:
        for seed in range(3):
            x = array(seed, 2)
            assert_same(gtrees.vjp(square, x)[1](x), (2 * x * x,))
    assert (counts.recordings + counts.replays, counts.fallbacks) == (0, 3)


# ---- Random draws


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_both_passes_see_one_mask(wrap):
    generator = gtrees.random.Generator(0)

    def dropout(x):
        mask = wrap(lambda key, x: jax.random.bernoulli(key, 0.5, x.shape) * x)
        return mask(generator.key(), x)

    def total(x):
        y = dropout(x)
        return y.sum(), y

    ones, masks = jnp.ones(64), []
    with Counts() as counts:
        for _ in range(3):
            gradient, y = gtrees.grad(total, has_aux=True)(ones)
            assert_same(gradient, y)
            masks.append(y.tolist())
        late = [gtrees.vjp(dropout, ones) for _ in range(3)]
        for y, pullback in late * 2:
            assert_same(pullback(ones)[0], y)
    masks += [y.tolist() for y, _ in late]
    generator.manual_seed(0)
    assert masks == [dropout(ones).tolist() for _ in range(6)]
    assert len(set(map(tuple, masks))) == 6
    assert counts.fallbacks == 0
    assert counts.traces <= 3
