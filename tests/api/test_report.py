"""`gtrees.explain()` lists every function, and each of the user's lines that goes to JAX."""

import contextlib
import gc
import re
import sys
import time
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same, pooled, sample
from heat import hot_at

import gtrees
from gtrees._api.report import causes, functions, lines, summary, unrouted
from gtrees._base import internals
from gtrees._cache import times
from gtrees._compile import costs
from gtrees._eager.operation import Operation

needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")

NEGATIVE = Operation(jax.lax.neg)
SHAPE, FIRST = Operation(lambda x: x.shape), Operation(lambda x, _: x)


@pytest.fixture(autouse=True)
def fresh_records(monkeypatch):
    for name, value in vars(functions.Census()).items():
        monkeypatch.setattr(functions.census, name, value)
    monkeypatch.setattr(summary, "_MANY_CALLS", 3)
    lines.ledger.start_afresh(is_timing=False)
    with hot_at(4):
        yield
    gtrees.uninstall()


@contextlib.contextmanager
def timing():
    """Does what `--report` does, but for printing."""
    lines.ledger.start_afresh(is_timing=True)
    unrouted.watch_transformations(True)
    try:
        yield
    finally:
        unrouted.watch_transformations(False)
        lines.ledger.start_afresh(is_timing=False)


def report():
    return " ".join(str(gtrees.explain()).split())


def entry(source):
    """Returns what the report says of the line that has this text."""
    text = str(gtrees.explain())
    entries = re.findall(r"^ ?\d+\. .*(?:\n    .*)*", text, re.MULTILINE)
    found = [" ".join(each.split()) for each in entries if source in each.splitlines()[0]]
    assert len(found) == 1, text
    return found[0]


def test_nothing_has_run():
    assert "ran 0 of 0 calls" in report() and "No line was seen" in report()


def test_a_line_is_listed_until_it_is_hot():
    x = pooled(sample(0, 3))
    for step in range(6):
        y, line = x * 2.0, sys._getframe().f_lineno
        if step == 2:
            assert f"test_report.py:{line} " in entry("x * 2.0")
            assert re.search("mul: 3 calls(, 1 \\w+)? Cause: Not hot yet", entry("x * 2.0"))
    assert_same(y, sample(0, 3) * 2)
    assert "x * 2.0" not in report() and "took 3 calls in JAX" in report()


def test_the_unpacking_of_a_hot_split_is_not_listed():
    key = jax.random.key(0)
    gtrees.install()
    for step in range(8):
        keys = jax.random.split(key)
        key, _ = keys
        if step == 2:
            assert "iterate" in entry("= keys")
    assert "= keys" not in report() and "took 6 calls in JAX" in report()


@Operation
def differs_when_traced(x):
    return jax.lax.neg(x) if isinstance(x, jax.core.Tracer) else jax.lax.abs(x)


@Operation
def warns(x):
    warnings.warn("mind the gap", stacklevel=1)
    return x + 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, _: x[np.array([True, False, True])], "needs its arrays' values"),
        (lambda x, _: x[np.zeros(3, bool)], "needs its arrays' values"),
        (lambda x, _: differs_when_traced(x), "in another way under jit"),
        (lambda x, _: warns(x), "a warning: mind the gap"),
        (lambda x, _: SHAPE(x), "not arrays"),
        (lambda x, _: FIRST(x, range(2)), "argument of type range"),
        (lambda x, _: FIRST(x, [1] * 33), "more than 32 items"),
        (lambda x, _: x * 1e39, "overflows 32 bits"),
        (lambda x, n: FIRST(x, np.zeros(n)), "none gets hot. Few of them compile"),
        (lambda x, n: NEGATIVE(np.zeros((n, 77))), "the same operation again and again"),
        (lambda x, _: jax.debug_nans(True)(lambda: x + x)(), "debugging setting"),
    ],
)
def test_causes(call, cause):
    x = pooled(sample(0, 3))
    for step in range(7):
        call(x, step)
    assert re.search(f": 7 calls[^:]* Cause: .*{cause}.* Remedy: ", entry("lambda x, "))


def test_a_hot_operation_that_runs_plain():
    gtrees.install()
    x = jax.device_put(np.ones((300, 300), np.float32), jax.devices("cpu")[0])
    for _ in range(7):
        x[1:200]
    assert re.search("index: over 3 calls.*64 KiB.* uses its result", entry("x[1:200]"))
    with timing():
        for _ in range(7):
            x[1:201]
        assert re.search(r"index: \S+ m?s, 7 calls.* large arrays", entry("x[1:201]"))


def test_a_sharded_operand():
    gtrees.install()
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "i")
    x = jax.device_put(np.ones(4), jax.NamedSharding(mesh, jax.P("i")))
    for _ in range(5):
        jnp.negative(x)
    assert re.search("negative: 5 calls.* sharded", entry("jnp.negative(x)"))


