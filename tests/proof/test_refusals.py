"""What the proof refuses, and what a function then sees and does on the tape."""

import contextlib
import functools
import io
import sys
import time
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_same
from transforming import way_of

import gtrees
from gtrees._proof import code, lists

COUNT, STATE = 0, types.SimpleNamespace(scale=2.0)


def reads_a_clock(x):
    return x * (time.time() > 0)  # It is this line.


def counts(x):
    global COUNT
    COUNT += 1  # It is this line.
    return x + 1


def assigns(x):
    STATE.scale = 2.0  # It is this line.
    return x + 1


def imports(x):
    import math  # It is this line.

    return x * math.cos(0)


def draws(x):
    return x * (np.random.default_rng().random() < 2)  # It is this line.


def compares(x, other=STATE):
    return x * (other is STATE)  # It is this line.


def through_a_helper(x):
    return reads_a_clock(x)


@pytest.mark.parametrize(
    ("fun", "words"),
    [
        (reads_a_clock, "can reach `time.time`"),
        (through_a_helper, "can reach `time.time`"),
        (counts, "assigns a global"),
        (assigns, "assigns an attribute"),
        (imports, "imports"),
        (draws, "can reach `np.random.default_rng`"),
        (compares, "compares identities"),
    ],
)
def test_explain_names_the_line(fun, words):
    fast = gtrees.grad(fun)
    assert [way_of(lambda: float(fast(3.0))) for _ in range(2)] == [("taped", 1)] * 2
    place, _, rest = str(gtrees.explain(fast)).partition(f"{__file__}:")[2].partition(" ")
    with open(__file__) as source:
        assert source.readlines()[int(place) - 1].endswith("# It is this line.\n")
    assert rest.startswith(words)


def test_an_attribute_that_is_not_listed():
    fast = gtrees.grad(lambda x, y: x * (y.unsafe_buffer_pointer() > 0))
    assert way_of(lambda: float(fast(3.0, jnp.ones(1)))) == ("taped", 1)
    assert "uses `.unsafe_buffer_pointer`" in str(gtrees.explain(fast))


def test_this_pythons_bytecode_for_plain_code_is_listed():
    def plain(a, *b, c=1, **d):
        first, *rest = [x for x in (*b, -a, +a, ~c) if x is not None and not x]
        table = {k: v for k, v in {"a": 1, "b": 2, **d}.items() if k in {"a", f"{a!r:>3}"}}
        while a < 3 or (c and a > 9):
            a += any(x > a for x in rest[1:]) + (lambda y=2: y + first)(**table)
        del table["a"]
        assert a, "text"
        return a if c is True else (yield a)

    assert code.read(plain.__code__).refusal is None


def test_a_write_leaves_no_trace_of_the_attempt():
    log, buffer = [], np.ones(2)

    def fun(x, seen):
        log.append(len(log))
        seen["calls"] += 1
        buffer[0] += 1
        return x * buffer[0]

    seen = {"calls": 0}
    assert [float(gtrees.grad(fun)(1.0, seen)) for _ in range(3)] == [2, 3, 4]
    assert (log, seen, gtrees.grad(fun).stats().fallbacks) == ([0, 1, 2], {"calls": 3}, 0)


def test_a_write_on_a_path_that_comes_late():
    log = []

    def fun(x):
        if x > 1:
            log.append(jnp.floor(x))
        return x * x

    ways = [way_of(functools.partial(gtrees.grad(fun), x))[0] for x in (0.5, 0.25, 2.5)]
    assert ways[:2] == ["proved"] * 2 and [float(each) for each in log] == [2]


def test_a_warning_comes_on_every_call():
    fast = gtrees.grad(lambda x: jnp.zeros((), "float64") + x)
    with warnings.catch_warnings(record=True, action="always") as heard:
        assert [float(fast(1.0)) for _ in range(3)] == [1] * 3
    assert len(heard) == 3


def test_an_error_is_jaxs_and_does_not_slow_later_calls():
    def fun(x):
        if x > 1:
            raise ValueError("too large")
        return x * x

    fast = gtrees.grad(fun)
    for _ in range(2):
        with pytest.raises(ValueError, match="too large") as error:
            fast(2.0)
        assert error.value.__context__ is None
        assert way_of(lambda: float(fast(0.5))) == ("proved", 1)


def test_a_tracer_prints_as_jaxs_does_also_once_it_is_stored():
    def printed(grad):
        kept = []

        def fun(x, shows):
            kept.append(y := x * 2)
            if shows:
                print(y, y.primal)
            return y

        with contextlib.redirect_stdout(io.StringIO()) as output:
            print(grad(fun)(1.0, True), grad(fun)(2.0, False), kept[1])
        return output.getvalue()

    assert printed(gtrees.grad) == printed(jax.grad)


def test_a_stored_tracer_is_refused_as_under_jax():
    kept = []
    gtrees.grad(lambda x: kept.append(2 * x) or x)(1.0)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        kept[0] + 1


def test_a_first_call_under_a_trace_function(monkeypatch):
    fast, results = gtrees.grad(lambda x: STATE.scale * x), []
    sys.settrace(lambda *_: results.append(float(fast(1.0))))
    try:
        (lambda: None)()
    finally:
        sys.settrace(None)
    monkeypatch.setattr(STATE, "scale", 3.0)
    assert (results, way_of(lambda: float(fast(1.0)))) == ([2], ("proved", 3))


def test_a_rule_that_changes_is_a_part_of_the_structure():
    slope = [1.0]

    @jax.custom_jvp
    def tilted(x):
        return x

    tilted.defjvp(lambda xs, ts: (xs[0], slope[0] * ts[0]))
    fast = gtrees.grad(lambda x: tilted(x) + 0 * time.time())
    for slope[0] in (2.0, 3.0, 2.0):
        assert way_of(lambda: float(fast(1.0))) == ("taped", slope[0])
    assert fast.stats().compiles == 2


def test_a_function_that_changes_what_its_backward_rule_reads():
    slope = [1.0]

    @jax.custom_vjp
    def steep(x):
        return x

    steep.defvjp(lambda x: (x, None), lambda _, g: (slope[0] * g,))

    def fun(x):
        y = steep(x)
        slope[0] += 1
        return y

    assert [float(gtrees.grad(fun)(1.0)) for _ in range(3)] == [2, 3, 4]


def test_a_closure_inside_a_shard_map():
    mesh = jax.make_mesh(
        (2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )

    def fun(w):
        time.time()
        y = 2 * w
        spread = jax.shard_map(
            lambda x: x * y.sum(), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")
        )
        return spread(jnp.ones(2) * w[0]).sum()

    assert_same(gtrees.grad(fun)(array(0, 2)), jax.grad(fun)(array(0, 2)))


@pytest.mark.parametrize("name", ["print", "open", "getattr", "id", "type", "input", "hash"])
def test_impure_builtins_are_not_listed(name):
    assert not lists.is_constant(getattr(sys.modules["builtins"], name))
