"""`gtrees.equinox.filter_jit` does what `eqx.filter_jit` does."""

import dataclasses
import gc
import logging
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_replayed, assert_same, fresh, python_frames

import gtrees

eqx = pytest.importorskip("equinox")
optax = pytest.importorskip("optax")
from gtrees.equinox import filter_jit  # noqa: E402

X = array(0, 4, 3)


def mlp(seed=0, depth=1):
    return eqx.nn.MLP(3, 3, 3, depth, key=jax.random.key(seed))


def assert_alike(got, want):
    assert_same(eqx.filter(got, eqx.is_array), eqx.filter(want, eqx.is_array))
    statics = [jax.tree.leaves(eqx.filter(x, eqx.is_array, inverse=True)) for x in (got, want)]
    assert [(type(x), x) for x in statics[0]] == [(type(x), x) for x in statics[1]]


def test_training_with_changes_between_calls():
    optimizer = optax.sgd(0.1, momentum=0.9)

    def step(model, state, key):
        def loss(model):
            return model[1](jax.vmap(model[0])(X), key=key).mean()

        value, grads = eqx.filter_value_and_grad(loss)(model)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, value

    changes = [
        lambda m: m,
        lambda m: eqx.tree_at(lambda m: m[0].layers[0].bias, m, jnp.ones(3)),
        eqx.nn.inference_mode,
        lambda m: eqx.tree_at(lambda m: m[0].activation, m, jnp.tanh),
    ]
    ours, theirs, model = filter_jit(step), eqx.filter_jit(step), (mlp(), eqx.nn.Dropout(0.5))
    got = want = model, optimizer.init(eqx.filter(model, eqx.is_array))
    for change in changes:
        got, want = (change(got[0]), got[1]), (change(want[0]), want[1])
        for key in jax.random.split(jax.random.key(0), 4):
            got, want = ours(*got[:2], key), theirs(*want[:2], key)
            assert_alike(got, want)
    assert ours.stats().traces == 3
    assert_replayed(ours)


def test_all_but_arrays_is_static_in_and_out():
    def fun(x, n, *, how):
        return {"y": how(x) * n, "n": n, "kind": type(n), "host": np.ones(2), "none": None}

    ours = filter_jit(fun)
    for n in (1, 1.0, True, 2, np.float32(2)) * 3:
        assert_alike(ours(X, n, how=jnp.sin), eqx.filter_jit(fresh(fun))(X, n, how=jnp.sin))
    assert ours.stats().traces == 5
    assert_replayed(ours)


def test_a_hit_runs_as_much_python_for_400_layers_as_for_4():
    def frames(depth):
        ours, model = filter_jit(lambda m: m), eqx.nn.Sequential([mlp().layers[0]] * depth)
        ours(model)
        return [name for name in python_frames(lambda: ours(model)) if name != "_xla_gc_callback"]

    assert frames(4) == frames(400)


@pytest.mark.parametrize("donate", ["all", "all-except-first", "warn", "warn-except-first", "none"])
def test_donation(donate):
    def outcome(decorator):
        a, b, c = array(0, 2), array(1, 3), array(2, 5)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            f = decorator(lambda a, b, c: (a + 1, b + 1, c.sum()), donate=donate)
            result = f(c=c, a=a, b=b)
        return result, a.is_deleted(), b.is_deleted(), bool(heard)

    got, want = outcome(filter_jit), outcome(eqx.filter_jit)
    assert_same(got[0], want[0])
    assert got[1:3] == want[1:3]
    assert got[3] <= want[3]


def test_methods_and_modules_as_functions():
    class Model(eqx.Module):
        w: jax.Array

        @filter_jit
        def scale(self, x):
            return self.w * x

        def __call__(self, x):
            return (self.w * x).sum()

    for seed in range(3):
        model = Model(array(seed, 3))
        assert_same(model.scale(X), model.w * X)
        assert_same(filter_jit(model)(X), model(X))
        assert_same(filter_jit(model.__call__)(X), model(X))
    for f in (Model.scale, filter_jit(model)):
        assert f.stats().traces == 1
        assert_replayed(f)
    assert "args[0].w: float32[3]" in str(gtrees.explain(model.scale))
    grads = eqx.filter_grad(lambda f: f(X))(filter_jit(model))
    assert_same(jax.tree.leaves(grads), [X.sum(0)])
    assert_same(filter_jit(model).lower(X).compile()(X), model(X))


def test_a_runtime_error_is_equinoxs(caplog):
    ours = filter_jit(lambda x: eqx.error_if(x, x < 0, "x is negative") + 1)
    for _ in range(3):
        assert float(ours(jnp.ones(()))) == 2
        with pytest.raises(eqx.EquinoxRuntimeError, match="x is negative"):
            ours(-jnp.ones(()))
    assert not caplog.records


