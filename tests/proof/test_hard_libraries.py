"""What users put into a library's modules, classes and functions, and the hooks that it calls."""

import functools
import inspect
import site
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import PROVED, TAPED, W, case, module_with, repeat, setting, with_value
from jax import lax

from gtrees._base.libraries import flax_trials

eqx = pytest.importorskip("equinox")
flax = pytest.importorskip("flax")
nn = pytest.importorskip("flax.linen")


@pytest.fixture(autouse=True)
def with_flax_tried():
    """A trial is made once, and would fail for good under one of these tests' patches."""
    assert flax_trials.purity_of("flax.linen").holds()


@case(PROVED)
def test_linen_patch_inner(api):
    cell = nn.GRUCell(2)
    p = cell.init(jax.random.key(0), W, W)
    old = nn.Dense.__call__

    def patch():
        nn.Dense.__call__ = lambda self, x: 2 * old(self, x)

    try:
        return repeat(lambda: api.grad(lambda w: cell.apply(p, w, w)[0].sum())(W), patch)
    finally:
        nn.Dense.__call__ = old


@case(TAPED)
def test_patch_partialmethod(api):
    state = {"s": 1.0}
    old = eqx.nn.Linear.__call__
    eqx.nn.Linear.__call__ = functools.partialmethod(lambda s, x, k: old(s, x) * state[k], k="s")
    layer = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    try:
        return with_value(api, lambda w: layer(w).sum(), change=lambda: state.update(s=5.0))
    finally:
        eqx.nn.Linear.__call__ = old


@case(PROVED)
def test_patch_scope_rng(api):
    d, key, old = nn.Dropout(0.5, deterministic=False), jax.random.key(0), flax.core.Scope.make_rng

    def patch():
        flax.core.Scope.make_rng = lambda self, name="params": jax.random.key(3)

    try:
        return with_value(
            api, lambda w: d.apply({}, jnp.tile(w, 20), rngs={"dropout": key}).sum(), change=patch
        )
    finally:
        flax.core.Scope.make_rng = old


def with_abs(api, patched, change):
    """optax looks `jnp.abs` up on every call."""
    optax = pytest.importorskip("optax")
    with mock.patch.object(jnp, "abs", patched):
        return with_value(api, lambda w: optax.huber_loss(w, delta=99).sum(), change=change)


@case(PROVED)
def test_patch_from_a_package(api):
    source = "def patched(x): return original(x) * settings['gain']"
    package = {"__name__": "quantize", "original": jnp.abs, "settings": {"gain": 1}}
    exec(compile(source, f"{site.getsitepackages()[0]}/quantize.py", "exec"), package)
    return with_abs(api, package["patched"], lambda: package["settings"].update(gain=7))


@case(PROVED)
def test_patch_inside_a_partial(api):
    state = {"s": 1}
    steps = [jnp.abs, lambda x: x * state["s"]]
    patched = functools.partial(functools.reduce, lambda x, step: step(x), steps)
    return with_abs(api, patched, lambda: state.update(s=7))


@case(PROVED)
def test_patch_of_jaxs_own_parts(api):
    patched = functools.partial(jnp.clip, max=5)
    return with_abs(api, patched, lambda: patched.keywords.update(max=1))


@case(PROVED)
def test_new_rule_for_a_function_that_a_library_calls(api):
    patched = jax.custom_jvp(jax.nn.relu.fun)
    patched.jvp = jax.nn.relu.jvp
    return with_abs(api, patched, lambda: patched.defjvp(lambda xs, ts: (xs[0], 7 * ts[0])))


@case(PROVED)
def test_data_on_linens_class(api):
    class Net(nn.Module):
        def __call__(self, x):
            return x * self.value["s"]

    with mock.patch.object(nn.Module, "value", state := {"s": 1}, create=True):
        return with_value(api, lambda w: Net().apply({}, w).sum(), change=lambda: state.update(s=7))


