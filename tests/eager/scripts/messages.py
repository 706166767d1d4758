"""Warns and logs while lines get hot, on two threads, and ends with an exception."""

import logging
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl import app
from witness import heating, launching


def warn_once_for_each_line():
    x, waves = jnp.ones(3), np.ones(3, np.complex64)
    for _ in heating():
        warnings.warn("once for this line", stacklevel=1)
        x = -x
        jnp.asarray(waves, jnp.float32)
        jnp.zeros(3, jnp.float64)
    with warnings.catch_warnings(record=True, action="always") as heard:
        jnp.asarray(waves, jnp.float32)
        jnp.zeros(3, jnp.float64)
    print([each.category.__name__ for each in heard])


def raise_a_warning_of_a_trace():
    row, table, raised = jnp.ones(2), jnp.ones((1, 2)), 0
    with jax.numpy_rank_promotion("warn"), warnings.catch_warnings(action="error"):
        for _ in heating():
            try:
                -row + table
            except UserWarning:
                raised += 1
    print("raised", raised)


def warn_on_another_thread():
    sent, has_ended = [], threading.Event()

    def complain():
        while not has_ended.is_set():
            sent.append(warnings.warn("a bad sample", stacklevel=1))
            jnp.square(np.float32(2))
            time.sleep(1e-4)

    with warnings.catch_warnings(record=True, action="always") as heard:
        thread = threading.Thread(target=complain, daemon=True)
        thread.start()
        for size in range(4, 8):
            for _ in heating():
                jnp.sort(np.ones(size, np.float32))
        has_ended.set()
        thread.join()
    print("lost", len(sent) - len(heard))


def log_traces():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage().partition(" for ")[0])
    logger = logging.getLogger("jax")
    logger.handlers[:], logger.propagate = [handler], False

    def double(tree):
        return jax.tree.map(lambda x: 2 * x, tree)

    with jax.log_compiles():
        jax.jit(double)(np.ones(3))
        jax.jit(double)([np.ones(1 << 15), *[np.ones(2)] * 20])
        print([each for each in lines if "tracing" in each])
        x = -jnp.ones(9)
        lines.clear()
        for _ in heating():
            x = -x
    print("logged for a line that JAX has compiled:", lines)


def main(_):
    logging.getLogger().handlers[0].setFormatter(logging.Formatter("%(name)s: %(message)s"))
    logging.info("absl shows this line")
    parts = warn_once_for_each_line, raise_a_warning_of_a_trace, warn_on_another_thread, log_traces
    for part in parts:
        with launching(part.__name__):
            part()
    raise LookupError("the last words")


app.run(main)
