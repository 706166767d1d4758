"""Loops, branches and solvers run in one launch, with `jax.jit`'s results.

On a GPU these are CUDA's conditional nodes and captured library calls. A CPU runs XLA's own.
"""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from branching import line_of
from checks import assert_plain, assert_replayed, assert_same, both, fresh, pooled, sample
from control_flow import random_program
from jax import lax
from jax.scipy import linalg

import gtrees
from gtrees._compile import costs
from gtrees._plan import passes

ON_GPU = jax.default_backend() == "gpu"


@pytest.fixture(autouse=True)
def as_graphs():
    gtrees.config.kernels = "never"


ON_GPU_ONLY = [pytest.param(each, marks=pytest.mark.gpu) for each in ("as written", "as kernels")]


@pytest.fixture(params=["rewritten", *ON_GPU_ONLY])
def either_way(request, monkeypatch, as_graphs):
    """Without the rewrites every loop and branch is a node. That way also runs in check mode."""
    if request.param == "as written":
        monkeypatch.setattr(passes, "FOR_GRAPHS", ())
        monkeypatch.setattr(costs, "is_unrolled", lambda trips, size: False)
        monkeypatch.setattr(costs, "LANES_WORTH_IT", float("inf"))
        gtrees.config.check = True
    if request.param == "as kernels":
        gtrees.config.kernels = "always"


def assert_one_launch_a_call(fast):
    assert_replayed(fast)
    assert (fast.stats().captures, "pieces" in str(gtrees.explain(fast))) == (1, False)


def swapping(n, x):
    """It swaps two carries, and returns another twice."""

    def trip(i, carry):
        a, b, _, _ = carry
        return b, a + i, (c := a * x), c

    return lax.fori_loop(0, n, trip, (x, -x, x, jnp.ones(4)))


def halve(x):
    return lax.while_loop(lambda x: abs(x).max() > 0.3, lambda x: x / 2, x)


def nested(n, x):
    def trip(i, x):
        return lax.cond(x[i % 4] > 0, lambda: halve(x) - 1, lambda: x + i)

    return lax.fori_loop(0, n, trip, x)


def recurrence(x, length):
    def cell(hidden, i):
        hidden = lax.cond(i % 3 == 0, jnp.cos, lambda h: jnp.sin(h) + x, hidden / 2)
        return hidden, hidden.sum()

    return lax.scan(cell, x, jnp.arange(length))


def forever(x):
    return lax.while_loop(lambda x: x[0] != 12345.0, lambda x: x, x)


