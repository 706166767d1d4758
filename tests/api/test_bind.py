"""f.bind."""

import gc
import pickle
import sys
import weakref

import jax
import jax.experimental.layout
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_plain, assert_replayed, assert_same, fresh, pooled, sample

import gtrees


def affine(weights, x):
    return weights["w"] * x + weights["b"]


def weights_of(seed, place=jax.device_put):
    return place({"w": sample(seed, 3, 4), "b": sample(seed + 1, 4), "unused": sample(0, 2)})


def check_calls(bound, weights, count=4):
    for i in range(count):
        x = sample(100 + i, 3, 4)
        assert_same(bound([x, jax.device_put(x), pooled(x)][i % 3]), affine(weights, x))


@pytest.mark.parametrize("place", [jax.device_put, pooled, lambda tree: tree])
def test_bindings_share_one_executable(place):
    f = gtrees.jit(fresh(affine))
    bindings = [f.bind(weights_of(seed, place)) for seed in (0, 2)]
    for _ in range(2):
        for seed, bound in zip((0, 2), bindings, strict=True):
            check_calls(bound, weights_of(seed, dict))
    assert_same(f(weights_of(4), array(0, 3, 4)), affine(weights_of(4, dict), sample(0, 3, 4)))
    assert f.stats().compiles == 1 and bindings[0].stats() == f.stats()
    assert_replayed(f, max_recordings=6)
    assert str(gtrees.explain(bindings[0])) == str(gtrees.explain(f))