@case(PROVED)
def test_array_on_a_layers_class(api):
    layer = eqx.nn.Identity()
    with mock.patch.object(eqx.nn.Identity, "value", gain := np.ones(2), create=True):
        return with_value(api, lambda w: (w * layer.value).sum(), change=lambda: gain.fill(7))


@case(PROVED)
def test_class_level_layers(api):
    nnx = pytest.importorskip("flax.nnx")

    class Net(nnx.Sequential):
        layers = [jnp.tanh]  # noqa: RUF012

        def __init__(self):
            pass

    net = Net()
    return repeat(lambda: api.grad(lambda w: net(w).sum())(W), lambda: Net.layers.append(jnp.exp))


@case(PROVED)
def test_class_level_layer(api):
    nnx = pytest.importorskip("flax.nnx")

    class Tied(nnx.Linear):
        kernel = nnx.Param(jnp.ones((2, 1)))

    net = Tied(2, 1, rngs=nnx.Rngs(0))
    del net.kernel
    return repeat(
        lambda: api.grad(lambda w: net(w).sum())(W),
        lambda: Tied.kernel.set_value(jnp.zeros((2, 1))),
    )


@case(TAPED, installed=TAPED)
def test_linen_unbox(api):
    state = {"s": 1.0}

    class Box(flax.struct.PyTreeNode, nn.meta.AxisMetadata):
        v: jax.Array

        def unbox(self):
            return self.v * state["s"]

        def replace_boxed(self, v):
            return Box(v)

        def add_axis(self, i, p):
            return self

        def remove_axis(self, i, p):
            return self

    d = nn.Dense(1, use_bias=False)
    p = {"params": {"kernel": Box(jnp.ones((2, 1)))}}
    return repeat(lambda: api.grad(lambda w: d.apply(p, w).sum())(W), lambda: state.update(s=5.0))


@case(PROVED)
def test_linen_unbox_without_python(api):
    kernel = np.ones((2, 1), np.float32)

    class Box(flax.struct.PyTreeNode, nn.meta.AxisMetadata):
        unbox = staticmethod(functools.partial(jnp.array, kernel))
        replace_boxed = add_axis = remove_axis = None

    dense, variables = nn.Dense(1, use_bias=False), {"params": {"kernel": Box()}}
    return with_value(api, lambda w: dense.apply(variables, w).sum(), change=lambda: kernel.fill(7))


@case(PROVED)
def test_linen_rnn_duck(api):
    state = {"s": 1.0}

    class Cell(nn.Module):
        def __call__(self, c, x):
            return c * x, c * x

        def initialize_carry(self, k, s):
            return jnp.ones((1, 2)) * state["s"]

        @property
        def num_feature_axes(self):
            return 1

    r = nn.RNN(Cell())
    return with_value(
        api, lambda w: r.apply({}, w[None, None]).sum(), change=lambda: state.update(s=5.0)
    )


@case(PROVED)
def test_linen_setup_of_a_base(api):
    state = {"s": 1}

    class Base(nn.Module):
        def setup(self):
            self.gain = state["s"]

    class Net(Base):
        def setup(self):
            super().setup()

        def __call__(self, x):
            return x * self.gain

    return with_value(api, lambda w: Net().apply({}, w).sum(), change=lambda: state.update(s=7))


@case(TAPED)
def test_linen_method_by_a_computed_name(api):
    state = {"s": 1, "head": 1}

    class Net(nn.Module):
        def head1(self, x):
            return x * state["s"]

    def f(w):
        return Net().apply({}, w, method=f"head{state['head']}").sum()

    return with_value(api, f, change=lambda: state.update(s=7))


@case(PROVED)
def test_type_eqx(api):
    state = {"s": 1.0}
    C = type("C", (eqx.Module,), {"__call__": lambda s, w: w * state["s"]})
    c = C()
    return with_value(api, lambda w: c(w).sum(), change=lambda: state.update(s=5.0))


@case(TAPED)
def test_jit_attr(api):
    f = jax.jit(lambda x: x * x)
    f.eps = 1.0
    return repeat(
        lambda: api.grad(lambda w: (f(w) * f.eps).sum())(W), lambda: setattr(f, "eps", 5.0)
    )


