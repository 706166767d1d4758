"""Times a training step written with Flax nnx, Equinox and Flax linen.

    python examples/benchmarks/modules.py [--models "MLP 4" CNN] [--libraries nnx]

`library` is the library's decorator, and `fastest` is its quickest documented way: the model is
split once and its state is donated to `jax.jit`. `gtrees` is the same step as `library` with the
decorator changed. `flat` is `gtrees.jit` of that step over a list of arrays, which is the floor.
Only `fastest` donates, and all four must reach the same loss.

The steps are compiled side by side, and then timed one at a time. That takes up to 21 processes of
about 1 GB each, so on a small machine give one model or one library.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState
from harness import figure, print_header, print_row

import gtrees
import gtrees.equinox
import gtrees.nnx

WIDTH, BLOCKS, HEADS, CHANNELS = 32, 12, 2, 8
INPUTS = {
    "MLP 4": (8, WIDTH),
    "MLP 32": (8, WIDTH),
    "CNN": (4, 8, 8, CHANNELS),
    "transformer": (2, 8, WIDTH),
}
ADAM = optax.adam(1e-3)
CONTENDERS = ("library", "fastest", "gtrees", "flat")
ROUND_SECONDS = 0.025

Loop = Callable[[int], jax.Array]
"""Takes that many steps, and returns the last loss once it is ready."""


class Contest(NamedTuple):
    """One model's step: under each decorator, and as a pure function of a pytree of arrays."""

    library: Loop
    ours: Loop
    pure: Callable[[Any, jax.Array], tuple[Any, jax.Array]]
    state: Any


def depth_of(model: str) -> int:
    return int(model.split()[1])


def copied(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.copy() if eqx.is_array(x) else x, tree)


def threading(step: Callable[..., Any], state: Any, x: jax.Array) -> Loop:
    def loop(steps: int) -> jax.Array:
        nonlocal state
        for _ in range(steps):
            state, loss = step(state, x)
        return loss.block_until_ready()

    return loop


# ---- Flax nnx