def test_a_call_does_not_look_at_the_bound_arrays():
    looks = []

    @jax.tree_util.register_pytree_node_class
    class Watched:
        def __init__(self, value):
            self.value = value

        def tree_flatten(self):
            looks.append(1)
            return (self.value,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    f = gtrees.jit(lambda w, x: w.value + x)
    bound, x = f.bind(Watched(jnp.int32(5))), jnp.int32(0)
    bound(x)
    (leaf,) = jax.tree.leaves(bound._bound)
    held = sys.getrefcount(leaf)
    looks.clear()
    for _ in range(20):
        x = bound(x)
    assert (int(x), looks, sys.getrefcount(leaf)) == (100, [], held)
    assert_replayed(f)


SLOW_WAYS = {
    "branches": lambda f: gtrees.jit(lambda w, x: f(w, x) if x > 0 else x),
    "pieces": lambda f: gtrees.jit(lambda w, x: jax.debug.callback(lambda _: None, x) or f(w, x)),
}


@pytest.mark.parametrize("way", SLOW_WAYS)
@pytest.mark.always_captures
def test_no_kind_of_plan_looks_at_the_bound_arrays(way):
    """A launch that was handed one of them would find it deleted, and raise."""
    f = SLOW_WAYS[way](lambda w, x: w[1] * x + 0 * w[0])
    bound = f.bind([jnp.float32(1), jnp.float32(5)])
    assert float(bound(np.float32(1))) == 5
    for leaf in bound._bound[0]:
        leaf.delete()
    assert [float(bound(np.float32(x))) for x in (2, 3)] == [10, 15]
    assert f.stats().fallbacks == 3 * (way == "pieces")


def test_a_gradients_bound_numbers_stay_pythons():
    bound = gtrees.grad(lambda k, w: w * 10**-k, 1).bind(3)
    assert [float(bound(w)) for w in (1.0, 2.0)] == pytest.approx([1e-3] * 2)


def test_device_weights_are_not_copied():
    w = array(0, 1 << 16)
    (leaf,) = gtrees.jit(jnp.add).bind(w)._bound
    assert leaf.unsafe_buffer_pointer() == w.unsafe_buffer_pointer()


@pytest.mark.parametrize("capture", ["always", "never"])
@pytest.mark.parametrize("place", [jax.device_put, pooled])
@pytest.mark.parametrize("end", ["delete", "gtrees.jit", "jax.jit"])
def test_bound_arrays_outlast_their_originals(capture, place, end):
    weights = (
        jax.tree.map(jnp.copy, weights_of(0)) if place is jax.device_put else weights_of(0, place)
    )
    gtrees.config.capture = capture
    bound = gtrees.jit(fresh(affine)).bind(weights)
    check_calls_on_host(bound)
    if end == "delete":
        jax.tree.map(lambda x: x.delete(), weights)
    else:
        jit = gtrees.jit if end == "gtrees.jit" else jax.jit
        try:
            jax.block_until_ready(
                jit(lambda t: jax.tree.map(jnp.negative, t), donate_argnums=0)(weights)
            )
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "external reference" in str(error)
    del weights
    gc.collect()
    reusers = [jax.device_put(np.full(shape, np.nan, np.float32)) for shape in [(3, 4), 4] * 20]
    jax.block_until_ready(reusers)
    check_calls_on_host(bound)
    assert (bound.stats().fallbacks == 0) == (capture == "always")


def check_calls_on_host(bound):
    for i in range(2):
        assert_same(bound(sample(i, 3, 4)), affine(weights_of(0, dict), sample(i, 3, 4)))


def test_deleting_a_bound_array_that_got_out():
    bound = gtrees.jit(lambda w, x: (w, w + x)).bind(np.arange(4))
    bound(1)
    with jax.disable_jit():
        bound(1)[0].delete()
    reusers = jax.block_until_ready(jax.device_put([np.full(4, -1)] * 20))
    assert bound(2)[1].tolist() == [2, 3, 4, 5] != reusers[0].tolist()


def test_later_changes_to_host_arguments_are_not_seen():
    weights = weights_of(0, dict)
    bound = gtrees.jit(fresh(affine)).bind(weights)
    weights["w"][:] = 0
    weights.clear()
    check_calls(bound, weights_of(0, dict))


def test_donated_arguments_cannot_be_bound():
    for options in ({"donate_argnums": 0}, {"donate_argnames": "weights"}):
        with pytest.raises(ValueError, match=r"affine\).bind: weights is donated.*stop donating"):
            gtrees.jit(affine, **options).bind(weights_of(0))


def test_other_arguments_can_be_donated():
    f = gtrees.jit(lambda w, b, s: {"x": s["x"] * w + b, "n": s["n"] + 1}, donate_argnums=2)
    bound, state = f.bind(np.int32([1, -1])).bind(3), {"x": jnp.int32([0, 1]), "n": jnp.int32(0)}
    for _ in range(10):
        before, state = state, bound(state)
        assert before["x"].is_deleted()
    assert (state["x"].tolist(), int(state["n"])) == ([30, 1], 10)
    with pytest.raises(RuntimeError, match=r"deleted: s\['n'\]"):
        bound(before)
    assert_same(bound(state)["n"], jnp.int32(11))
    assert f.stats().fallbacks == 0


def test_deleted_array_is_refused():
    weights = weights_of(0)
    weights["b"].delete()
    with pytest.raises(RuntimeError, match=r"weights\['b'\].*before bind"):
        gtrees.jit(affine).bind(weights)


def test_static_arguments_keywords_scalars_and_keys():
    def fun(key, mode, scale, empty, x, *, shift=0):
        return (
            jax.random.uniform(key, x.shape) if mode == "add" else 0
        ) + scale * x + shift, empty + 1

    f = gtrees.jit(fun, static_argnames="mode")
    leading = jax.random.key(1), "add", 2.0, jnp.zeros((0, 2))
    bound = f.bind(*leading)
    for i in range(3):
        x = sample(i, 2, dtype=jnp.bfloat16)
        assert_same(bound(x, shift=i), jax.jit(fun, static_argnums=1)(*leading, x, shift=i), 0.05)
    assert_replayed(f)
    with pytest.raises(ValueError, match="position from the end"):
        gtrees.jit(lambda *xs: xs[0] * xs[1], static_argnums=-1).bind(1.0, 2)()


def test_every_kind_of_element():
    dtypes = [np.bool_, np.int8, np.uint16, jnp.bfloat16, jnp.float8_e4m3fn, np.complex64]
    values = [np.arange(4).astype(dtype) for dtype in dtypes]
    weights = jax.device_put(values)
    bound = gtrees.jit(lambda weights, i: [w[i] for w in weights]).bind(weights)
    for each in weights:
        each.delete()
    for i in range(4):
        assert_same(bound(i), [value[i] for value in values])
    assert_replayed(bound)


def test_column_major_weights_are_converted_once():
    layout = jax.experimental.layout
    w = jax.device_put(array(0, 3, 4), layout.Format(layout.Layout((1, 0)), array(0, 1).sharding))
    f = gtrees.jit(lambda w, x: w + x)
    bound = f.bind(w)
    for i in range(3):
        assert_same(bound(sample(i, 4)), sample(0, 3, 4) + sample(i, 4))
    assert_replayed(f)


def test_bound_arrays_pick_the_device():
    device = jax.devices("cpu")[1]
    bound = gtrees.jit(fresh(affine)).bind(jax.device_put(weights_of(0, dict), device))
    check_calls_on_host(bound)
    assert bound(sample(0, 3, 4)).device == device
    assert_replayed(bound)
    with pytest.raises(ValueError, match="incompatible devices"):
        bound(jax.device_put(sample(0, 3, 4), jax.devices("cpu")[2]))


def test_uncommitted_weights_on_another_device_run_plain():
    bound = gtrees.jit(fresh(affine)).bind(weights_of(0))
    got = bound(jax.device_put(sample(0, 3, 4), jax.devices("cpu")[2]))
    assert_same(got, affine(weights_of(0, dict), sample(0, 3, 4)))
    assert_plain(bound, "is on another device")


def test_sharded_weights_run_plain_and_report_their_deletion():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x"))
    w = jax.device_put(np.arange(4), sharding)
    bound = gtrees.jit(lambda w, x: w + x).bind(w)
    assert bound(1).tolist() == [1, 2, 3, 4]
    w.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        bound(1)


def test_large_and_small_weights_together():
    f = gtrees.jit(lambda big, small, x: big[x] + sum(small))
    bound = f.bind(jnp.arange(1 << 16), [np.int32(i) for i in range(40)])
    assert [int(bound(i)) for i in range(3)] == [780, 781, 782]
    assert_replayed(f)


def test_python_branches():
    f = gtrees.jit(lambda w, x: w * x if x > 0 else w - x)
    bound = f.bind(jnp.int32(10))
    assert [int(bound(jnp.int32(x))) for x in (2, -2, 3, -3)] == [20, 12, 30, 13]
    assert f.stats().fallbacks == 0


def test_random_draws():
    generator, twin = gtrees.random.Generator(5), gtrees.random.Generator(5)
    f = gtrees.jit(lambda w, x: w * x + generator.uniform(2))
    bound = f.bind(np.float32([1, 2]))
    for i in range(4):
        assert_same(bound(i), np.float32([i, 2 * i]) + twin.uniform(2))
    assert_replayed(f)


def test_transformations():
    f = gtrees.jit(lambda w, x: (w * x).sum())
    w, x = array(0, 3), array(1, 3)
    assert_same(jax.grad(f.bind(w))(x), w)
    assert_same(jax.grad(lambda w: f.bind(w)(x))(w), x)


def test_gtrees_grad_inside_and_outside():
    scale, w = 1.0, array(0, 3)

    def loss(w, x, mode="sum"):
        return getattr(scale * w * x, mode)()

    outside, inside = gtrees.grad(gtrees.jit(loss).bind(w)), gtrees.grad(loss, 1).bind(w)
    for i in range(3):
        assert_same((outside(array(i, 3)), inside(array(i, 3), "sum")), (w, w))
    assert outside.stats().traces == inside.stats().traces == 1
    scale = 2.0
    assert_same(inside(array(0, 3), "sum"), 2 * w)
    assert_same(inside(array(1, 3), "sum"), 2 * w)


def test_checking_mode_and_reset():
    bound = gtrees.jit(fresh(affine)).bind(weights_of(0))
    check_calls_on_host(bound)
    gtrees.config.check = True
    check_calls_on_host(bound)
    gtrees.reset()
    check_calls_on_host(bound)
    assert bound.stats().captures == 3 and bound.stats().fallbacks == 0


def test_pickle():
    check_calls_on_host(pickle.loads(pickle.dumps(gtrees.jit(affine).bind(weights_of(0)))))


def test_dropping_the_binding_frees_its_arrays():
    f = gtrees.jit(fresh(affine))
    bound = f.bind(weights_of(0))
    result = bound(sample(0, 3, 4))
    views = [weakref.ref(leaf) for leaf in jax.tree.leaves(bound._bound)]
    del bound
    assert [view() for view in views] == [None] * 3
    assert_same(result, affine(weights_of(0, dict), sample(0, 3, 4)))
