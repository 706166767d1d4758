"""The functions that `install` routes against JAX's own, cold and hot, bit for bit.

A share of them is taken, unless GTREES_TEST_SEEDS is set: then each seed takes them all.
"""

import inspect
import itertools
import pkgutil
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import pooled
from heat import SEEDS, hot_at, launches, outcome, share

import gtrees
from gtrees._eager import routes

FUNCTIONS = {
    f"{module}:{name}": function
    for module in routes._LEFT_TO_JAX
    for name, function in routes.functions_of(module).items()
}
MAKERS = {
    "matrix": lambda rng: jnp.asarray(rng.uniform(0.1, 2, (3, 3))),
    "vector": lambda rng: jnp.asarray(rng.uniform(0.1, 2, 3)),
    "integers": lambda rng: jnp.asarray(rng.integers(0, 3, 3)),
    "flags": lambda rng: jnp.asarray(rng.random(3) < 0.5),
    "NumPy": lambda rng: rng.uniform(0.1, 2, 3),
    "float": lambda rng: float(rng.uniform(0.1, 0.9)),
    "list": lambda rng: [jnp.asarray(rng.random(3)) for _ in range(2)],
    "key": lambda rng: jax.random.key(rng.integers(99)),
    "raw key": lambda rng: jax.random.PRNGKey(rng.integers(99)),
    "one": lambda rng: 1,
    "axis": lambda rng: 0,
    "axes": lambda rng: (0,),
    "shape": lambda rng: (3,),
    "formula": lambda rng: "ij,j",
    "dtype": lambda rng: jnp.float32,
}
# These have the same types, so a hot kind gets them, and JAX's Python may treat them differently.
ODD = {
    "matrix": lambda rng: jnp.asarray(rng.choice(ODD_FLOATS, (3, 3))),
    "vector": lambda rng: jnp.asarray(rng.choice(ODD_FLOATS, 3)),
    "integers": lambda rng: jnp.asarray(rng.integers(-9, 9, 3)),
    "NumPy": lambda rng: rng.choice(ODD_FLOATS, 3),
    "float": lambda rng: float(rng.choice(ODD_FLOATS)),
    "one": lambda rng: int(rng.choice([0, 2, 5])),
}
ODD_FLOATS = [0.0, -0.0, 1.0, -1.5, 2.0, 7.25]
ARRAYS = ["matrix", "vector", "integers", "NumPy", "float", "flags"]
BY_NAME = {
    "key": ["key", "raw key"],
    **dict.fromkeys(["axis", "dimension", "source", "destination", "axis1", "axis2"], ("axis",)),
    **dict.fromkeys(["axes", "dimensions", "broadcast_dimensions", "permutation"], ("axes",)),
    **dict.fromkeys(["shape", "new_sizes", "sizes", "slice_sizes", "newshape"], ("shape",)),
    **dict.fromkeys(["dtype", "new_dtype"], ("dtype",)),
    **dict.fromkeys(["arrays", "tup", "operands"], ("list",)),
}
BY_FUNCTION = {
    "clip": ("matrix", "float", "vector"),
    "einsum": ("formula", "matrix", "vector"),
    "reshape": ("vector", "shape"),
    "where": ("flags", "vector", "float"),
}
MAX_TRIES = 60
TrueArray = type(jnp.zeros(1))


def kinds_of_arguments(function, rng):
    """Returns the names of makers whose arguments JAX takes, or else the last that were tried."""
    if function.__name__ in BY_FUNCTION:
        return BY_FUNCTION[function.__name__]
    parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.KEYWORD_ONLY]
    order = [*rng.sample(ARRAYS, len(ARRAYS)), "one", "shape"]
    choices = [BY_NAME.get(p.name, order) for p in required[:5]]
    choices = [order] * function.nin if isinstance(function, jnp.ufunc) else choices
    tries = list(itertools.product(*choices))
    rng.shuffle(tries)
    for kinds in sorted(tries, key=lambda kinds: len(set(kinds)))[:MAX_TRIES]:
        args = [MAKERS[kind](np.random.default_rng(0)) for kind in kinds]
        if outcome(function, *args)[0] == "returned":
            break
    return kinds


def compare(path, rng):
    """Returns whether the last call was a launch."""
    kinds, values = kinds_of_arguments(FUNCTIONS[path], rng), np.random.default_rng(0)
    calls = [[MAKERS[kind](values) for kind in kinds] for _ in range(4)]
    calls[3:3] = [[(MAKERS | ODD)[kind](values) for kind in kinds] for _ in range(2)]
    wanted = [outcome(FUNCTIONS[path], *args) for args in calls]
    gtrees.install()
    try:
        routed = pkgutil.resolve_name(path)
        for args, theirs in zip(calls, wanted, strict=True):
            is_ours = rng.random() < 0.5
            args = [pooled(x) if is_ours and type(x) is TrueArray else x for x in args]
            got = outcome(routed, *args)
            # An error may print an argument's class.
            compared = slice(2 if got[0] == "raised" else None)
            assert got[compared] == theirs[compared], kinds
        return launches(routed, *args) > 0
    finally:
        gtrees.uninstall()


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_routed_functions(seed, x64):
    rng, hot, wrong = random.Random(f"{seed} {x64}"), {}, []
    with jax.enable_x64(x64), warnings.catch_warnings(action="ignore"):
        for path in share(rng, FUNCTIONS, 12):
            with hot_at(2):
                try:
                    hot[path] = compare(path, rng)
                except AssertionError as error:
                    wrong.append(f"{path}: {error}")
    print(f"{sum(hot.values())} of {len(hot)} were launches. Not:", [p for p in hot if not hot[p]])
    assert not wrong, "\n".join(wrong)
    assert sum(hot.values()) > len(hot) / 2
