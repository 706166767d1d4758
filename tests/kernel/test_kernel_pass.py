"""Loops as one kernel, as a user of `gtrees.jit` sees them."""

import re
import sys
import threading

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import running
import standing_in
from checks import assert_replayed, assert_same, both, run_python, sample
from jax import lax

import gtrees
from gtrees._kernel import Unsupported, generator, kept, launch, nvrtc, region
from gtrees._plan import partition
from gtrees._plan.passes import kernels


@pytest.fixture(autouse=True)
def with_kernels(monkeypatch):
    gtrees.config.capture, gtrees.config.kernels = "always", "auto"
    if not running.ON_GPU:
        standing_in.stand_in(monkeypatch)


def agreed(fun, *calls, kernels=1, tolerance=1e-4, **options):
    """Makes each call twice, and returns what `explain` then says."""
    ours, theirs = both(fun, **options)
    for arguments in (*calls, *calls) if running.ON_GPU or len(calls) == 1 else calls:
        with jax.default_matmul_precision("highest"):
            assert_same(ours(*arguments), theirs(*arguments), tolerance)
    explanation = gtrees.explain(ours)
    assert len(explanation.kernels) == kernels, explanation
    assert ours.stats().fallbacks == 0 and ours.stats().captures >= 1, explanation
    return str(explanation)


def relax(x, trips=100):
    return lax.fori_loop(0, trips, lambda _, x: jnp.tanh(x[::-1]) + x / 2, x)


def test_a_loop_is_one_kernel_that_explain_shows():
    ours, theirs = both(relax)
    for trips in (0, 1, 50, 7):
        assert_same(ours(x := sample(trips, 40), trips), theirs(x, trips))
    assert_replayed(ours)
    explanation = gtrees.explain(ours)
    ((name, source),) = explanation.kernels.items()
    line = relax.__code__.co_firstlineno + 1
    told = (
        rf"`while` \(.*pass.py:{line}\) is one kernel, {name}: \d+ threads with \d+ bytes of shared"
    )
    assert re.search(told, str(explanation)) and f" {name}(" in source and "tanhf(" in source
    assert ("captured: 1 kernels in a chain" in str(explanation)) == running.ON_GPU


def test_the_setting_and_the_cost_model_decide():
    def short(x):
        return relax(x, 3)

    def large(x):
        return lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ x.T / 999 + x / 2), x)

    x = sample(0, 40)
    assert "expects no gain" in agreed(short, [x], kernels=0)
    assert "repeats nothing" in agreed(lambda x: relax(x, 1), [x], kernels=0)
    agreed(lambda x: lax.fori_loop(0, 1, lambda _, x: relax(x), x), [x])
    for size, reason in ((120, "expects no gain"), (256, "a large product")):
        assert reason in agreed(large, [sample(1, size, size)], kernels=0, tolerance=1e-2)
    gtrees.config.kernels = "always"
    agreed(short, [x])
    gtrees.config.kernels = "never"
    assert "one kernel" not in agreed(relax, [x], kernels=0)


def test_large_work_around_a_loop_stays_xlas():
    def function(x, w):
        start = jnp.tanh(x @ w).sum(0) / 99
        return jnp.outer(relax(start * 2) + 1, w[0] @ w.T).sum(), start

    calls = ([sample(seed, 300, 200), sample(9, 200, 20) / 9] for seed in range(2))
    assert ": 32 threads" in agreed(function, *calls, tolerance=1e-3)


def test_a_mean_over_the_batch_does_not_keep_the_members_together():
    def function(xs, counts):
        return jax.vmap(relax)(xs - xs.mean(0), counts).mean(0)

    assert "70 members of" in agreed(function, [sample(0, 70, 3), np.arange(70)])


def test_keys_weak_types_closures_and_donation():
    table = sample(0, 300, 2)

    def walk(key, x, count):
        def step(carry, row):
            key, x, scale = carry
            key, own = jax.random.split(key)
            return (key, x + scale * jax.random.normal(own, (2,)) * row, scale * 0.99), x[0]

        return lax.scan(step, (key, x, count), table)

    calls = ([jax.random.key(seed), sample(seed, 2), 0.5] for seed in range(2))
    agreed(walk, *calls, donate_argnums=1)


def test_64_bits_and_a_loop_whose_unused_counter_hides_in_a_call():
    @jax.custom_jvp
    def grow(x, limit):
        def trip(state):
            return state[0] + 1, jnp.where(state[1] < limit, state[1] * 1.01, state[1])

        return lax.while_loop(lambda state: (state[1] < limit).any(), trip, (0, x))

    grow.defjvp(lambda *_: 1 / 0)
    with jax.enable_x64(True):
        told = agreed(lambda x: grow(x, 3.0)[1], [np.linspace(0.1, 4, 5000)], tolerance=1e-12)
    assert "5,000 members of" in told


