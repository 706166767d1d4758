"""An operation gets hot by the time that it has cost, and compiles while JAX goes on."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same, is_pooled, pooled, run_python, sample
from counts import Counts
from heat import hot_at

from gtrees._compile import costs
from gtrees._eager import operation

COMPILED = "/jax/core/compile/backend_compile_duration"


def join_compiles():
    for thread in threading.enumerate():
        if thread.name.startswith("gtrees compiles"):
            thread.join()


def first_launch(call, most):
    """Returns the number of the first call that is a launch, if compiling took no time."""
    for number in range(1, most + 1):
        if is_pooled(call()):
            return number
        join_compiles()
    return None


def test_a_dear_operation_is_hot_after_the_fewest_calls():
    slow = operation.Operation(lambda x: time.sleep(0.006) or -x, jnp.negative, name="slow")
    x = jnp.asarray(sample(0, 3))
    assert first_launch(lambda: slow(x), 50) in range(22, 25)
    assert_same(slow(x), -sample(0, 3))


@pytest.mark.parametrize(
    ("few", "many", "hot_call"),
    [((5, 0), (30, 0), 5), ((5, 3600), (30, 0), 30), ((5, 3600), (30, 3600), None)],
)
def test_an_operation_is_hot_at_the_first_mark_that_it_passes(monkeypatch, few, many, hot_call):
    monkeypatch.setattr(costs, "hot_marks", lambda: (few, many))
    x = pooled(sample(0, 3))
    with hot_at(5):
        assert first_launch(lambda: x * 2, 300) == hot_call
        assert_same(x * 2, sample(0, 3) * 2)


@pytest.mark.parametrize(
    "line", [lambda x: x + x, lambda x: x.sum(axis=0), lambda x: x**2, lambda x: x.reshape(6)]
)
def test_an_axis_or_a_shape_does_not_start_the_count_again(line):
    x = pooled(sample(0, 2, 3))
    with hot_at(30):
        assert first_launch(lambda: line(x), 70) == 30


def test_jax_goes_on_while_a_thread_compiles():
    x, is_compiling, may_end = pooled(sample(0, 5)), threading.Event(), threading.Event()

    def hold_up(event, *_, **__):
        if event == COMPILED and threading.current_thread() is not threading.main_thread():
            is_compiling.set()
            may_end.wait(60)

    jax.monitoring.register_event_duration_secs_listener(hold_up)
    try:
        with hot_at(2, waits=False), Counts() as counts:
            early = [x * float(step) for step in range(2)]
            assert is_compiling.wait(60)
            early += [x * float(step) for step in range(2, 9)]
            may_end.set()
            join_compiles()
            late = x * 9.0
    finally:
        may_end.set()
        jax.monitoring.unregister_event_duration_listener(hold_up)
    assert not any(map(is_pooled, early)) and is_pooled(late) and counts.captures == 1
    assert_same([*early, late], [sample(0, 5) * np.float32(step) for step in range(10)])


ENDS_IN_MID_COMPILE = """
import os, signal, sys, threading, time
import jax, jax.numpy as jnp, gtrees
gtrees.install()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
is_compiling, interrupts = threading.Event(), []

def hold_up(event, *_, **__):
    if "backend_compile" in event and threading.current_thread().name.startswith("gtrees"):
        is_compiling.set()
        while threading.main_thread().is_alive():
            time.sleep(0.01)
        while interrupts and interrupts.pop():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

jax.monitoring.register_event_duration_secs_listener(hold_up)
arrays, results = [jnp.ones(size) for size in range(1, 5)], []

def work():
    while not is_compiling.is_set():
        results[:] = [-x for x in arrays]

# A thread inherits from its creator whether exit waits for it.
(worker := threading.Thread(target=work, daemon=True)).start()
worker.join()
print(sum(results[-1].tolist()), flush=True)
"""
INTERRUPT = "signal.raise_signal(signal.SIGINT)"


@pytest.mark.parametrize(
    ("ending", "statuses"),
    [
        ("sys.exit(3)", [3]),
        (INTERRUPT, [-2]),
        # Further interrupts come while exit waits for the compile.
        (f"interrupts += [True]; {INTERRUPT}", [-2, 130]),
        (f"interrupts += [True, True]; {INTERRUPT}", [-2, 130]),
    ],
)
def test_a_program_may_end_in_mid_compile(ending, statuses):
    finished = run_python(ENDS_IN_MID_COMPILE + ending)
    assert finished.returncode in statuses and finished.stdout == "-4.0\n", finished.stderr


SCRIPT = """
import sys, threading
import jax.numpy as jnp, gtrees
from gtrees._compile import costs
from gtrees._eager import operation
costs.HOT_SECONDS = float(sys.argv[-1])
operation.forget()
gtrees.install()
for _ in range(30):
    results = [-jnp.ones(size) for size in range(2, 3 + (costs.HOT_SECONDS > 0))]
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
print([(type(x) is gtrees.Array, x.tolist()[0]) for x in results])
"""


def test_what_was_hot_in_the_last_run_is_hot_sooner():
    runs = [run_python(SCRIPT.replace("sys.argv[-1]", seconds)) for seconds in ("0", "3600")]
    assert [each.stdout for each in runs] == ["[(True, -1.0)]\n", "[(True, -1.0), (False, -1.0)]\n"]