def counting_past_two(n, x):
    """XLA is told of two trips. These counters and their uses must not be cut to that."""

    def trip(carry):
        i, j, k, rows = carry
        row = jnp.where(i < 3, rows[j // 4], -x) + k
        return i + 1, j + 1, k + np.int16(1), rows.at[i].set(row)

    first = 0, np.int8(0), np.int16(0), jnp.tile(x, (12, 1))
    return lax.while_loop(lambda carry: carry[0] < n, trip, first)


def matrix_of(x):
    return jnp.outer(x, x) + jnp.eye(4)


PROGRAMS = {
    "swapped carries": swapping,
    "nested": nested,
    "under vmap": lambda n, x: jax.vmap(nested)(jnp.stack([n, 2, 0]), jnp.stack([x, -x, 2 * x])),
    "counters": counting_past_two,
    "a carry that is never read": lambda n, x: lax.fori_loop(0, n, lambda i, _: x * i, -x),
    "the same loop twice": lambda n, x: jnp.stack([jax.jit(halve)(x * n), jax.jit(halve)(x + 3)]),
    "a loop in a test": lambda n, x: lax.while_loop(
        lambda c: halve(c[1] * 0 + 1)[0] * c[0] < n, lambda c: (c[0] + 1, c[1] + x), (0, x)
    ),
    "loops in a short scan": lambda n, x: lax.scan(lambda c, y: (halve(c + y), c), x * n, x),
    "a long scan": lambda n, x: recurrence(x * n, 1000),
    "its gradient": lambda n, x: jax.grad(lambda x: recurrence(x * n, 600)[1].mean())(x),
    "an index out of range": lambda n, x: lax.switch(n - 2, [halve, jnp.sort, lambda x: x], x),
    "a branch that XLA finds to change nothing": lambda n, x: lax.switch(
        n - 1, [halve, lambda x: x, lambda x: x.at[0].set(x[-1])], x[None]
    ),
    "a NaN not taken": lambda n, x: lax.cond(n > 0, lambda: halve(x / n), lambda: x),
    "an endless loop not taken": lambda n, x: lax.cond(n > 99, forever, jnp.negative, x),
    "an endless loop that is not used": lambda n, x: jnp.where(False, forever(x), halve(x * n)),
    "a sampler": lambda n, x: jax.random.beta(jax.random.key(n), 1 + x * x, 0.5),
    "conjugate gradients": lambda n, x: jax.scipy.sparse.linalg.cg(
        lambda y: (matrix_of(x) * y).sum(1), x + n
    )[0],
    "a solver in a loop": lambda n, x: lax.fori_loop(
        0, n, lambda _, y: jnp.linalg.solve(matrix_of(y), x), x
    ),
    "an FFT in a loop": lambda n, x: lax.fori_loop(0, n, lambda _, y: jnp.fft.fft(y).real / 3, x),
    "an FFT in a branch": lambda n, x: lax.cond(
        n > 2, lambda: halve(jnp.fft.irfft(jnp.fft.rfft(x) * n)), lambda: x
    ),
    "FFTs of a prime length in a scan": lambda n, x: lax.scan(
        lambda y, _: (jnp.fft.ifft(jnp.fft.fft(y) * 0.99).real + 1, y[0]),
        jnp.resize(x * n, 1009),
        length=300,
    ),
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    fast, plain = both(PROGRAMS[name])
    inputs = [(n, sample(i, 4)) for i, n in enumerate([3, 0, 1, 9, 2, 0, 11, 4])]
    # Inputs from the pool, from JAX and from the host make it repoint.
    puts = [pooled, jnp.asarray, np.asarray] * 3
    results = [fast(n, put(x)) for (n, x), put in zip(inputs, puts, strict=False)]
    assert_same(results, [plain(*each) for each in inputs], 1e-3)
    assert_one_launch_a_call(fast)


@pytest.mark.gpu
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("seed", range(12))
def test_random_control_flow(seed):
    fast, plain = both(random_program(seed, None), donate_argnums=0 if seed % 2 else ())
    rng = random.Random(seed)
    for _ in range(12):
        values = [np.int32([rng.randrange(97) for _ in range(3)]) for _ in range(3)]
        assert_same(fast(fast(values)), plain(plain(values)))
    assert_one_launch_a_call(fast)


@pytest.mark.usefixtures("either_way")
@pytest.mark.always_captures
def test_a_large_donated_carry_is_updated_in_place():
    def fill(buffer, count):
        def trip(i, buffer):
            return lax.cond(i % 2 == 0, lambda b: b.at[i].add(i + 1), lambda b: b, buffer)

        return lax.fori_loop(0, count, trip, buffer)

    fast, buffer = gtrees.jit(fill, donate_argnums=0), pooled(np.zeros(2**22, np.int32))
    address = buffer.unsafe_buffer_pointer()
    for count in (3, 0, 6):
        buffer = fast(buffer, count)
    assert np.asarray(buffer)[:7].tolist() == [2, 0, 6, 0, 5, 0, 0]
    assert buffer.unsafe_buffer_pointer() == address
    assert_one_launch_a_call(fast)
    scratch = re.search(r"(\d+) bytes of scratch", str(gtrees.explain(fast)))
    # A kernel has its own copy of a carry, and is chosen for a large one only if it is forced.
    assert not ON_GPU or gtrees.config.kernels == "always" or int(scratch[1]) < buffer.nbytes


@pytest.mark.gpu
def test_a_scans_graph_does_not_grow_with_its_length():
    kernels = []
    for length in (2000, 200_000):
        fast, plain = both(lambda x, length=length: recurrence(x, length)[0])
        assert_same(
            [fast(sample(i, 4)) for i in (0, 1)], [plain(sample(i, 4)) for i in (0, 1)], 1e-3
        )
        kernels.append(int(re.search(r"(\d+) kernels", str(gtrees.explain(fast)))[1]))
    assert kernels[1] <= kernels[0] + 2 < 200


@pytest.mark.gpu
@pytest.mark.parametrize("is_folded", [False, True])
def test_a_loop_that_feeds_only_an_unused_carry_is_not_in_the_graph(is_folded):
    def fun(n, x):
        used, unused = lax.fori_loop(0, n, lambda i, c: (c[0] + i, halve(c[1] + 9)), (x, x))
        return jnp.where(True, used, unused) if is_folded else used

    fast, plain = both(fun)
    for n in (3, 0, 20, 1):
        assert_same(fast(n, sample(n, 4)), plain(n, sample(n, 4)))
    assert_one_launch_a_call(fast)
    assert "1 loop on the GPU" in str(gtrees.explain(fast))
    assert fast.stats().compiles == 1 + is_folded


@pytest.mark.gpu
def test_the_host_does_not_wait_for_a_loop():
    fast = gtrees.jit(lambda n: lax.fori_loop(0, n, lambda _, x: x * 3 + 1, np.uint32(0)))
    assert int(fast(2)) == 4
    result = fast(400_000)
    assert not result.is_ready()
    assert int(result) == (pow(3, 400_000, 2**33) - 1) // 2


@pytest.mark.gpu
def test_explain_draws_the_loops_and_branches_of_a_launch():
    fast = gtrees.jit(fresh(nested))
    fast(2, sample(0, 4))
    report = gtrees.explain(fast)
    assert "2 loops on the GPU" in str(report)
    assert f"`while` ({line_of(halve, 'while_loop')})" in str(report)
    assert f"`cond` ({line_of(nested, 'lax.cond')}), branch 1" in str(report)
    assert len(set(re.findall(r'-> (\w+) \[label="again"', report.to_dot()))) == 2


@pytest.mark.gpu
@pytest.mark.always_captures
def test_what_fails_to_be_captured_whole_is_cut_around_its_loops(monkeypatch):
    monkeypatch.setattr("gtrees._compile.cuda.regions.mark", lambda *_: None)
    fast, plain = both(swapping)
    assert_same([fast(n, sample(n, 4)) for n in (20, 0)], [plain(n, sample(n, 4)) for n in (20, 0)])
    assert "in pieces" in str(gtrees.explain(fast)) and fast.stats().fallbacks == 0


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 4])
def test_loops_that_run_plain_make_the_right_number_of_trips(seed, monkeypatch):
    """These two programs go wrong if XLA is allowed conditional nodes of its own."""
    monkeypatch.setattr(costs.Costs, "is_worth_capturing", lambda *_: False)
    (fast, plain), rng = both(random_program(seed, [])), random.Random(seed)
    for _ in range(3):
        values = [np.int32([rng.randrange(97) for _ in range(3)]) for _ in range(3)]
        assert_same(fast(values), plain(values))
    assert_plain(fast, "arithmetic outweighs")


# ---- Solvers


def positive(seed, *shape):
    root = sample(seed, *shape)
    return (root @ root.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])).astype(np.float32)