def test_gradients_have_a_kernel_for_each_loop():
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(w @ h + x),) * 2, xs[0], xs)[1].sum()

    w, xs = sample(0, 5, 5) / 3, sample(1, 99, 5)
    agreed(jax.grad(loss), [w, xs], kernels=2)
    gradient = gtrees.grad(loss)
    with jax.default_matmul_precision("highest"):
        assert_same(gradient(w, xs), jax.grad(loss)(w, xs), 1e-3)
    assert len(gtrees.explain(gradient).kernels) == 2


def test_an_unknown_operation_is_named_and_the_loop_inside_still_is_a_kernel():
    def function(x):
        inner = jax.jit(relax, static_argnums=1)
        return lax.fori_loop(0, 2, lambda _, x: lax.zeta(abs(inner(x, 99)) + 2, 1.0), x)

    assert "is not one kernel: `zeta` of float32" in agreed(function, [sample(0, 9)])


def test_a_fault_of_the_generator_leaves_the_loop_as_it_was(monkeypatch):
    monkeypatch.setattr(region, "batch_axes", lambda _: 1 / 0)
    assert "generating it failed: ZeroDivisionError" in agreed(relax, [sample(0, 9)], kernels=0)


def test_past_the_limit_of_attempts_loops_stay_as_they_are(monkeypatch):
    monkeypatch.setattr(kernels, "MOST_ATTEMPTS", 1)
    assert "too many loops" in agreed(lambda x: relax(relax(x), 99), [sample(0, 9)])


def test_a_function_with_an_fft_has_no_kernel():
    told = agreed(lambda x: relax(jnp.fft.fft(x).real), [sample(0, 8)], kernels=0)
    assert "as the function has an FFT" in told


def test_any_name_of_a_function_stays_text():
    def function(x):
        return relax(x)

    function.__name__ = function.__qualname__ = 'größe(){}\n#error "*/'
    ours = gtrees.jit(function)
    assert_same(ours(x := sample(0, 9)), jax.jit(relax)(x))
    ((name, source),) = gtrees.explain(ours).kernels.items()
    assert re.fullmatch(r"gtrees_gr_e_error_[0-9a-f]{6}", name) and "#error" not in source


def count_down(x):
    def trip(x):
        return eqx.error_if(x, x < 0, "Too far.") - 1

    return lax.while_loop(lambda x: (x != 0) & (x > -1000), trip, x)


def test_a_check_that_fails_in_one_member_raises_and_spoils_no_later_call():
    ours = gtrees.jit(jax.vmap(lambda x: count_down(x) + x))
    good, bad = np.float32([3, 0, 40, 9]), np.float32([3, 0, 4.5, 9])
    assert_same(ours(good), jnp.asarray(good))
    with pytest.raises(Exception, match="Too far"):
        jax.block_until_ready(ours(bad))
    assert_same(ours(good + 1), jnp.asarray(good + 1))
    assert "4 members of" in str(gtrees.explain(ours)) and ours.stats().fallbacks <= 1


def test_a_callback_that_does_not_raise_gives_its_own_result():
    def function(x):
        def trip(i, x):
            doubled = lambda: jax.pure_callback(lambda x: 2 * x, jax.typeof(x), x)  # noqa: E731
            return lax.cond(x[0] == 77, doubled, lambda: x + 1)

        return lax.fori_loop(0, 50, trip, x)

    ours, theirs = both(function)
    for start in (0, 70, 1):
        assert_same(ours(x := np.float32([start, 1])), theirs(x))
    assert len(gtrees.explain(ours).kernels) == 1 and ours.stats().fallbacks == 1


def test_diffrax_is_one_kernel_with_its_checks_and_raises_its_own_error():
    def solve(rate):
        term, control = diffrax.ODETerm(lambda t, y, _: rate * y), diffrax.PIDController(1e-4, 1e-4)
        options = {"stepsize_controller": control, "max_steps": 30}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, None, jnp.ones(2), **options).ys

    ours, theirs = both(lambda rates: jax.vmap(solve)(rates.ravel()).sum())
    assert_same(ours(rates := sample(0, 30, 40)), theirs(rates), 1e-3)
    assert "1,200 members of" in str(gtrees.explain(ours)) and ours.stats().fallbacks == 0
    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(ours(rates - 1e4))


@pytest.mark.gpu
def test_without_nvrtc_loops_run_as_graphs(monkeypatch):
    monkeypatch.setattr(nvrtc, "_load", lambda _: None)
    told = agreed(relax, [sample(0, 9), 50], kernels=0)
    assert "NVRTC is missing" in told and "1 loop on the GPU" in told


