"""Changes what functions close over after their first calls, and then makes them compile late."""

import jax
import jax.numpy as jnp
import numpy as np
from witness import launching, until_plain

consume = jax.jit(lambda x: x + 1, donate_argnums=0)


def closing_over_arrays(body, *first):
    """Returns a jitted function that has been called once, and whose arrays have changed since."""
    table, weights = np.ones(4, np.float32), jnp.ones(4) * 2

    @jax.jit
    def f(x, *rest):
        return body(x * table * weights, *rest)

    jax.block_until_ready(f(np.ones(4), *first))
    table[:] = 5
    consume(weights).block_until_ready()
    return f


def log_if(y, logs):
    jax.lax.cond(logs, lambda: jax.debug.print("logged {}", y), lambda: None)
    return y


with launching("a rare callback"):
    f = closing_over_arrays(log_if, False)
    for logs in (False, True, False):
        y = f(np.ones(4), logs)
        jax.effects_barrier()
        print(y)

with launching("eviction"):
    table = np.ones(4, np.float32)
    f = jax.jit(lambda x: table * x.size)
    for size in (1, 2, 3, 4, 1, 2):
        print(f(np.ones(size)).block_until_ready())
        table += 1

with launching("turning plain"):
    f = closing_over_arrays(lambda y: [y + i for i in range(16)])
    total = jax.jit(sum).lower([np.ones(4, np.float32)] * 16).compile()
    print({float(total(f(np.ones(4)))[0]) for _ in until_plain()})

with launching("a full pool"):
    f = closing_over_arrays(lambda y: jnp.tile(y, 2048))
    held = [f(np.ones(4)) for _ in until_plain()]
    print({np.asarray(each)[0].item() for each in held})
