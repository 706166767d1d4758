"""The losses that people write are proved pure, and also compile with their Python running."""

import dataclasses
import functools
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_same, python_frames, sample
from counts import Counts
from transforming import way_of

import gtrees

optax = pytest.importorskip("optax")
DECAY, MASK = 1e-2, np.array([1.0, 0.0, 1.0])


def net(layers, x):
    for index, (w, b) in enumerate(layers):
        x = x @ w + b
        x = jax.nn.relu(x) if index < len(layers) - 1 else x
    return x


def layers_of(seed):
    return [(array(seed + i, 3, 3), array(seed + 9 + i, 3)) for i in range(2)]


def plain():
    def loss(layers, x, y):
        total = jnp.mean((net(layers, x) - y) ** 2 * MASK)
        total += DECAY * sum(jnp.sum(w * w) for w in jax.tree.leaves(layers))
        return total / math.sqrt(x.shape[0])

    return loss, lambda seed: (layers_of(seed), array(seed, 2, 3), array(-seed % 7, 2, 3))


def numpy_batch():
    def loss(layers, batch):
        logits = net(layers, batch["image"].reshape(len(batch["image"]), -1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    def arguments(seed):
        image = sample(seed, 2, 3, 1, dtype=np.float64)
        return layers_of(seed), {"label": np.array([seed % 3, 1]), "image": image}

    return loss, arguments


def converted_batch():
    def loss(w, image):
        return (w * (jnp.asarray(image, jnp.float32) / 255 - jnp.asarray(image).mean())).sum()

    return loss, lambda seed: (array(seed, 3), np.arange(seed, seed + 3, dtype=np.uint8))


def optax_losses():
    def loss(layers, x, y):
        z = net(layers, x)
        terms = [optax.l2_loss(z, y), optax.huber_loss(z, y), optax.cosine_distance(z, y)]
        terms.append(optax.sigmoid_binary_cross_entropy(z, y > 0))
        terms.append(optax.softmax_cross_entropy(z, jax.nn.one_hot(y.argmax(1), 3)))
        return sum(each.mean() for each in terms)

    return loss, plain()[1]


def changing_rate():
    return (lambda w, rate: rate * jnp.sum(w**2)), lambda seed: (array(seed, 3), 0.9**seed)


class Weights(NamedTuple):
    w: jax.Array
    b: jax.Array


@jax.tree_util.register_pytree_node_class
class Affine:
    def __init__(self, weights, name):
        self.weights, self.name = weights, name

    def __call__(self, x):
        return x * self.weights.w + self.weights.b

    def tree_flatten(self):
        return (self.weights,), self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(*children, name)


@dataclasses.dataclass
class Trainer:
    scale: float
    log: object = time
    steps: int = 0

    @property
    def doubled(self):
        return 2 * self.scale

    def loss(self, model, x):
        return self.doubled * jnp.tanh(model(x)).sum()


def own_classes():
    trainer = Trainer(0.5)

    def arguments(seed):
        trainer.steps += 1
        return Affine(Weights(array(seed, 3), array(seed + 1, 3)), "a"), array(seed + 2, 3)

    return trainer.loss, arguments


def scanned():
    def loss(w, xs, key):
        def trip(h, x):
            return jnp.tanh(w @ h + x), h.sum()

        h, sums = jax.lax.scan(trip, jax.random.normal(key, (3,)), xs)
        return h.sum() + jax.vmap(jnp.sin)(sums).sum()

    return loss, lambda seed: (array(seed, 3, 3), array(seed, 4, 3), jax.random.key(seed))


def linen():
    nn = pytest.importorskip("flax.linen")
    train_state = pytest.importorskip("flax.training.train_state")

    class Block(nn.Module):
        widths: tuple[int, ...]

        def setup(self):
            self.layers = [nn.Dense(width) for width in self.widths]

        def __call__(self, x):
            for layer in self.layers:
                x = nn.gelu(layer(x))
            return x

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dropout(0.5, deterministic=not train)(nn.LayerNorm()(Block((4, 3))(x)))
            return x * self.param("gain", nn.initializers.ones, (3,))

    model = Model()
    first = model.init(jax.random.key(0), sample(0, 2, 3), False)
    state = train_state.TrainState.create(apply_fn=model.apply, params=first, tx=optax.adam(0.1))

    def loss(params, x, key):
        return (state.apply_fn(params, x, True, rngs={"dropout": key}) ** 3).mean()

    def arguments(seed):
        return jax.tree.map(lambda x: x + seed / 9, first), sample(seed, 2, 3), jax.random.key(seed)

    return loss, arguments


def nnx_model():
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs)
            self.gain = nnx.Param(jnp.ones(4))

        def __call__(self, x):
            return nnx.relu(self.norm(self.first(x))) * self.gain[...]

    return nnx, Model(nnx.Rngs(0))


def nnx_as_pytree():
    _, model = nnx_model()

    def arguments(seed):
        return jax.tree.map(lambda x: x + seed / 9, model), array(seed, 2, 3)

    return (lambda model, x: (model(x) ** 3).mean()), arguments


def nnx_merged():
    nnx, model = nnx_model()
    graph, state = nnx.split(model)

    def arguments(seed):
        return jax.tree.map(lambda x: x + seed / 9, state), array(seed, 2, 3)

    return (lambda state, x: (nnx.merge(graph, state)(x) ** 3).mean()), arguments


def equinox():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        mlp: eqx.nn.MLP
        dropout: eqx.nn.Dropout

        def __call__(self, x, key):
            return self.dropout(self.mlp(x), key=key)

    model = Model(eqx.nn.MLP(3, 3, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25))
    arrays, rest = eqx.partition(model, eqx.is_array)

    def loss(arrays, x, key):
        return (jax.vmap(eqx.combine(arrays, rest))(x, jax.random.split(key)) ** 2).mean()

    def arguments(seed):
        return (
            jax.tree.map(lambda x: x + seed / 9, arrays),
            sample(seed, 2, 3),
            jax.random.key(seed),
        )

    return loss, arguments


CASES = [
    *(plain, numpy_batch, converted_batch, optax_losses, changing_rate, own_classes, scanned),
    *(linen, nnx_as_pytree, nnx_merged, equinox),
]


@pytest.mark.parametrize("case", CASES)
def test_it_is_proved(case):
    loss, arguments = case()
    fast = gtrees.value_and_grad(loss)
    for seed in range(1, 5):
        way, got = way_of(functools.partial(fast, *(given := arguments(seed))))
        assert way == "proved", gtrees.explain(fast)
        assert_same(got, jax.value_and_grad(loss)(*given), 1e-3)
    assert (fast.stats().traces, fast.stats().compiles) == (1, 1), gtrees.explain(fast)
    assert "loss" not in python_frames(functools.partial(fast, *arguments(9)))


@pytest.mark.parametrize("case", CASES)
def test_with_a_clock_it_runs_on_every_call_and_compiles_once(case):
    (loss, arguments), times = case(), []

    def timed(*args):
        times.append(time.time())
        return loss(*args)

    fast = gtrees.value_and_grad(timed)
    for seed in range(1, 5):
        way, got = way_of(functools.partial(fast, *(given := arguments(seed))))
        assert way == "taped" and len(times) == seed, gtrees.explain(fast)
        assert_same(got, jax.value_and_grad(loss)(*given), 1e-3)
    assert fast.stats().compiles == 1


@pytest.mark.parametrize("make", [array, sample])
def test_a_lambda_written_afresh_over_a_new_batch_and_rate(make):
    def gradient(w, batch, rate):
        return gtrees.grad(lambda w: rate * (jnp.tanh(w) * batch["x"]).sum())(w)

    w, batches = jnp.zeros(3), [{"x": make(seed, 3)} for seed in range(12)]
    gradient(w, {"x": make(99, 3)}, 0.25)
    with Counts() as counts:
        got = [gradient(w, batch, rate + 0.5) for rate, batch in enumerate(batches)]
    for rate, batch in enumerate(batches):
        np.testing.assert_allclose(got[rate], (rate + 0.5) * np.asarray(batch["x"]), 1e-6)
    assert (counts.traces, counts.xla_compiles, counts.fallbacks, counts.launches) == (0, 0, 0, 12)


def test_a_global_that_keeps_changing_is_passed_in(monkeypatch):
    loss, arguments = plain()
    fast = gtrees.grad(loss)
    for seed in range(6):
        monkeypatch.setitem(globals(), "DECAY", 0.5**seed)
        monkeypatch.setitem(globals(), "MASK", sample(seed, 3))
        assert_same(fast(*arguments(seed)), jax.grad(loss)(*arguments(seed)), 1e-3)
    assert fast.stats().traces == 2 and "`MASK` changed" in str(gtrees.explain(fast))