def test_a_kernel_is_compiled_while_xla_compiles_the_rest(monkeypatch):
    compiler, capture = launch._compiler, partition._capture_or_cut
    has_come_to_xla, waits = threading.Event(), []

    def late(*arguments):
        compile = compiler(*arguments)
        return lambda: waits.append(has_come_to_xla.wait(60)) or compile()

    monkeypatch.setattr(launch, "_compiler", late)
    monkeypatch.setattr(
        partition, "_capture_or_cut", lambda *x: has_come_to_xla.set() or capture(*x)
    )
    agreed(lambda x: relax(x, 71), [sample(0, 13)])
    assert waits == [True]


@pytest.mark.parametrize("stage", ["_compiler", "_load_code"])
def test_a_kernel_that_fails_late_leaves_its_loop_to_the_graph(monkeypatch, stage):
    working = getattr(launch, stage)

    def fail():
        raise Unsupported("it is too large", is_in_loop=True)

    def failing(*arguments):
        (source,) = (each for each in arguments if hasattr(each, "text"))
        if "sinf(" not in source.text.partition(f" {source.name}(")[2]:
            return working(*arguments)
        if stage == "_load_code":
            fail()
        working(*arguments)
        return fail

    def function(x):
        x = lax.zeta(abs(relax(x, 73)) + 2, 1.0)  # No kernel can hold this, so there are two.
        return lax.fori_loop(0, 73, lambda _, x: jnp.sin(x[::-1]) + x / 2, x)

    monkeypatch.setattr(launch, stage, failing)
    told = agreed(function, [sample(0, len(stage))], kernels=1)
    assert "is not one kernel: it is too large" in told
    monkeypatch.setattr(launch, stage, working)
    gtrees.reset()
    agreed(function, [sample(0, len(stage))], kernels=2)


def test_a_kernel_runs_in_a_graphs_loop_between_pieces_and_under_jax_jit():
    def function(x):
        x = lax.while_loop(lambda x: x[0] < 3, lambda x: x + lax.zeta(abs(relax(x)) + 2, 1.0), x)
        return relax(jnp.linalg.eigvalsh(jnp.outer(x, x) + jnp.eye(9)), 99)

    ours, theirs = both(function)
    for seed in range(3):
        assert_same(ours(x := sample(seed, 9)), theirs(x), 1e-3)
    assert len(gtrees.explain(ours).kernels) == 2 and ours.stats().replays > 0
    assert_same(jax.jit(ours)(x), theirs(x), 1e-3)


@pytest.mark.gpu
def test_the_profiler_names_a_kernel(tmp_path):
    ours = gtrees.jit(relax)
    ours(x := sample(0, 9))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready([ours(x) for _ in range(3)])
    (name,), (trace,) = gtrees.explain(ours).kernels, tmp_path.rglob("*.xplane.pb")
    assert name.encode() in trace.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of libraries")
def test_importing_gtrees_loads_no_nvrtc():
    run = run_python("import gtrees; print(open('/proc/self/maps').read())")
    assert "_ops" in run.stdout and "nvrtc" not in run.stdout


def test_a_refusal_is_kept_for_the_next_run_of_the_same_loop_alone(monkeypatch):
    def sorting(size):
        return lambda x: lax.fori_loop(0, 40, lambda _, x: x.at[:size].set(x[:size].sort()), x)

    told = agreed(sorting(300), [sample(0, 300)], kernels=0)
    gtrees.reset()
    read, calls = region.read, []
    monkeypatch.setattr(region, "read", lambda module: calls.append(module) or read(module))
    again = agreed(sorting(300), [sample(1, 300)], kernels=0)
    assert "sorts over" in told and "sorts over" in again and not calls
    agreed(sorting(4), [sample(2, 300)])


def test_a_source_is_kept_for_the_next_run_of_the_same_numbers_alone(monkeypatch):
    def drifting(offsets):
        return lambda x: lax.fori_loop(0, 100, lambda _, x: x[::-1] / 2 + offsets, x)

    offsets, x = np.linspace(0, 1, 40, dtype=np.float32), sample(0, 40)
    told = agreed(drifting(offsets), [x])
    gtrees.reset()
    generator._recent.clear()
    read, calls = region.read, []
    monkeypatch.setattr(region, "read", lambda module: calls.append(module) or read(module))
    again = agreed(drifting(offsets), [x])
    assert re.findall("is one kernel.*", again) == re.findall("is one kernel.*", told)
    assert not calls
    agreed(drifting(np.where(np.arange(40) == 20, 9, offsets)), [x])
    assert len(calls) == 1


def test_kernels_share_no_array_in_the_first_run_as_they_will_in_no_later_one():
    table = np.arange(3)
    modules = [region.lowered(jax.make_jaxpr(f)(1.0)) for f in (jnp.sin, jnp.cos)]
    for _ in range(2):
        first, second = (kept.made_of(each, (), lambda: table) for each in modules)
        assert first is not second and first.tolist() == second.tolist() == [0, 1, 2]