def test_a_library_is_named_but_the_line_is_the_users():
    optax = pytest.importorskip("optax")
    gtrees.install()
    params = {"w": jnp.ones(3)}
    for _ in range(3):
        optax.incremental_update(params, params, 0.5)
    assert " in optax.incremental_update: " in entry("optax.incremental_update(params")


def test_conversions_when_not_installed():
    make, total = gtrees.jit(lambda x: x + 1), jnp.zeros(3)
    for _ in range(5):
        total += make(total)
        gtrees.to_jax(make(total))
    assert total.tolist() == [31] * 3
    assert re.search("5 arrays converted Cause: gtrees is not installed", entry("total +="))
    assert "to_jax" not in report()


def test_a_jit_from_before_install():
    early = jax.jit(lambda x: x * 3)
    gtrees.install()
    late = jax.jit(lambda x: x + 1)
    for _ in range(4):
        early(late(1.0))
    wanted = r"jax.jit\(<lambda>\): 1 compile in .*, 4 arrays converted .* before gtrees.install"
    assert re.search(wanted, entry("early(late"))
    assert str(gtrees.explain(late)).startswith("jax.jit(<lambda>)\n  calls 4, traces 1")
    with pytest.raises(TypeError, match=r"after gtrees\.install"):
        gtrees.explain(early)


def test_work_that_keeps_compiling_is_seen_without_timing():
    gtrees.install()
    xs = np.ones(3, np.float32)
    for _ in range(5):
        jax.lax.scan(lambda total, x: (jax.debug.callback(lambda: 0) or total, x), xs[0], xs)
    assert re.search(
        "scan: (5 compiles|.* cached compiles) in .* again and again", entry("lax.scan(")
    )


@needs_monitoring
def test_timing_counts_transformations_at_the_line_that_calls_them():
    def loss(x):
        return jnp.sin(x) * 2

    gtrees.install()
    with timing():
        with pytest.raises(TypeError):
            jax.grad(loss)("text")
        for step in range(5):
            got = jax.grad(loss)(0.0)
            jax.lax.cond(True, lambda n=step: jax.debug.callback(lambda: n), lambda: None)
            jax.jit(jax.vmap(jax.grad(loss))).eval_shape(np.ones(2))
        assert re.search(
            r"jax.grad: [\d.]+ m?s, 5 calls.* too few times.* nnx.jit", entry("got = ")
        )
        assert re.search(
            "5 calls, ([56] compiles|.* cached compiles) .* and again", entry("lax.cond")
        )
        assert "jnp.sin" not in report() and "eval_shape" not in report() and got == 2


def test_functions_with_their_causes_come_first():
    def healthy(x):
        return x + 1

    def noisy(x):
        jax.debug.callback(lambda _: None, x)

    def scaled(x, rate):
        return x * rate

    healthy, noisy = gtrees.jit(healthy), gtrees.jit(noisy)
    scaled = gtrees.jit(scaled, static_argnames="rate")
    for step in range(5):
        scaled(healthy(healthy(1.0)), step)
        noisy(1.0)
        gtrees.jit(lambda x, n=step: x + n)(1.0)
    text = report()
    assert "ran 20 of 25 calls" in text
    assert re.search(r"5 5 1 noisy, \S+:\d+ Cause: [^:]*: `debug_callback` .* Take the call", text)
    assert re.search(r"5 0 5 scaled, \S+ Cause: [^:]* rate changed from 3 to 4", text)
    assert re.search(r"5 0 5 <lambda>, \S+ Cause: It stands for 5 functions", text)
    assert re.search(r"10 0 1 healthy, \S+ No line", text)


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ([1.0, np.float32(1)], r"x changed from float32\[\] \(weak\) to .* Give weak values"),
        ([np.int32(1), np.float32(1)], r"x changed from int32.* the same dtype"),
        ([np.ones(2), np.ones(3)], r"x changed from float32\[2\].* None is needed for a few"),
    ],
)
def test_a_second_compile_has_its_cause(arguments, wanted):
    step = gtrees.jit(lambda x: x * 7)
    for each in arguments:
        step(each)
    assert re.search(rf"2 0 2 <lambda>, \S+ Cause: It compiled again, as {wanted}", report())
    assert "Warning" not in report()


def test_the_remedy_for_a_weak_type_works():
    step, x = gtrees.jit(lambda x: x * np.float32(7)), jnp.array(1.0)
    step(step(x.astype(x.dtype)))
    assert x.weak_type and "compiled again" not in report()