def test_branches_and_draws():
    def fun(model, x, generator):
        if x.sum() > 0:
            return model(x) + generator.normal(3), "up"
        return model, "down"

    ours, model = filter_jit(fun), mlp()
    mine, other = gtrees.random.Generator(1), gtrees.random.Generator(1)
    for sign in (1, -1) * 4:
        assert_alike(ours(model, sign * jnp.ones(3), mine), fun(model, sign * jnp.ones(3), other))
    assert ours.stats().fallbacks == 0 < ours.stats().replays


def test_under_transformations():
    ours, model = filter_jit(lambda m, x: (m(x).sum(), "label")), mlp()
    assert_alike(
        eqx.filter_grad(lambda m: ours(m, X[0])[0])(model),
        eqx.filter_grad(lambda m: m(X[0]).sum())(model),
    )
    assert_same(jax.vmap(lambda x: ours(model, x)[0])(X), jax.vmap(model)(X).sum(1))


def test_precompile():
    ours, model = filter_jit(lambda m, x: m(x)), mlp()
    ours.precompile(model, jax.ShapeDtypeStruct((3,), jnp.float32))
    assert (ours.stats().compiles, ours.stats().calls) == (1, 0)
    assert_same(ours(model, X[0]), model(X[0]))
    assert (ours.stats().compiles, ours.stats().fallbacks) == (1, 0)


def test_a_dropped_model_and_function_are_freed():
    def fun(model):
        return model

    ours = filter_jit(fun)
    model = ours(ours(mlp()))
    weight, function = weakref.ref(model.layers[0].weight), weakref.ref(fun)
    del model
    gc.collect()
    assert weight() is None
    del fun, ours
    gc.collect()
    assert function() is None


def test_bad_input():
    with pytest.raises(TypeError, match=r"args\[1\]\['a'\] is no array.*has no hash"):
        filter_jit(lambda x, y: x)(X, {"a": {1}})
    with pytest.raises(ValueError, match="donate is one of"):
        filter_jit(donate="some")
    with pytest.raises(ValueError, match="does not take static_argnums"):
        filter_jit(jnp.sin, static_argnums=0)


def test_explain_takes_equinoxs_own_wrapper(monkeypatch):
    with pytest.raises(TypeError, match=r"runs on jax\.jit"):
        gtrees.explain(eqx.filter_jit(lambda x: x))
    monkeypatch.setattr(jax, "jit", gtrees.jit)
    theirs = eqx.filter_jit(lambda x: x + 1)
    assert_same(theirs(X), X + 1)
    assert "calls 1" in str(gtrees.explain(theirs))


def test_saving_and_restoring(tmp_path):
    trained = filter_jit(lambda m: m)(mlp(1))
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", trained)
    for like in (mlp(2), gtrees.to_jax(trained)):
        assert_alike(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", like), mlp(1))


def test_a_static_argument_that_is_changed_in_place():
    setting = dataclasses.make_dataclass("Setting", ["scale"], unsafe_hash=True)(1.0)
    ours = filter_jit(lambda x, setting: x * setting.scale)
    for setting.scale in (1.0, 1.0, 2.0, 2.0):
        assert_same(ours(X, setting), X * setting.scale)
    assert (ours.stats().traces, ours.stats().fallbacks) == (2, 0)


@pytest.mark.parametrize("wrap", [fresh, jax.tree_util.Partial], ids=["function", "other callable"])
def test_clear_caches_reaches_later_wrappers_only(wrap):
    def run(decorator):
        gain = 1.0
        fun = wrap(lambda x: x * gain)
        old = decorator(fun)
        results, gain = [old(X)], 2.0
        results.append(decorator(fun)(X))
        eqx.clear_caches()
        return [*results, old(X), (new := decorator(fun))(X), new(-X)], new

    got, ours = run(filter_jit)
    assert (ours.stats().traces, ours.stats().calls, ours.stats().fallbacks) == (1, 2, 0)
    assert_same(got, run(eqx.filter_jit)[0])
    assert_same(got, [X, X, X, 2 * X, -2 * X])


@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_quiet_call_leaves_other_threads_their_warnings_filters_and_log(is_ahead, caplog):
    def meanwhile():
        warnings.warn("a corrupt sample", stacklevel=1)
        warnings.filterwarnings("error", "added meanwhile")
        logging.getLogger("jax._src.callback").error("jax.io_callback failed")

    def fun(x):
        with ThreadPoolExecutor() as threads:
            threads.submit(meanwhile).result()
        return x.sum()

    ours = filter_jit(fun, donate="all")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        before = list(warnings.filters)
        (ours.precompile if is_ahead else ours)(jnp.array(X))
        added, *others = warnings.filters
    assert [str(each.message) for each in heard] == ["a corrupt sample"]
    assert (added[1].pattern, others) == ("added meanwhile", before)
    assert caplog.messages == ["jax.io_callback failed"]
    assert not logging.getLogger("jax._src.callback").filters
    assert_same(ours(jnp.array(X)), X.sum())
    assert (ours.stats().traces, ours.stats().fallbacks) == (1, 0)
