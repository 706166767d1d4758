"""Callbacks that hold equal but different objects do not share a program."""

import collections
import dataclasses
import functools

import jax
import numpy as np
import pytest
from checks import assert_same

import gtrees

Setting = collections.namedtuple("Setting", "value")


@dataclasses.dataclass(frozen=True)
class Table:
    value: float = dataclasses.field(compare=False)


def describe(held, _):
    value = getattr(held, "value", held)
    return np.float32([value, np.signbit(value), np.asarray(value).itemsize])


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize(
    "pair",
    [np.float32([0.0, -0.0]), (Setting(np.int8(2)), Setting(2.0)), (Table(1.0), Table(2.0))],
    ids=["signed zeros", "named tuples", "a field that is not compared"],
)
@pytest.mark.always_captures
def test_callbacks_with_equal_arguments(pair, branches):
    callbacks = [functools.partial(describe, held) for held in pair]

    def fun(x, which):
        x = x * 3 if not branches or x > 0 else x
        return jax.pure_callback(callbacks[which], jax.ShapeDtypeStruct((3,), np.float32), x) + 1

    fast = gtrees.jit(fun, static_argnums=1)
    for which in (0, 1, 0, 1):
        assert_same(fast(1.0, which), describe(pair[which], None) + 1)
    assert fast.stats().replays > 0