@case(PROVED)
def test_function_attribute_of_a_library(api):
    double = jax.vmap(lambda x: 2 * x)
    double.scale = 2.0
    state = module_with(double=double)
    return with_value(
        api,
        lambda w: (state.double(w) * state.double.scale).sum(),
        change=setting(double, "scale", 7.0),
    )


@case(PROVED)
def test_schedule_attribute_in_a_loop(api):
    schedule = pytest.importorskip("optax").constant_schedule(1.0)
    schedule.value = 2.0
    return with_value(
        api,
        lambda w: lax.fori_loop(0, 1, lambda i, x: x * schedule(i) * schedule.value, w).sum(),
        change=setting(schedule, "value", 7.0),
    )


@case(PROVED)
def test_default_given_later(api):
    def scaled(x, k):
        return x * k

    state, gradient = (
        module_with(scaled=scaled),
        api.grad(lambda w, on: (state.scaled(w) if on else w).sum()),
    )
    outcomes = repeat(lambda: gradient(W, jnp.array(False)), setting(scaled, "__defaults__", (2,)))
    return outcomes + repeat(
        lambda: gradient(W, jnp.array(True)), setting(scaled, "__defaults__", (5,))
    )


@case(PROVED)
def test_optaxs_default(api):
    huber = pytest.importorskip("optax").huber_loss
    inner = inspect.unwrap(huber)
    with mock.patch.dict(inner.__kwdefaults__):
        return with_value(
            api, lambda w: huber(w).sum(), change=lambda: inner.__kwdefaults__.update(delta=0.5)
        )


def with_dense_and_patch(api, owner, name):
    dense, old = nn.Dense(1), getattr(owner, name)
    params = dense.init(jax.random.key(0), W)
    with mock.patch.object(owner, name, old):
        change = setting(owner, name, lambda *x: jax.tree.map(lambda y: 2 * y, old(*x)))
        return with_value(api, lambda w: dense.apply(params, w).sum(), change=change)


@case(PROVED)
def test_patch_any_method_of_a_scope(api):
    return with_dense_and_patch(api, flax.core.Scope, "get_variable")


@case(PROVED)
def test_patch_unbox(api):
    return with_dense_and_patch(api, flax.core.meta, "unbox")


@case(PROVED)
def test_initializer_with_a_raw_key_follows_the_default_generator(api):
    key = jnp.arange(4, dtype="uint32")

    def loss(w):
        return (w * jax.nn.initializers.orthogonal()(key, (2, 2))).sum()

    outcomes = []
    for name in ("rbg", "unsafe_rbg"):
        with jax.default_prng_impl(name):
            outcomes += with_value(api, loss)
    return outcomes


@case(PROVED)
def test_module_is_given_a_class(api):
    class Other(types.ModuleType):
        rate = property(lambda _: 4.0)

    state = module_with(rate=1.0)
    return with_value(
        api, lambda w: w.sum() * state.rate, change=setting(state, "__class__", Other)
    )


@case(PROVED)
def test_linen_submodule_is_renamed(api):
    class Old(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("k", nn.initializers.ones, ())

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Old()(x)

    params, model = {"params": {"Old_0": {"k": W[0]}, "New_0": {"k": W[1]}}}, Outer()
    change = setting(Old, "__name__", "New")
    return with_value(api, lambda w: model.apply(params, w).sum(), change=change)


@case(PROVED)
def test_an_optimizer_that_only_a_train_state_names(api):
    optax = pytest.importorskip("optax")
    train_state = pytest.importorskip("flax.training.train_state")

    class Optimizer:
        def set_rate(self, rate):
            self.init, self.update = optax.sgd(rate)

    (optimizer := Optimizer()).set_rate(0.1)
    state = train_state.TrainState.create(apply_fn=None, params={"w": W}, tx=optimizer)
    step = state.apply_gradients
    return with_value(
        api, lambda g: step(grads={"w": g}).params["w"].sum(), change=lambda: optimizer.set_rate(2)
    )
