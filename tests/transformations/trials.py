"""Writes a random function, calls it under JAX and under gtrees, and compares all that happens."""

import collections
import contextlib
import functools
import io
import logging
import os
import pathlib
import random
import tempfile
import warnings
from typing import NamedTuple
from unittest import mock

import ingredients
import jax
import jax.numpy as jnp
import numpy as np
from transforming import taken_over_at, way_of

import gtrees
from gtrees._api.grad.transformed import forget_sites

CALLS = 9


class Trial(NamedTuple):
    """One function, with the source of each call and of what changes before it."""

    source: str
    call: str
    argument: str
    changes: list[str]
    is_installed: bool


def write(seed):
    rng = random.Random(seed)
    terms = rng.sample(ingredients.PURE, rng.choice([1, 1, 2]))
    terms += rng.sample(ingredients.IMPURE, rng.random() < 0.2)
    effects = rng.sample(ingredients.EFFECTS, rng.random() < 0.3)
    argument = rng.choice(
        ingredients.ARGUMENTS if rng.random() < 0.6 else ingredients.ARGUMENTS[:1]
    )
    total = " + ".join(f"({term.expression})" for term in terms)
    body = [*effects, argument.use, f"return ({total}).sum(), {rng.choice(ingredients.AUXILIARY)}"]
    source = [
        *(ingredients.PRELUDE, *(term.setup for term in terms)),
        "state, calls = {'fails': False}, 0",
        "state['key'] = jax.random.key(0)" if "'key'" in "".join(effects) else "",
        "def pair(w, a):",
        *(f"    {line}" for line in body),
        "def f(w, a):\n    return pair(w, a)[0]",
    ]
    changes = [*(term.change for term in terms), "state['fails'] = not state['fails']"]
    is_installed = rng.random() < 0.6
    return Trial(
        "\n".join(source),
        rng.choice(ingredients.INSTALLED if is_installed else ingredients.OWN),
        argument.value,
        [rng.choice(changes) if n > 2 and rng.random() < 0.45 else "" for n in range(CALLS)],
        is_installed,
    )


def describe(value):
    """Returns data that can be compared. A stored tracer is of no use, but it must be one."""
    if isinstance(value, jax.core.Tracer):
        return "a tracer", value.shape
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        data = jax.random.key_data(value) if is_key else value
        return str(jax.typeof(value)), jax.typeof(value).weak_type, np.array(data)
    if isinstance(value, np.ndarray):
        return "NumPy", value.copy()
    if isinstance(value, dict):
        return "dict", [(key, describe(each)) for key, each in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [describe(each) for each in value]
    if hasattr(value, "__dict__"):
        return describe(vars(value))
    return type(value).__name__, repr(value)


def agree(a, b):
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        is_alike = a.shape == b.shape and a.dtype == b.dtype
        return is_alike and np.allclose(a, b, rtol=2e-4, atol=2e-5, equal_nan=True)
    if isinstance(a, (list, tuple)) and type(a) is type(b):
        return len(a) == len(b) and all(map(agree, a, b))
    return type(a) is type(b) and a == b


def _without_numbers(text):
    """A printed tracer shows its value, which may differ in the last digit."""
    return "".join(each for each in text if not each.isdigit() and each not in " .")


@contextlib.contextmanager
def _world(trial, module):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.dict(os.environ))
        enter(np.printoptions())
        names = {
            "m": module,
            "file": pathlib.Path(enter(tempfile.TemporaryDirectory()), "number"),
            "patch": lambda *what: enter(mock.patch.object(*what)),
            "setting": lambda name, value: enter(getattr(jax, name)(value)),
            "kept": functools.cache(lambda transform, f, **options: transform(f, **options)),
            "pulled": lambda value, pullback: (value, pullback(jnp.ones_like(value))),
        }
        exec(trial.source, names)
        handler = logging.StreamHandler(names["text"])
        enter(mock.patch.object(logging.getLogger("random functions"), "handlers", [handler]))
        enter(mock.patch.object(logging.getLogger("random functions"), "propagate", False))
        yield names


def run(trial, seed, module):
    """Returns what each call has given and done, and the way that it has gone."""
    rng, outcomes, ways = np.random.default_rng(seed), [], []
    with _world(trial, module) as names:
        call = compile(trial.call, "<call>", "eval")
        for change in trial.changes:
            names["v"] = float(rng.uniform(0.5, 4))
            exec(change, names)
            names["w"] = jnp.asarray(rng.normal(size=3), jnp.float32)
            names["a"] = eval(trial.argument, names)
            with (
                warnings.catch_warnings(record=True, action="always") as heard,
                contextlib.redirect_stdout(io.StringIO()) as output,
            ):
                try:
                    way, result = way_of(lambda: jax.block_until_ready(eval(call, names)))
                except Exception as error:
                    way, result = "raised", type(error).__name__
                jax.effects_barrier()
            state = [names[name] for name in ("a", "seen", "state", "calls")]
            said = [names["text"].getvalue(), _without_numbers(output.getvalue())]
            outcomes.append(describe([result, state, said, [str(x.message) for x in heard]]))
            ways.append(way)
    return outcomes, ways


def compare(seed):
    """Returns the ways of gtrees' calls. Raises `AssertionError` at the first that differs."""
    trial = write(seed)
    wanted, _ = run(trial, seed, jax)
    forget_sites()
    with taken_over_at(seed % 2) if trial.is_installed else contextlib.nullcontext():
        got, ways = run(trial, seed, jax if trial.is_installed else gtrees)
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        source = trial.source.removeprefix(ingredients.PRELUDE)
        assert agree(ours, theirs), (
            f"Seed {seed}, call {index} ({ways[index]}) of {trial.call}, for a = {trial.argument}, "
            f"after {trial.changes[: index + 1]}:\n{source}\ngtrees: {ours}\nJAX:    {theirs}"
        )
    return ways


def count(seeds):
    """Compares a function for each seed, prints each mismatch, and returns the totals."""
    totals = collections.Counter(functions=len(seeds))
    for seed in seeds:
        try:
            ways = compare(seed)
        except AssertionError as error:
            print(error, end="\n\n", flush=True)
            totals["mismatches"] += 1
        else:
            totals.update(f"calls, {way}" for way in ways)
            totals["functions that were proved"] += "proved" in ways
    return totals
