"""Changes that the function does not name: in settings, old traces, types and rules' arguments."""

import contextlib
import dataclasses
import enum
import functools
import gc
import time
import types
import typing
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import JAX, PROVED, TAPED, W, case, repeat, setting, with_value
from jax import lax
from transforming import taken_over_at, way_of

import gtrees

SQUARE = jnp.arange(4.0).reshape(2, 2)


def dot(w, batch):
    return (w * jax.tree.leaves(batch)[0]).sum()


@case(installed=PROVED)
def test_in_axes_of_a_kept_vmap(api):
    axes = {"x": 0}
    f = jax.vmap(jax.grad(dot), in_axes=(None, axes))
    return repeat(lambda: f(W, {"x": SQUARE}), lambda: axes.update(x=1))


@case(installed=PROVED)
def test_out_axes_of_an_inner_vmap(api):
    axes = [0]
    f = jax.jacfwd(jax.vmap(lambda w: [w * SQUARE[1]], out_axes=axes))
    return repeat(lambda: f(W), lambda: axes.__setitem__(0, 1))


@case(installed=PROVED)
def test_axes_of_a_vmap_that_a_loss_calls(api):
    axes = {"x": 0}
    f = jax.vmap(dot, in_axes=(None, axes))
    return with_value(api, lambda w: f(w, {"x": SQUARE})[0], change=lambda: axes.update(x=1))


@case(installed=PROVED)
def test_in_axes_in_an_object_with_an_identity(api):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(eq=False)
    class Batch:
        x: object

    axes = Batch(0)
    return repeat(
        lambda: jax.vmap(jax.grad(dot), in_axes=(None, axes))(W, Batch(SQUARE)),
        setting(axes, "x", 1),
    )


def after_jax_forgets(api, make, change):
    """JAX gives the loss its old trace of an equal body, until that body is gone."""
    kept = [make()]
    lax.scan(kept[0], W, length=1)
    change()

    def forget():
        kept.clear()
        gc.collect()

    outcomes = with_value(api, lambda w: lax.scan(make(), w, length=1)[0].sum(), change=forget)
    assert outcomes[0] != outcomes[-1]
    return outcomes


@case(PROVED, PROVED)
def test_jax_forgets_its_trace_of_an_equal_method(api):
    class Cell:
        def step(self, carry, _):
            return carry * self.scale, None

    cell = Cell()
    cell.scale = 2.0
    return after_jax_forgets(api, lambda: cell.step, setting(cell, "scale", 3.0))


@case(PROVED)
def test_jax_forgets_its_trace_of_an_equal_object(api):
    scales = [2.0]

    @dataclasses.dataclass(frozen=True)
    class Step:
        power: int

        def __call__(self, carry, _):
            return carry**self.power * scales[-1], None

    return after_jax_forgets(api, lambda: Step(2), lambda: scales.append(3.0))


@case(PROVED)
def test_an_enums_value(api):
    class Weight(enum.Enum):
        L2 = 1.0

    change = setting(Weight.L2, "_value_", 2.0)
    return with_value(api, lambda w: w.sum() * Weight.L2.value, change=change)


def with_other_std(api, is_early):
    x = jnp.array([1.0, 3.0])
    patch = mock.patch.object(type(x), "std", lambda self: jnp.std(self, ddof=1))
    if is_early:
        patch.start()
    try:
        return with_value(api, lambda w: w.sum() * x.std(), change=not is_early and patch.start)
    finally:
        patch.stop()


@case(PROVED)
def test_a_method_of_arrays_is_replaced(api):
    return with_other_std(api, is_early=False)


@case(TAPED)
def test_a_method_of_arrays_has_been_replaced(api):
    return with_other_std(api, is_early=True)


@case(PROVED)
def test_a_layers_method_gets_new_code(api):
    nnx = pytest.importorskip("flax.nnx")
    layer, method = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), nnx.Linear.__call__
    old, new = method.__code__, (lambda self, x, out_sharding=None: 7 * x).__code__
    try:
        return with_value(api, lambda w: layer(w).sum(), change=setting(method, "__code__", new))
    finally:
        method.__code__ = old


def through_a_rule(api, make_tree, change):
    """The loss is on a tape, and only the rule's argument leads to what changes."""

    @jax.custom_vjp
    def straight_through(tree, x):
        return x

    straight_through.defvjp(lambda tree, x: (x, tree), lambda tree, g: (None, tree(g)))

    def loss(w):
        time.time()
        return straight_through(make_tree(), w).sum()

    outcomes = with_value(api, loss, change=change)
    assert outcomes[0] != outcomes[-1]
    return outcomes


@case(TAPED, TAPED)
def test_a_rule_is_given_a_partial(api):
    scales = [1.0]
    tree = jax.tree_util.Partial(lambda g: g * scales[-1])
    return through_a_rule(api, lambda: tree, lambda: scales.append(3.0))


@case(TAPED)
def test_a_rule_is_given_a_static_object(api):
    @jax.tree_util.register_static
    class Scale:
        def __call__(self, g):
            return g * self.value

    tree = Scale()
    tree.value = 1.0
    return through_a_rule(api, lambda: tree, setting(tree, "value", 3.0))