def test_jax_compiles_a_plain_function_again_for_a_committed_argument():
    step = gtrees.jit(lambda x: jax.debug.callback(lambda _: None, x))
    step(np.ones(2)), step(jax.device_put(np.ones(2), jax.devices()[0]))
    assert re.search("2 2 2 <lambda>.* again, as its arguments changed from uncommitted", report())


def test_a_routed_function_asks_about_the_last_run_without_an_error():
    gtrees.install()
    x = jnp.ones(3)
    for _ in range(6):
        jnp.negative(x)
    assert "raised an error" not in report()


def test_it_warns_of_changing_shapes():
    step = gtrees.jit(lambda x: x * 7)
    for size in range(1, 6):
        step(np.ones(size))
    assert re.search("Warning: changing shapes .*: <lambda>, .* again 4 times.* pad_?", report())


def test_the_parts_of_a_function_are_explained(monkeypatch):
    def noisy(x):
        y = jnp.sin(x)
        return jnp.cos(jax.pure_callback(np.negative, y, y))

    branchy = gtrees.jit(lambda x: x * 5 if x > 0 else x - 5)
    branchy(1.0), branchy(-1.0)
    assert re.search(r"several compiles: it is cut .* again, as \S+:\d+.* read a new", report())
    monkeypatch.setattr(gtrees.config, "capture", "always")
    gtrees.jit(noisy)(1.0)
    assert re.search("several compiles: it runs in pieces, as `pure_callback`.* Take the", report())


def test_set_up_is_ranked_by_its_time_and_paths_are_short(monkeypatch):
    monkeypatch.syspath_prepend("/some/site")
    x, fresh = pooled(sample(0, 3)), np.ones((3, 79))
    with timing():
        FIRST(x, range(1))
        code = compile("for _ in range(3): NEGATIVE(fresh)", "/some/site/lib/a.py", "exec")
        exec(code, globals(), locals())
        wanted = r"\d\. lib/a.py:1 neg: .* 3 calls, 1 compile Cause: Its time went to first calls"
        assert re.match(wanted, entry("a.py"))
        lines.ledger.add(key := next(iter(lines.ledger.entries)), lines.Amount(seconds=99))
        assert entry("FIRST(x").startswith(f"1. {key.place}")


def test_hot_lines_are_ranked_from_a_sample_while_timing():
    x = pooled(sample(0, 3))
    with timing():
        for _ in range(10_000):
            x * 2.0
            x + x
        for source in ("x * 2.0", "x + x"):
            found = re.search(r"about ([\d,]+) calls\W+Cause", entry(source))
            assert found and 7_000 < int(found[1].replace(",", "")) < 13_000, report()
        assert "Move the line into the jitted step" in report()
        assert lines.ledger.hot_calls._picked < 4000


def test_a_line_that_comes_back_to_compile_has_changing_shapes(monkeypatch):
    monkeypatch.setattr(summary, "_MANY_CALLS", 20)
    step = gtrees.jit(lambda x: x + 1)
    with timing():
        layers = [NEGATIVE(np.ones((size, 81))) for size in range(1, 7)]
        assert "Warning" not in report() and "Set-up needs no remedy" in report()
        for size in range(len(layers)):
            step(1.0)
            NEGATIVE(np.ones((size + 1, 83)))
        assert re.search("6 compiles Cause: A shape .* keeps changing", entry("83"))
        assert "Warning: changing shapes" in report()


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_mask_in_a_short_loop_of_one_line_has_changing_shapes(is_on_disk, monkeypatch):
    monkeypatch.setattr(summary, "_MANY_CALLS", 20)
    gtrees.install()
    jax.clear_caches()
    x, masks = jnp.arange(87.0), [np.arange(87) < count for count in range(71, 77)]
    with hot_at(100):
        for mask in masks * is_on_disk:
            x[mask]
        jax.clear_caches()
        with timing():
            sizes = [x[mask].size for mask in masks]
            compiles = "6 cached compiles" if is_on_disk else "6 compiles"
            assert re.search(f"{compiles} Cause: A shape .* keeps changing", entry("x[mask].size"))
            assert "Warning: changing shapes" in report() and sizes == [*range(71, 77)]


def test_a_transformation_that_was_just_taken_over_has_a_remedy(monkeypatch):
    monkeypatch.setattr(costs, "HOT_TRANSFORMATION_CALLS", 0)
    gtrees.install()
    for _ in range(4):
        y = jax.vmap(lambda row: row.sum())(sample(0, 3, 2))
    assert_same(y, sample(0, 3, 2).sum(1))
    assert re.search(r" 4 1 1 <lambda>.* often enough .* Remedy: .* wrap it in jax.jit", report())