SOLVERS = {
    "Cholesky": jnp.linalg.cholesky,
    "triangular solve": lambda a: linalg.solve_triangular(a, a + 1),
    "LU": lambda a: lax.linalg.lu(a),
    "solve": lambda a: jnp.linalg.solve(a, a[..., :2] ** 2),
    "inverse": jnp.linalg.inv,
    "QR": jnp.linalg.qr,
    "determinant's gradient": jax.grad(lambda a: jnp.linalg.slogdet(a)[1].sum()),
    "FFT": lambda a: jnp.fft.irfft2(jnp.fft.rfft2(a) * 2),
    "FFT of a prime length": lambda a: jnp.fft.fft(a.ravel(), 8191) / 99,
    "two at once": lambda a: (jnp.linalg.cholesky(a), jnp.linalg.inv(2 * a), jnp.sin(a), -a),
}
SHAPES = [(8, 8), *(pytest.param(x, marks=pytest.mark.gpu) for x in [(64, 8, 8), (256, 256)])]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", SOLVERS)
def test_solver(name, shape, monkeypatch):
    monkeypatch.setattr(costs, "LANES_WORTH_IT", float("inf"))
    gtrees.config.check = True
    fast, plain = both(SOLVERS[name])
    inputs = [put(positive(i, *shape)) for i, put in enumerate([pooled, jnp.array, np.array] * 2)]
    assert_same(list(map(fast, inputs)), [plain(np.array(each)) for each in inputs], 5e-3)
    assert_one_launch_a_call(fast)


def test_functions_with_solvers_take_turns_among_jaxs_own():
    pairs = [both(SOLVERS[name]) for name in ("Cholesky", "inverse", "QR")]
    got, wanted = [], []
    for seed in range(20):
        for fast, plain in pairs:
            got.append(fast(matrix := positive(seed, 48, 48)))
            wanted.append(plain(matrix))
    assert_same(got, wanted, 1e-3)
    for fast, _ in pairs:
        assert_one_launch_a_call(fast)


def test_a_singular_matrix_gives_what_jax_gives_and_spoils_no_later_call():
    fast, plain = both(lambda a: (jnp.linalg.cholesky(a), jnp.linalg.solve(a, a[0] + a[1, 1])))
    for matrix in (positive(0, 8, 8), np.zeros((8, 8), np.float32), positive(1, 8, 8)):
        for ours, theirs in zip(fast(matrix), plain(matrix), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, equal_nan=True)
    assert_one_launch_a_call(fast)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "solver",
    [jnp.linalg.eigvalsh, jnp.linalg.svdvals, lambda a: jnp.fft.ifft(jnp.linalg.inv(a))],
)
@pytest.mark.always_captures
def test_what_cuda_cannot_capture_is_cut_around(solver):
    fast, plain = both(lambda a: halve(abs(solver(a + halve(a)))))
    inputs = [positive(seed, 8, 8) for seed in range(3)]
    assert_same(list(map(fast, inputs)), list(map(plain, inputs)), 1e-3)
    assert "in pieces" in str(gtrees.explain(fast)) and fast.stats().replays > 0
