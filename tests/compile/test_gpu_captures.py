"""What a capture must survive or refuse on a real GPU."""

import contextlib
import ctypes
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_plain, assert_replayed, assert_same, both, run_python, sample

import gtrees
from gtrees import _compile, _ops
from gtrees._compile import cuda
from gtrees._compile.cuda import fft_plans, frees, private, runs


def assert_script_passes(source, **environment):
    process = run_python(source, **environment)
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.gpu
@pytest.mark.parametrize("with_gradient", [False, True])
def test_cudnn_dropout_draws_the_masks_of_jax_jit(with_gradient):
    from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

    def attend(q):
        return dot_product_attention(q, q, q, scale=0.01, dropout_rate=0.5)

    fun = jax.grad(lambda q: attend(q).sum()) if with_gradient else attend
    fast, plain = both(fun)
    q = array(0, 1, 128, 2, 64, dtype=jnp.bfloat16)
    results = [fast(q) for _ in range(4)]
    assert_same(results, [plain(q) for _ in range(4)], tolerance=2e-2)
    assert len({np.asarray(each).tobytes() for each in results}) == 4
    assert_plain(fast, because="dropout mask")


@pytest.mark.gpu
def test_loop_that_xla_makes_is_not_unrolled_without_limit():
    size = 60_000
    with jax.enable_x64(True):
        fast = gtrees.jit(lambda x, i, y: x.at[i].set(y))
        y = np.arange(size) * 1j
        assert_same(fast(jnp.zeros(size, y.dtype), np.arange(size)[::-1], y), y[::-1])
    assert_plain(fast, because="too many to unroll")


def test_diagonal_is_replayed():
    fast = gtrees.jit(lambda m: m + jnp.diag(m))
    for seed in range(4):
        m = sample(seed, 8, 8)
        assert_same(fast(m), m + np.diag(m))
    assert_replayed(fast)


def test_donated_argument_that_is_returned_twice():
    """On a GPU, XLA compiles this with one buffer for both arguments."""
    fast = gtrees.jit(lambda x, y: (x, x, y.sum()), donate_argnums=(0, 1))
    for seed in range(4):
        x, y = sample(seed, 512), sample(seed + 9, 512)
        arguments = jnp.array(x), jnp.array(y)
        assert_same(fast(*arguments), (x, x, y.sum()), tolerance=1e-4)
        assert all(each.is_deleted() for each in arguments)
    assert_replayed(fast)


@pytest.mark.gpu
def test_deterministic_training_step_of_a_cnn_is_replayed():
    source = """
        import gtrees, jax, jax.numpy as jnp, numpy as np
        from jax import lax

        def loss(weights, x):
            for w in weights:
                numbers = ("NHWC", "HWIO", "NHWC")
                x = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers)
                x = lax.reduce_window(jnp.tanh(x), -jnp.inf, lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
            return (x * x).mean()

        def step(weights, x):
            return [w - g for w, g in zip(weights, jax.grad(loss)(weights, x))]

        gtrees.config.capture = "always"
        fast, plain, rng = gtrees.jit(step), jax.jit(step), np.random.default_rng(0)
        got = want = [0.1 * rng.standard_normal((3, 3, *io), "f4") for io in [(1, 32), (32, 64)]]
        for _ in range(5):
            x = jnp.array(rng.standard_normal((32, 28, 28, 1), "f4"))
            got, want = fast(got, x), plain(want, x)
        for a, b in zip(got, want):
            np.testing.assert_allclose(a, b, atol=1e-5)
        assert fast.stats().fallbacks == 0 < fast.stats().replays, gtrees.explain(fast)
    """
    assert_script_passes(source, XLA_FLAGS="--xla_gpu_deterministic_ops=true")