def test_loads_are_not_compiles(monkeypatch):
    def load(x):
        times.add_load(time.perf_counter())
        unrouted.hear_duration(internals.COMPILE_EVENT, 0)
        return x

    monkeypatch.setattr(unrouted, "_key_for", lambda _: None)
    loading, x = Operation(lambda x, _: load(x)), np.ones(3)
    with timing(), hot_at(100):
        for _ in range(3):
            loading(x, range(1))
            loading(x, 0)
        assert "3 calls, 3 cached compiles Cause" in entry("range(1)")
        assert "x, 0" not in report() and "in 1 line that ran once or only loaded" in report()


def test_an_unrouted_line_that_ran_once_needs_no_remedy():
    gtrees.install()
    key = jax.random.key(0)
    with timing():
        jax.nn.initializers.lecun_normal()(key, (3, 85))
        assert "Set-up needs no remedy" in report() and "Remedy" not in report()


def test_a_list_that_is_joined_on_the_host_is_not_listed():
    gtrees.install()
    arrays = [np.float32(1)] * 40
    for _ in range(3):
        jnp.array(arrays)
        jnp.array([1.0] * 40)
    assert "(arrays)" not in report() and "more than 32 items" in entry("[1.0] * 40")


def test_an_operation_that_turned_plain_belongs_in_the_function_that_uses_it():
    cause = causes.of_plain("converting its results for JAX took longer")
    assert "the jitted function that uses its result" in cause.remedy


def test_only_timing_gives_times_and_ranks_by_them():
    x, slow = pooled(sample(0, 3)), Operation(lambda x, _: (time.sleep(0.02), x)[1], name="slow")
    with timing():
        for _ in range(3):
            slow(x, range(1))
        with hot_at(100):
            for _ in range(9):
                Operation(lambda x: x)(x)
        step = gtrees.jit(lambda x: x + 1)
        step(step(x))
        assert re.match(r"1\. .* slow: [\d.]+ m?s, 3 calls", entry("slow(x, "))
        row = functions.census.rows().popitem()[1]
        assert row.calls == 2 and row.seconds > 0 and row.compile_seconds > 0
        assert "running compiling" in report()
    assert "running" not in report()


def test_many_calls_are_sampled():
    x, same = pooled(sample(0, 3)), Operation(lambda x, _: x)
    for _ in range(30_000):
        same(x, range(1))
        same(x, range(2))
    for source in ("range(1)", "range(2)"):
        count = re.search(r"about ([\d,]+) calls", entry(source))[1]
        assert 24_000 < int(count.replace(",", "")) < 36_000
    assert lines.ledger.operations._picked < 4000


def test_it_is_bounded(monkeypatch):
    monkeypatch.setattr(lines, "_MAX_ENTRIES", 32)
    monkeypatch.setattr(functions, "_MAX_ROWS", 25)
    names = {"x": pooled(sample(0, 3)), "same": Operation(lambda x, _: x), "gtrees": gtrees}
    exec("for _ in range(3): same(x, range(1))\n" * 100, names)
    exec("gtrees.jit(abs)._planner.count_plain_call('why')\n" * 200, names)
    gc.collect()
    functions.census._sweep_at = 0
    gtrees.jit(jnp.sin)(1.0)
    assert len(lines.ledger.entries) <= 32 and len(functions.census._open) < 5
    assert len(functions.census._closed) == 26 and "of 201 calls" in report()
    assert len(str(gtrees.explain()).splitlines()) < 130 and "were dropped" in report()


def test_it_keeps_nothing_alive():
    def fun(x):
        return x + 1

    with timing():
        fast = gtrees.jit(fun)
        x = fast(sample(0, 3))
        x * 2.0, jnp.sin(x), jax.vmap(fun)(x)
        references = [weakref.ref(each) for each in (fun, fast, x)]
        held = gtrees.explain()
        del fun, fast, x
        gc.collect()
        gc.collect()
        assert [each() for each in references] == [None] * 3
        assert "fun, " in report() and "fun, " in str(held)


def test_users_text_stays_text():
    def fun(x):
        return x + 1

    fun.__name__ = 'a"]; b -> c\x1b[2J\n&lt;'
    names = {"x": gtrees.jit(fun)(1.0), "same": Operation(lambda x, _: x)}
    exec(compile("for _ in range(3): same(x, range(1))", 'p"\\\x1b.py', "exec"), names)
    assert 'a"]; b -> c?[2J?&lt;' in report() and 'p"\\?.py:1' in report()
    dot = gtrees.explain().to_dot()
    assert r"a\"]; b -> c?[2J?&amp;lt;" in dot and r"p\"\\?.py:1" in dot
    skeleton = re.sub(r'"(?:[^"\\\n]|\\.)*"', "TEXT", dot)
    assert skeleton.count("->") == 2 and not set(skeleton) & set('"\\')