class NnxBlock(nnx.Module):
    """One layer of a transformer."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x))
        return x + self.down(jax.nn.relu(self.up(self.norms[1](x))))


def nnx_layers(model: str, rngs: nnx.Rngs) -> list[Any]:
    if model == "transformer":
        return [NnxBlock(rngs) for _ in range(BLOCKS)]
    if model == "CNN":
        return [
            layer
            for _ in range(2)
            for layer in (
                nnx.Conv(CHANNELS, CHANNELS, (3, 3), rngs=rngs),
                nnx.BatchNorm(CHANNELS, rngs=rngs),
                jax.nn.relu,
                nnx.Dropout(0.1, rngs=rngs),
            )
        ]
    linears = [nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(depth_of(model))]
    return [layer for linear in linears for layer in (linear, jnp.tanh)]


def with_nnx(name: str, x: jax.Array) -> Contest:
    def step(model: Any, optimizer: Any, metrics: Any, x: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        if metrics is not None:
            metrics.update(values=loss)
        return loss

    def in_place(decorated: Callable[..., Any]) -> Loop:
        own = nnx.clone(objects)

        def loop(steps: int) -> jax.Array:
            for _ in range(steps):
                loss = decorated(*own, x)
            return loss.block_until_ready()

        return loop

    def pure(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        own = nnx.merge(graph, state, copy=True)
        loss = step(*own, x)
        return nnx.state(own), loss

    model = nnx.Sequential(*nnx_layers(name, nnx.Rngs(0)))
    metrics = nnx.metrics.Average() if name == "CNN" else None
    objects = model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), metrics
    graph, state = nnx.split(objects)
    return Contest(in_place(nnx.jit(step)), in_place(gtrees.nnx.jit(step)), pure, state)


# ---- Equinox


class EquinoxBlock(eqx.Module):
    """One layer of a transformer."""

    norms: list[eqx.nn.LayerNorm]
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key: jax.Array) -> None:
        self.norms = [eqx.nn.LayerNorm(WIDTH) for _ in range(2)]
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, key=key)

    def __call__(self, x: jax.Array, *, key: Any = None) -> jax.Array:
        y = jax.vmap(self.norms[0])(x)
        x += self.attention(y, y, y)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


def equinox_model(model: str) -> Any:
    key = jax.random.key(0)
    if model == "transformer":
        return eqx.nn.Sequential([EquinoxBlock(each) for each in jax.random.split(key, BLOCKS)])
    if model == "CNN":
        return eqx.nn.Sequential(
            [
                layer
                for each in jax.random.split(key)
                for layer in (
                    eqx.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, key=each),
                    eqx.nn.BatchNorm(CHANNELS, "batch", mode="batch"),
                    eqx.nn.Lambda(jax.nn.relu),
                    eqx.nn.Dropout(0.1),
                )
            ]
        )
    return eqx.nn.MLP(WIDTH, WIDTH, WIDTH, depth_of(model) - 1, jnp.tanh, key=key)


def with_equinox(name: str, x: jax.Array) -> Contest:
    def loss_of(model: Any, extras: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        if extras is None:
            return (jax.vmap(model)(x) ** 2).mean(), None
        statistics, key, total = extras
        keys = jax.random.split(key, len(x) + 1)
        apply = jax.vmap(
            lambda x, key: model(x, statistics, key=key), out_axes=(0, None), axis_name="batch"
        )
        y, statistics = apply(x, keys[1:])
        loss = (y**2).mean()
        return loss, (statistics, keys[0], total + loss)

    def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        model, moments, extras = state
        (loss, extras), grads = eqx.filter_value_and_grad(loss_of, has_aux=True)(model, extras, x)
        updates, moments = ADAM.update(grads, moments)
        return (eqx.apply_updates(model, updates), moments, extras), loss

    def pure(arrays: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        state, loss = step(eqx.combine(arrays, rest), x)
        return eqx.filter(state, eqx.is_array), loss

    model, statistics = eqx.nn.make_with_state(equinox_model)(name)
    extras = (statistics, jax.random.key(1), jnp.zeros(())) if name == "CNN" else None
    state = model, ADAM.init(eqx.filter(model, eqx.is_inexact_array)), extras
    arrays, rest = eqx.partition(state, eqx.is_array)
    decorators = eqx.filter_jit, gtrees.equinox.filter_jit
    return Contest(*(threading(each(step), state, x) for each in decorators), pure, arrays)


# ---- Flax linen


class LinenModel(linen.Module):
    """Whichever of the models `kind` names."""

    kind: str

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.kind == "transformer":
            for _ in range(BLOCKS):
                x += linen.MultiHeadAttention(HEADS)(linen.LayerNorm()(x))
                x += linen.Dense(WIDTH)(jax.nn.relu(linen.Dense(2 * WIDTH)(linen.LayerNorm()(x))))
        elif self.kind == "CNN":
            for _ in range(2):
                x = linen.BatchNorm(use_running_average=False)(linen.Conv(CHANNELS, (3, 3))(x))
                x = linen.Dropout(0.1, deterministic=False)(jax.nn.relu(x))
        else:
            for _ in range(depth_of(self.kind)):
                x = jnp.tanh(linen.Dense(WIDTH)(x))
        return x


class LinenState(TrainState):
    """Also holds the batch statistics and the sum of the losses."""

    others: Any
    total: jax.Array


def with_linen(name: str, x: jax.Array) -> Contest:
    def step(state: LinenState, x: jax.Array) -> tuple[LinenState, jax.Array]:
        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            key = jax.random.fold_in(jax.random.key(1), state.step)
            variables = {"params": params, **state.others}
            y, others = state.apply_fn(variables, x, rngs=key, mutable=list(state.others))
            return (y**2).mean(), others

        (loss, others), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, others=others, total=state.total + loss), loss

    model = LinenModel(name)
    others = model.init(jax.random.key(0), x)
    params = others.pop("params")
    state = LinenState.create(
        apply_fn=model.apply, params=params, tx=ADAM, others=others, total=jnp.zeros(())
    ).replace(step=jnp.zeros((), jnp.int32))
    return Contest(*(threading(jit(step), state, x) for jit in (jax.jit, gtrees.jit)), step, state)


LIBRARIES = {"nnx": with_nnx, "Equinox": with_equinox, "linen": with_linen}


# ---- In each worker process

_loops: dict[str, Loop] = {}


def prepare(model: str, library: str, names: Iterable[str]) -> list[float]:
    """Compiles these contenders, and returns their losses after a few steps."""
    x = jax.random.normal(jax.random.key(2), INPUTS[model])
    contest = LIBRARIES[library](model, x)
    leaves, structure = jax.tree.flatten(contest.state)

    def flat(leaves: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        state, loss = contest.pure(structure.unflatten(leaves), x)
        return jax.tree.leaves(state), loss

    _loops.update(
        library=contest.library,
        fastest=threading(jax.jit(flat, donate_argnums=0), copied(leaves), x),
        gtrees=contest.ours,
        flat=threading(gtrees.jit(flat), leaves, x),
    )
    return [float(_loops[name](8)) for name in names]


def seconds_a_step(name: str, steps: int) -> float:
    _loops[name](1)  # The process has been asleep.
    start = time.perf_counter()
    _loops[name](steps)
    return (time.perf_counter() - start) / steps


# ---- In the main process


def groups_of(model: str) -> list[tuple[str, ...]]:
    """The contenders that share a process. The transformer takes by far the longest to compile."""
    return [(name,) for name in CONTENDERS] if model == "transformer" else [CONTENDERS]


def measure(workers: dict[str, Executor], rounds: int) -> dict[str, float]:
    """Median microseconds a step. The contenders take turns, so a busy machine slows all alike."""
    times = {name: [ROUND_SECONDS / 10] for name in workers}
    for _ in range(1 + rounds):
        for name, worker in workers.items():
            steps = max(3, int(ROUND_SECONDS / times[name][-1]))
            times[name].append(worker.submit(seconds_a_step, name, steps).result())
    return {name: 1e6 * statistics.median(each[-rounds:]) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share one GPU.
    start, spawn = time.perf_counter(), multiprocessing.get_context("spawn")
    rows = [(model, library) for model in options.models for library in options.libraries]
    workers: dict[tuple[str, str], dict[str, Executor]] = {row: {} for row in rows}
    jobs = {row: [] for row in rows}
    for row in rows:
        for names in groups_of(row[0]):
            worker = ProcessPoolExecutor(1, spawn)
            workers[row] |= dict.fromkeys(names, worker)
            jobs[row].append(worker.submit(prepare, *row, names))
    print_header(["Step", *CONTENDERS, "library / gtrees", "gtrees / flat"])
    losses = {row: [loss for job in jobs[row] for loss in job.result()] for row in rows}
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    for row in rows:
        times = measure(workers[row], options.rounds)
        ratios = times["library"] / times["gtrees"], times["gtrees"] / times["flat"]
        cells = [figure(times[name]) for name in CONTENDERS]
        print_row([", ".join(row), *cells, f"{ratios[0]:.1f}x", f"{ratios[1]:.2f}x"])
    for row, each in losses.items():
        np.testing.assert_allclose(each, each[0], rtol=1e-2, err_msg=f"The losses of {row} differ.")


if __name__ == "__main__":
    main()