@pytest.mark.gpu
def test_another_thread_frees_arrays_during_captures():
    source = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import gtrees, jax, jax.numpy as jnp, numpy as np

        def drop_arrays():
            while not stop.is_set():
                x = jnp.zeros(1 << 24)
                for _ in range(10):
                    x = x + 1
                assert x[-1] == 10

        def count(x):
            return jax.lax.scan(lambda x, _: (x + 1, None), x, length=500)[0]

        stop = threading.Event()
        with ThreadPoolExecutor() as workers:
            dropping = workers.submit(drop_arrays)
            try:
                fast = gtrees.jit(count)
                for size in range(1, 7):
                    np.testing.assert_array_equal(fast(jnp.arange(size)), np.arange(size) + 500)
            finally:
                stop.set()
            dropping.result()
        assert (fast.stats().captures, fast.stats().fallbacks) == (6, 0), gtrees.explain(fast)
    """
    assert_script_passes(source, XLA_PYTHON_CLIENT_ALLOCATOR="platform")


@pytest.mark.gpu
def test_no_capture_starts_while_another_thread_compiles_between_captures():
    fast = gtrees.jit(lambda x: x - 3)
    results = []
    caller = threading.Thread(target=lambda: results.append(fast(np.ones(2, np.float32))))
    with _compile.between_captures():
        caller.start()
        caller.join(timeout=2)
        assert fast.stats().captures == 0
    caller.join()
    assert_same(results, [np.full(2, -2, np.float32)])
    assert fast.stats().captures == 1


def synchronizer():
    """Returns what synchronizes the GPU on any thread, as another library would."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    return lambda: driver.cuCtxSetCurrent(context) or driver.cuCtxSynchronize()


def solve(x):
    return jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(len(x)), x)


@pytest.mark.gpu
@pytest.mark.parametrize("fun", [lambda x: [jnp.cumsum(x + i) for i in range(8)], solve])
def test_another_thread_synchronizes_during_captures(fun):
    fast, plain = both(fun)
    inputs = [sample(size, size) for size in range(2, 8)]
    wanted, synchronize, statuses, stop = list(map(plain, inputs)), synchronizer(), [], []

    def keep_synchronizing():
        while not stop:
            statuses.append(synchronize())
            time.sleep(0.0005)

    with ThreadPoolExecutor() as threads:
        threads.submit(keep_synchronizing)
        try:
            assert_same(list(map(fast, inputs)), wanted, 1e-2)
        finally:
            stop.append(True)
    assert set(statuses) == {0}
    assert (fast.stats().captures, fast.stats().compiles, fast.stats().fallbacks) == (6, 6, 0)


@pytest.mark.gpu
def test_a_spoilt_capture_is_repeated_on_a_new_client_without_a_compile(monkeypatch):
    clients, run = [], runs.Runs._run

    def fail_once(self, views, armed):
        clients.append(self.private)
        if len(clients) == 1:
            armed.cancel()
        return run(self, views, armed)

    monkeypatch.setattr(runs.Runs, "_run", fail_once)
    fast, plain = both(lambda x: jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x + 1.25, x))
    for seed in range(4):
        assert_same(fast(sample(seed, 4)), plain(sample(seed, 4)))
    assert_replayed(fast)
    assert fast.stats().compiles == 1
    assert clients[0] is not clients[1] is private.beside(jax.devices()[0])


@pytest.mark.gpu
def test_threads_compile_and_capture_their_own_functions_at_once():
    def run(size):
        fast, plain = both(lambda x: jnp.tanh(jnp.dot(x, x, precision="highest")).sum(0))
        return fast, [(fast(x), plain, x) for x in (sample(i, size, size) for i in range(4))]

    with ThreadPoolExecutor(4) as threads:
        for fast, results in list(threads.map(run, range(30, 38))):
            for got, plain, x in results:
                assert_same(got, plain(x), 1e-3)
            assert_replayed(fast)
            assert fast.stats().compiles == 1


@pytest.fixture
def old_plugin(monkeypatch):
    monkeypatch.setattr(frees, "can_be_put_off", lambda: False)


@pytest.mark.usefixtures("old_plugin")
@pytest.mark.parametrize(
    ("fun", "has_pool", "is_safe"),
    [
        (jnp.sin, True, True),
        (jnp.sin, False, False),
        (solve, True, False),
        (jnp.fft.fft, True, False),
    ],
)
def test_an_old_plugin_captures_only_where_nothing_is_freed(fun, has_pool, is_safe, monkeypatch):
    monkeypatch.setattr(frees, "are_pooled", lambda device: has_pool)
    target = _compile.Target("f", jax.devices()[0], False, (), (), False)
    subgraph = _compile.Subgraph(target, jax.jit(fun).trace(sample(0, 4)).jaxpr)
    if is_safe:
        assert cuda.check(subgraph) == (1, 1)
    else:
        with pytest.raises(_compile.Uncapturable, match=r"plugin 0\.11\.2 or later"):
            cuda.check(subgraph)


