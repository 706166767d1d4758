"""Wrong arguments, callbacks, threads, Ctrl-C and exit: after each, the next call works."""

import concurrent.futures
import gc
import os
import signal
import sys
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    array,
    assert_plain,
    assert_replayed,
    assert_same,
    empty_pool,
    pooled,
    run_python,
    sample,
    usage,
)
from jax.experimental import io_callback

import gtrees
from gtrees import _compile


def deleted(x):
    x.delete()
    return x


def elsewhere():
    return [jax.device_put(sample(0, 3), device) for device in jax.devices("cpu")[:2]]


# Each changes some arguments, and gives the path and a word of the remedy.
WRONG = {
    "text": (lambda: {"batch": {"n": "two"}}, "batch['n']", "static"),
    "huge": (lambda: {"batch": {"n": 2**40}}, "batch['n']", "static"),
    "unhashable": (lambda: {"mode": [1]}, "mode", "tuple"),
    "deleted": (lambda: {"state": [array(0, 3), deleted(array(1, 3))]}, "state[1]", "Pass"),
    "donated": (lambda: {"state": [deleted(pooled(array(0, 3))), array(1, 3)]}, "state[0]", "Pass"),
    "twice": (lambda: {"state": 2 * [pooled(array(0, 3))]}, "state[1]", "Pass a copy"),
    "two devices": (lambda: {"state": elsewhere()}, "state[1]", "jax.device_put"),
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", WRONG)
def test_wrong_argument_is_named(name, is_warm):
    step = gtrees.jit(train_step, static_argnames="mode", donate_argnums=0)
    change, path, remedy = WRONG[name]
    good = {"state": pooled([sample(0, 3), sample(1, 3)]), "batch": {"n": 2}, "mode": ()}
    if is_warm:
        good["state"] = step(*good.values())
    with pytest.raises(Exception) as caught:
        jax.block_until_ready(step(*(good | change()).values()))
    for word in ("train_step", path, remedy):
        assert word in str(caught.value)
    fallbacks = step.stats().fallbacks
    assert_same(step(*good.values())[1], sample(1, 3) + (4 if is_warm else 2))
    assert step.stats().fallbacks == fallbacks


def train_step(state, batch, mode):
    return [each + batch["n"] + 0 * state[0] for each in state]


def test_functions_own_error_is_left_alone():
    def fail(x):
        raise ValueError("deleted by the donate button")

    with pytest.raises(ValueError) as caught:
        gtrees.jit(fail)(array(0, 3))
    assert caught.value.args == ("deleted by the donate button",)


def test_callbacks_and_prints_fire_once_a_call_and_in_order(capsys):
    events = []

    def noisy(x):
        jax.debug.callback(lambda x: events.append(("debug", int(x))), x, ordered=True)
        jax.debug.print("x={}", x, ordered=True)
        return io_callback(lambda x: events.append(("io", int(x))) or x, x, x + 1, ordered=True)

    fast, double, x = gtrees.jit(noisy), gtrees.jit(lambda x: 2 * x), jnp.int32(1)
    for _ in range(4):
        x = fast(double(x))
    jax.effects_barrier()
    assert int(x) == 31
    assert events == [each for n in (2, 6, 14, 30) for each in (("debug", n), ("io", n + 1))]
    assert capsys.readouterr().out.split() == ["x=2", "x=6", "x=14", "x=30"]
    assert_replayed(double)


def test_callback_that_raises():
    def host(x):
        if x[0] < 0:
            raise ValueError("negative")
        return np.asarray(x) + 1

    fast = gtrees.jit(lambda x: 2 * jax.pure_callback(host, x, x * 3))
    for first in (1.0, -1.0, 2.0, -1.0, 3.0):
        x = pooled(np.array([first, 5], np.float32))
        if first < 0:
            with pytest.raises(Exception, match="negative"):
                np.asarray(fast(x))
        else:
            assert fast(x).tolist() == [6 * first + 2, 32]
        assert x.tolist() == [first, 5]


def test_failed_result_of_jax_jit_raises_where_it_is_passed():
    def host(x):
        raise ValueError("no such row")

    double = gtrees.jit(lambda x: x * 2)
    double(array(0, 3))
    with pytest.raises(Exception, match="no such row"):
        np.asarray(double(jax.jit(lambda x: jax.pure_callback(host, x, x))(array(1, 3))))
    assert_same(double(array(2, 3)), sample(2, 3) * 2)
    assert (double.stats().replays, double.stats().fallbacks) == (1, 0)


def test_callback_calls_gtrees():
    inner = gtrees.jit(lambda x: x + 1)
    cpu = jax.devices("cpu")[0]

    def host(x):
        with jax.default_device(cpu):
            return np.asarray(inner(np.asarray(x)))

    host(np.zeros(3, np.float32))
    outer = gtrees.jit(lambda x: jax.pure_callback(host, x, x))
    for i in range(4):
        assert_same(outer(array(i, 3)), sample(i, 3) + 1)
    assert_replayed(inner)


def test_32_threads_call_one_cold_function():
    traces, barrier = [], threading.Barrier(32)
    step = gtrees.jit(lambda x, n: traces.append(n) or x + n, donate_argnums=0)

    def work(n):
        x, kept = jnp.zeros(8, jnp.int32), []
        barrier.wait()
        for _ in range(50):
            x = step(x, n)
            kept.append(int(np.asarray(x)[0]))
        return kept

    with concurrent.futures.ThreadPoolExecutor(32) as threads:
        results = list(threads.map(work, range(32)))
    assert results == [[n * i for i in range(1, 51)] for n in range(32)]
    assert (len(traces), step.stats().captures, step.stats().calls) == (1, 1, 1600)
    assert_replayed(step)


def test_one_thread_captures_and_resets_while_others_run():
    done, ordinary, fast = threading.Event(), jax.jit(lambda x: x + 1), gtrees.jit(lambda x: x + 1)

    def keep_calling(functions):
        x, count = jnp.zeros(64, jnp.int32), 0
        while not done.wait(0.0002) or count < 10:
            for function in functions:
                x, count = function(x), count + 1
        return x.tolist() == [count] * 64

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        others = [threads.submit(keep_calling, each) for each in ([ordinary], [fast, ordinary])]
        try:
            for size in range(2, 7):
                product, x = gtrees.jit(lambda x: x @ x), np.ones((size, size), np.float32)
                assert [float(product(x * i)[0, 0]) for i in range(3)] == [0, size, 4 * size]
                assert_replayed(product)
                if size == 4:
                    gtrees.reset()
        finally:
            done.set()
    assert all(each.result() for each in others)
    assert_replayed(fast)


@pytest.fixture
def ctrl_c():
    """A process that a shell started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("stage", ["jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile"])
def test_ctrl_c_during_the_first_call(ctrl_c, stage):
    def interrupt(event, duration, **_):
        if event == f"/jax/core/compile/{stage}_duration":
            signal.raise_signal(signal.SIGINT)

    step, x = gtrees.jit(lambda x: x + 1, donate_argnums=0), pooled(sample(0, 3))
    jax.monitoring.register_event_duration_secs_listener(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(x)
    finally:
        jax.monitoring.unregister_event_duration_listener(interrupt)
    # From another thread, which a lock left behind would stop.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        result = thread.submit(lambda: step(step(step(x)))).result(timeout=120)
    assert_same(result, sample(0, 3) + 3)
    assert_replayed(step)


def test_ctrl_c_during_replays(ctrl_c):
    step = gtrees.jit(lambda xs: [x + 1 for x in xs])
    state = step([jnp.int32(0), jnp.int32(0)])
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.003, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                state = step(state)
        count = int(state[0])
        assert [int(x) for x in step(state)] == [count + 1] * 2
    assert_replayed(step)


@pytest.mark.parametrize("has_run", [False, True])
def test_interrupted_call_never_leaves_its_result_in_a_donated_argument(has_run, monkeypatch):
    inline, interrupts = _compile.cpu._inline, []

    def interruptible_inline(*args):
        execute, make_ticket = inline(*args)

        def interruptible(*arguments):
            if not interrupts:
                return execute(*arguments)
            if has_run:
                execute(*arguments)
            raise interrupts.pop()

        return interruptible, make_ticket

    monkeypatch.setattr(_compile.cpu, "_inline", interruptible_inline)
    step = gtrees.jit(lambda x: x + 1, donate_argnums=0)
    with jax.default_device(jax.devices("cpu")[0]):
        x = step(np.int32(0))
        interrupts.append(KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            step(x)
        assert x.is_deleted() if has_run else int(x) == 1
        assert int(step(step(np.int32(5)))) == 7
    assert step.stats().fallbacks == 0


def test_exit_while_daemon_threads_call():
    finished = run_python("""
        import atexit, threading, time
        atexit.register(lambda: print(int(kept)))
        import gtrees, numpy as np

        step = gtrees.jit(lambda x: x + 1)
        kept = step(step(np.int32(0)))
        view = gtrees.to_jax(kept)

        def forever(x):
            while True:
                int(x := step(x))

        for _ in range(3):
            threading.Thread(target=forever, args=[kept], daemon=True).start()
        time.sleep(0.05)
    """)
    assert (finished.returncode, finished.stdout.strip()) == (0, "2"), finished.stderr


@pytest.mark.parametrize(
    ("platform", "version", "kind"), [("tpu", "libtpu", "TPU v5"), ("gpu", "rocm 60400", "MI300X")]
)
def test_other_accelerators_run_plain(platform, version, kind, monkeypatch):
    client = types.SimpleNamespace(platform_version=f"PJRT C API\n{version}")
    device = types.SimpleNamespace(platform=platform, client=client, device_kind=kind)
    pick = _compile.back_ends._back_end
    monkeypatch.setattr(_compile.back_ends, "_back_end", lambda _: pick(device))
    fast = gtrees.jit(lambda x: x + 1)
    assert_same(fast(fast(array(0, 3))), sample(0, 3) + 2)
    assert_plain(fast, because=f"no back end for {kind}")


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="needs Linux without a GPU"
)
def test_old_driver_gets_the_plain_path_and_one_warning(tmp_path):
    # A library with none of the driver's functions, and a CPU device that takes the CUDA back end.
    stub = tmp_path / "libcuda.so.1"
    stub.symlink_to(np._core._multiarray_umath.__file__)
    finished = run_python(
        """
        import gtrees
        gtrees._compile.back_ends._back_end = lambda device: gtrees._compile.cuda
        gtrees._compile.cuda.frees.can_be_put_off = lambda: True
        for f in gtrees.jit(lambda x: x + 1), gtrees.jit(lambda x: x * 3):
            print(float(f(f(1.0))), f.stats().fallbacks, "CUDA 12.4" in str(gtrees.explain(f)))
        """,
        JAX_PLATFORMS="cpu",
        LD_LIBRARY_PATH=f"{tmp_path}:{os.getenv('LD_LIBRARY_PATH', '')}",
        PYTHONWARNINGS="always::UserWarning",
    )
    assert finished.stdout.splitlines() == ["3.0 2 True", "9.0 2 True"], finished.stderr
    assert finished.stderr.count("update it to one for CUDA 12.4 or later. It runs plain") == 1


def test_persistent_compilation_cache(tmp_path):
    source = """
        import collections, gtrees, jax, numpy as np
        events = collections.Counter()
        step = gtrees.jit(lambda x: np.arange(3) + 2 * x, donate_argnums=0)
        jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))
        print(step(step(step(np.ones(3, np.int32)))).tolist(), step.stats().fallbacks)
        print(events["/jax/compilation_cache/cache_misses"] > 0)
        print(events["/jax/compilation_cache/cache_hits"] > 0)
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for missed, hit in [(True, False), (False, True)]:
        finished = run_python(source, **settings)
        assert finished.stdout == f"[8, 15, 22] 0\n{missed}\n{hit}\n", finished.stderr


def test_50_dropped_functions_leave_nothing_behind():
    empty_pool()
    before, references = usage(), []
    for n in range(50 if jax.default_backend() == "cpu" else 8):
        fast = gtrees.jit(lambda x, n=n: x + n)
        assert fast(fast(fast(np.zeros(1000, np.int32)))).tolist() == [3 * n] * 1000
        references.append(
            weakref.ref(fast._prepare((np.zeros(1000, np.int32),), {})[0].program.capture.launcher)
        )
    del fast
    gc.collect()
    assert not any(reference() for reference in references)
    assert usage().live_bytes == before.live_bytes