@case(TAPED)
def test_a_rule_is_given_a_named_tuple(api):
    scales = [1.0]

    class Scale(typing.NamedTuple):
        by: object

        def __call__(self, g):
            return g * self.by * scales[-1]

    return through_a_rule(api, lambda: Scale(W), lambda: scales.append(3.0))


@case(JAX)
def test_a_rule_is_given_a_module_that_draws_noise(api):
    eqx, noise = pytest.importorskip("equinox"), np.random.default_rng(0)

    class Noisy(eqx.Module):
        by: object

        def __call__(self, g):
            return g * self.by * noise.random()

    return through_a_rule(api, lambda: Noisy(W), None)


@case(TAPED)
def test_a_rule_is_given_equal_keys(api):
    keys = [1]

    @jax.custom_jvp
    def total(tree):
        return sum(x * (1 if isinstance(key, int) else 3) for key, x in tree.items())

    total.defjvp(lambda primals, tangents: (total(*primals), total(*tangents)))

    def loss(w):
        time.time()
        return total({keys[-1]: w}).sum()

    return with_value(api, loss, change=lambda: keys.append(1.0))


@case(TAPED)
def test_an_old_trace_returns_a_function(api):
    scales = [1.0]
    activations = [lambda x: x * scales[-1]]
    build = jax.jit(lambda x: (jax.tree_util.Partial(activations[0]), x))
    build(W)
    activations[0] = jnp.tanh

    def loss(w):
        activation, x = build(w)
        return activation(x).sum()

    return with_value(api, loss, change=lambda: scales.append(3.0))


@case(TAPED)
def test_equal_dtypes_with_other_metadata(api):
    spec = types.SimpleNamespace(dtype=np.dtype("f4", metadata={"scale": 1.0}), metadata=None)
    change = setting(spec, "dtype", np.dtype("f4", metadata={"scale": 2.0}))
    return with_value(api, lambda w: w.sum() * spec.dtype.metadata["scale"], change=change)


@case(PROVED)
def test_numpy_returns_an_attribute_that_no_code_names(api):
    data, size_of = types.SimpleNamespace(size=2), np.size
    change = setting(data, "size", None)
    return with_value(api, lambda w: w.sum() * (2 if size_of(data) is None else 1), change=change)


@case(PROVED)
def test_einsum_keeps_its_trace_of_a_product(api):
    scales = [1.0]

    def product(*args, **kwargs):
        return lax.dot_general(*args, **kwargs) * scales[-1]

    return with_value(
        api,
        lambda w: jnp.einsum("i,i", w, w, _dot_general=product),
        change=lambda: scales.append(2.0),
    )


@pytest.mark.parametrize("setting", [jax.debug_nans, jax.disable_jit], ids=["nans", "no_jit"])
@pytest.mark.parametrize("installed", [False, True])
def test_a_new_path_writes_while_a_setting_needs_jax(setting, installed):
    spikes = []

    def loss(w, x):
        if (value := (w * x).sum() * (1 + len(spikes))) > 100:
            spikes.append(1)
        return value

    def call(x):
        return way_of(lambda: (jax.grad if installed else gtrees.grad)(loss)(W, x))

    small, large = jnp.ones(2), jnp.full(2, 1000.0)
    with taken_over_at(0) if installed else contextlib.nullcontext():
        assert [call(small)[0] for _ in range(4)][-1] == PROVED
        with setting(True):
            assert [float(call(large)[1][0]) for _ in range(3)] == [1000, 2000, 3000]
    assert len(spikes) == 3


@case(TAPED)
def test_a_write_to_the_keywords_of_a_partial(api):
    scaled, paper = functools.partial(lambda w, k: w * k, k=1), types.SimpleNamespace(keywords=())

    def loss(w):
        scaled.keywords["k"] += 1 + len(paper.keywords)
        return scaled(w).sum()

    return with_value(api, loss)


@case(JAX, JAX)
def test_an_effect_that_only_an_old_trace_has(api):
    seen, hooks = [], [lambda x: jax.debug.callback(seen.append, x)]

    @jax.jit
    def double(w):
        hooks[0](w)
        return w * 2

    jax.eval_shape(double, W)
    hooks[0] = lambda x: None

    def call():
        gradient = api.grad(lambda w: double(w).sum())(W)
        jax.effects_barrier()
        return gradient, len(seen)

    outcomes = repeat(call)
    assert len(seen) == len(outcomes)
    return outcomes


@case(TAPED, TAPED)
def test_one_buffer_that_is_refilled_for_each_upload(api):
    # On a CPU JAX does not copy a buffer that starts at a multiple of 64 bytes.
    memory = np.zeros(32, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:2]

    def loss(w):
        total = 0
        for index in range(3):
            buffer[:] = index
            total += ((w - jax.device_put(buffer)) ** 2).sum()
            float(lax.stop_gradient(total))  # JAX may not have read the buffer before this.
        return total

    return repeat(lambda: api.value_and_grad(loss)(W), n=10)


@case(PROVED, PROVED)
def test_an_attribute_that_a_jitted_function_is_given_late(api):
    double = jax.jit(lambda x: 2 * x)
    gradient = api.grad(lambda x: double(x) * double.value if x > 0 else double(x))
    outcomes = repeat(lambda: gradient(-W[0]))
    double.value = 2.0
    return outcomes + repeat(lambda: gradient(W[0]), setting(double, "value", 5.0))