@pytest.mark.gpu
@pytest.mark.always_captures
@pytest.mark.usefixtures("old_plugin")
def test_with_an_old_plugin_a_solver_runs_plain_between_captured_pieces():
    fast, plain = both(lambda x: jnp.sin(solve(jnp.cos(x))))
    for seed in range(3):
        assert_same(fast(sample(seed, 4)), plain(sample(seed, 4)), 1e-3)
    assert fast.stats().replays > 0 < fast.stats().fallbacks
    assert "plugin 0.11.2 or later" in str(gtrees.explain(fast))


@pytest.mark.gpu
@pytest.mark.parametrize("dispatches_on_a_thread", ["0", "1"])
def test_argument_that_fails_after_its_call_has_returned(dispatches_on_a_thread):
    source = """
        import os, time
        import gtrees, jax, jax.numpy as jnp, numpy as np

        def host(x):
            time.sleep(0.01)
            raise ValueError("no such row")

        def error_of(compute):
            try:
                np.asarray(compute())
            except Exception as error:
                assert "no such row" in str(error), error
                return True
            return False

        fail = jax.jit(lambda x: jax.pure_callback(host, x, x))
        copy = lambda x: jax.device_put(x, may_alias=False)
        double = gtrees.jit(lambda x: x * 2)
        branch = gtrees.jit(lambda x: x + 1 if x.sum() > 0 else x)
        good, errors = jnp.ones(3), 0
        for read in (lambda x: double(double(x)), branch, lambda x: branch(double(x))):
            read(good)
            for pass_on in (lambda x: x, jnp.sin, copy, lambda x: jnp.sin(copy(x))):
                for _ in range(5):
                    argument = pass_on(fail(good))
                    error = error_of(lambda: read(argument))
                    # JAX itself now and then loses an error that it has passed on.
                    assert error == error_of(lambda: argument)
                    errors += error
        assert errors >= 15
        assert double(good + 1).tolist() == [4, 4, 4]
        assert double.stats().fallbacks == branch.stats().fallbacks == 0
        os._exit(0)  # JAX would raise the callback's error again on its way out.
    """
    assert_script_passes(source, PJRT_GPU_ENABLE_ASYNC_DISPATCH=dispatches_on_a_thread)


@pytest.mark.gpu
def test_launch_does_not_wait_for_a_pending_argument():
    slow = jax.jit(lambda m: jax.lax.fori_loop(0, 300, lambda _, m: m @ m, m)[0, :3])
    double, identity = gtrees.jit(lambda x: x * 2), jnp.eye(4096)
    double(slow(identity)).block_until_ready()
    pending = slow(identity)
    result = double(pending)
    assert not pending.is_ready()
    assert result.tolist() == [2, 0, 0]
    assert_replayed(double)


READS_THROUGH_JAX = {
    "to_jax": lambda x: np.asarray(gtrees.to_jax(x)),
    "jnp.asarray": lambda x: np.asarray(jnp.asarray(x)),
    "device_put": lambda x: jax.device_put(x, jax.devices("cpu")[0]),
    "DLPack": lambda x: np.asarray(jnp.from_dlpack(x)),
    "jax.jit": jax.jit(lambda x: x),
}


@pytest.mark.gpu
@pytest.mark.parametrize("read", READS_THROUGH_JAX)
def test_jax_reads_a_result_only_once_it_is_computed(read):
    gtrees.config.kernels = "never"

    # The kernels must be tiny. Large ones fill the GPU, and a copy then waits for them by chance.
    @gtrees.jit
    def slow(x, k):
        return k + jnp.floor(jax.lax.fori_loop(0, 5000, lambda _, y: jnp.cos(y), x))

    got = [READS_THROUGH_JAX[read](slow(np.ones(2), float(k))).tolist() for k in range(8)]
    assert got == [[k, k] for k in range(8)]
    assert_replayed(slow)


@pytest.mark.gpu
def test_a_kernel_keeps_its_launch_attributes():
    """On recent GPUs, cuBLAS runs a product of this size in clusters of blocks."""
    fast, plain = both(jnp.dot, compiler_options={"xla_gpu_enable_triton_gemm": False})
    for seed in range(3):
        a = jnp.sign(array(seed, 2048, 2048, dtype=jnp.bfloat16))
        assert_same(fast(a, a.T), plain(a, a.T))
    assert_replayed(fast)


