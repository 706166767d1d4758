"""The operations of random programs.

Every array holds whole numbers below `MODULUS`, whatever its dtype. So no sum or product is ever
rounded, and two executables must give equal results in whichever order they compute.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

MODULUS = 13


def integers(x):
    return jnp.real(x).astype(jnp.int32)


def reduce_to(x, dtype):
    """Brings whole numbers back below the modulus, in the given dtype."""
    return lax.rem(integers(x), 2 if dtype == jnp.bool_ else MODULUS).astype(dtype)


def as_matrix(x):
    """Returns a real matrix with at least one element, which is what the operations take."""
    if x.size == 0:
        return jnp.ones((1, 1), jnp.int32)
    x = jnp.real(x) if jnp.iscomplexobj(x) else x
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def fit(x, shape):
    """Repeats or cuts the elements to fill a shape."""
    # jnp.resize concatenates copies, which takes XLA far longer to compile than a broadcast.
    size = math.prod(shape)
    flat = x.ravel() if x.size else jnp.ones(1, x.dtype)
    return lax.broadcast(flat, [math.ceil(size / flat.size)]).ravel()[:size].reshape(shape)


def checksum(start, arrays):
    """Returns a number that depends on `start` and on each element and its position."""
    parts = [integers(x).astype(jnp.uint32).ravel() for x in arrays]
    elements = jnp.concatenate([start[None], *parts])
    return (elements * (2 * lax.iota(jnp.uint32, elements.size) + 3)).sum()


def _rows(a, b, count):
    """Returns indices of rows of `a` that depend on the values in `b`."""
    return lax.rem(5 * fit(integers(b), (count,)), len(a))


def _matmul(a, b, dtype):
    right = fit(b, (a.shape[1], 8))
    return jnp.matmul(a.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)


def _scan(a, b):
    def step(carry, row):
        return lax.rem(3 * carry + row, MODULUS), carry

    return lax.scan(step, integers(a[0]), fit(integers(b), (3, a.shape[1])))[1]


def _while(a, b, trip=lambda i, x: x[::-1] * 2 + i):
    """Its trips vary from none to three."""
    count = lax.rem(integers(b[0, 0]), 4)
    return lax.fori_loop(0, count, lambda i, x: lax.rem(trip(i, x), MODULUS), integers(a))


def _switch(a, b):
    """A branch with a loop is never turned into a select. Some indices are out of range."""
    branches = [lambda x: _while(x, x), lambda x: x, lambda x: x.at[0].set(x[-1])]
    return lax.switch(lax.rem(integers(b[-1, -1]), 5) - 1, branches, integers(a))


def _members(a):
    return fit(integers(a), (4, 3))


def _batched_while(a, b):
    """A member steps while it is behind the mean, so one that has stopped may start again."""

    def catch_up(x, step):
        def is_behind(x):
            return 4 * (x[0] + 2) < lax.psum(x[0], "members")

        return lax.while_loop(is_behind, lambda x: x + 1 + lax.rem(step, 2), x)

    return jax.vmap(catch_up, axis_name="members")(_members(a), _members(b))


def _batched_collectives(a, b):
    """Each member makes its own number of trips, and reads from members that have stopped."""

    def member(x, y):
        def trip(i, x):
            largest = lax.pmax(x, "members")
            neighbour = lax.ppermute(x, "members", [(0, 1), (1, 2), (2, 3), (3, 0)])
            x = lax.cond(largest[0] > 9, lambda: x + neighbour, lambda: _while(x[None], y[None])[0])
            return lax.rem(x + i + lax.axis_index("members"), MODULUS)

        return lax.fori_loop(0, lax.rem(y[1], 4), trip, x)

    return jax.vmap(member, axis_name="members")(_members(a), _members(b))


def _unused_carry(a, b):
    """The inner loop feeds only a carry that no result depends on."""

    def trip(i, carry):
        return lax.rem(3 * carry[0] + i, MODULUS), _while(carry[1], carry[0])

    return lax.fori_loop(0, lax.rem(integers(b[0, 0]), 4), trip, (integers(a), integers(b)))[0]


def _long_scan(a, b):
    def step(carry, i):
        return lax.rem(3 * carry + i, MODULUS), carry[0]

    return lax.scan(step, integers(a[0, :32]), fit(integers(b), (1200,)))[1][::100]


def _unit_triangle(a):
    """Its inverse and its factors hold whole numbers too, which a solver gets nearly right."""
    return jnp.tril(fit(lax.rem(integers(a), 2), (4, 4)), -1).astype(jnp.float32) + jnp.eye(4)


def _whole(x):
    return abs(jnp.round(x))


def _cholesky(a, _):
    root = _unit_triangle(a)
    return _whole(jnp.linalg.cholesky((root[:, None] * root).sum(-1)))


def _solve(a, b):
    return _whole(jnp.linalg.solve(_unit_triangle(a), fit(b, (4, 2)).astype(jnp.float32)))


# Each takes two matrices of any shapes and dtypes.
OPERATIONS = {
    "add": lambda a, b: integers(a) + integers(fit(b, a.shape)) + 1,
    "multiply": lambda a, b: a.astype(jnp.float32) * (integers(b[0, 0]) + 1) + 2,
    "select": lambda a, b: jnp.where(integers(fit(b, a.shape)) > 5, a, a[::-1]),
    "transpose": lambda a, _: a.T,
    "slice": lambda a, _: a[len(a) // 2 :, ::2],
    "pad": lambda a, _: jnp.pad(a, ((1, 0), (0, 2))),
    "concatenate": lambda a, b: jnp.concatenate([a, fit(b, (2, a.shape[1])).astype(a.dtype)]),
    "roll": lambda a, b: jnp.roll(a, integers(b[0, 0]), axis=1),
    "gather": lambda a, b: a[_rows(a, b, 5)],
    "update a row": lambda a, b: lax.dynamic_update_index_in_dim(a, a[-1], _rows(a, b, 1)[0], 0),
    "scatter": lambda a, b: a.at[_rows(a, b, 1)[0]].set(a[-1]),
    "scatter and add": lambda a, b: integers(a).at[_rows(a, b, 4)].add(1),
    "barrier": lambda a, b: lax.optimization_barrier((a, b))[0],
    "sum": lambda a, b: integers(a) + integers(b).sum(),
    "sum of columns": lambda a, _: a.astype(jnp.float32).sum(0),
    "position of the largest": lambda a, _: a.argmax(1),
    "running sum": lambda a, _: integers(a[:4, :32]).cumsum(1),
    "sort": lambda a, _: jnp.sort(integers(a[:4, :32])),
    "matmul": lambda a, b: _matmul(a, b, jnp.float32),
    "matmul in bfloat16": lambda a, b: _matmul(a, b, jnp.bfloat16),
    "scan": _scan,
    "long scan": _long_scan,
    "while": _while,
    "switch": _switch,
    "branches in a loop": lambda a, b: _while(a, b, lambda i, x: _switch(x, x + i)),
    "batched while with a collective in its test": _batched_while,
    "collectives in a batched loop": _batched_collectives,
    "a loop for an unused carry": _unused_carry,
    "Cholesky": _cholesky,
    "solve": _solve,
    "solver in a loop": lambda a, b: _while(fit(a, (4, 2)), b, lambda i, x: integers(_solve(b, x))),
}