BUSY = """
import jax.numpy as jnp
x = jnp.eye(8192)
(x @ x).block_until_ready()
print(flush=True)
while True:
    (x @ x @ x @ x @ x @ x @ x @ x).block_until_ready()
"""
FIRST_FFT = """
import gtrees, jax, jax.numpy as jnp, numpy as np

x = np.float32([1, 2, 3, 4])
gtrees.jit(lambda x: jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(4), x))(x).block_until_ready()
fast = gtrees.jit(lambda n, x: jax.lax.fori_loop(0, n, lambda _, y: jnp.fft.fft(y).real, x))
for _ in range(2):
    np.testing.assert_allclose(fast(2, x), np.fft.fft(np.fft.fft(x).real).real, rtol=1e-5)
assert (fast.stats().captures, fast.stats().fallbacks) == (1, 0), gtrees.explain(fast)
"""


@pytest.mark.gpu
def test_a_first_fft_on_a_gpu_that_another_process_keeps_busy():
    """The streams' work then waits, and may run in any order. See fft_plans.py."""
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as busy:
        try:
            assert busy.stdout.readline() == b"\n"
            assert_script_passes(FIRST_FFT)
        finally:
            busy.kill()


def completes_copies():
    driver, flags = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint()
    assert driver.cuCtxGetFlags(ctypes.byref(flags)) == 0
    return bool(flags.value & 0x80)  # CU_CTX_SYNC_MEMOPS


@pytest.mark.gpu
@pytest.mark.always_captures
@pytest.mark.parametrize("has_fft", [False, True])
def test_copies_are_complete_only_in_the_first_call_of_a_plain_fft(has_fft, monkeypatch):
    def fun(a):
        a = jnp.cos(a + a.T) + 9 * np.eye(8, dtype=np.float32)
        return jnp.sin(abs(jnp.fft.ifft(jnp.linalg.inv(a)) if has_fft else jnp.linalg.eigvalsh(a)))

    seen, jit = [], _compile.Program._jit

    def watched(program, committed):
        function = jit(program, committed)

        def call(*inputs):
            seen.append(completes_copies())
            return function(*inputs)

        call.lower = function.lower
        return call

    monkeypatch.setattr(_compile.Program, "_jit", watched)
    fast, plain = both(fun)
    for seed in range(2):
        seen.clear()
        assert_same(fast(sample(seed, 8, 8)), plain(sample(seed, 8, 8)), 1e-3)
        assert seen and sum(seen) == (has_fft and seed == 0) and not completes_copies()
    assert "in pieces" in str(gtrees.explain(fast)) and fast.stats().replays > 0


@pytest.fixture(params=["stand-in", pytest.param("driver", marks=pytest.mark.gpu)])
def copies(request, monkeypatch):
    """A device, and a function that says whether its copies are complete."""
    device, settings = _compile.started(jax.devices()[0]), [False]
    if request.param == "driver":
        return device, completes_copies

    def set_complete_copies(_, is_on):
        settings.append(is_on)
        return settings[-2]

    stand_in = types.SimpleNamespace(set_complete_copies=set_complete_copies)
    monkeypatch.setattr(_ops, "cuda", stand_in)
    return device, lambda: settings[-1]


def test_the_next_guard_restores_copies_after_an_interrupted_one(copies, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    device, is_on = copies
    with (
        monkeypatch.context() as patch,
        pytest.raises(KeyboardInterrupt),
        fft_plans.complete_copies(device),
    ):
        patch.setattr(fft_plans.gate, "between_captures", interrupt)
    with fft_plans.complete_copies(device):
        assert is_on()
    assert not is_on()


def test_copies_stay_complete_until_the_last_guard_ends(copies):
    device, is_on = copies
    with contextlib.ExitStack() as earlier, pytest.raises(KeyError):
        earlier.enter_context(fft_plans.complete_copies(device))
        with fft_plans.complete_copies(device):
            earlier.close()
            assert is_on()
            raise KeyError
    assert not is_on()


@pytest.mark.gpu
@pytest.mark.always_captures
def test_a_rehearsal_puts_the_contexts_flags_back():
    fast, plain = both(jnp.fft.fft)
    assert_same(fast(sample(0, 8)), plain(sample(0, 8)), 1e-4)
    assert fast.stats().captures == 1 and not completes_copies()
