"""Random programs of nested `lax` control flow. Their values are whole numbers, and so exact."""

import random

import jax
import jax.numpy as jnp
from jax import lax


def random_program(seed, log):
    """Returns a function from three int32 arrays of three items to three more.

    Some have a callback in a branch, which adds to `log`, unless that is None.
    """
    return _block(random.Random(seed), log, depth=3, is_batched=False)


def _block(rng, log, depth, is_batched):
    makers = [_arithmetic, _shuffle]
    if depth > 0:
        makers += [_switch, _switch, _while, _while, _scan, _call]
    if depth > 0 and not is_batched:
        makers += [_batched] if log is None else [_batched, _rare_callback]
    if is_batched:
        makers += [_catch_up]

    def inner(batched=is_batched):
        return _block(rng, log, depth - 1, batched)

    statements = [rng.choice(makers)(rng, inner, log) for _ in range(rng.randint(1, 2))]
    statements.append(_arithmetic(rng, inner, log))

    def block(values):
        for statement in statements:
            values = list(statement(values))
        return values

    return block


def _arithmetic(rng, inner, log):
    a, b, c = rng.sample(range(3), 3)
    factor = rng.randrange(2, 50)
    return lambda v: [(v[a] * factor + v[b][::-1] + 1) % 97, v[c], v[b]]


def _shuffle(rng, inner, log):
    """It may swap two values, or give one twice."""
    order = rng.choices(range(3), k=3)
    return lambda v: [v[i] for i in order]


def _switch(rng, inner, log):
    branches, i = [inner() for _ in range(rng.randint(2, 3))], rng.randrange(3)
    # Some of the indices are out of range.
    return lambda v: lax.switch(v[i][0] % 5 - 1, branches, v)


def _while(rng, inner, log):
    body, i, most = inner(), rng.randrange(3), rng.choice([2, 4, 11])

    def test(carry):
        return (carry[0] > 0) & (carry[1][i][1] % 13 != 0)

    return lambda v: lax.while_loop(test, lambda c: (c[0] - 1, body(c[1])), (v[i][2] % most, v))[1]


def _scan(rng, inner, log):
    body, options = inner(), {"reverse": rng.random() < 0.5, "unroll": rng.randint(1, 2)}

    def scan(values):
        def trip(v, x):
            return body([v[0] + x, v[1], v[2]]), v[1][0]

        last, stacked = lax.scan(trip, values, values[2], **options)
        return last[0], last[1], (last[2] + stacked) % 97

    return scan


def _call(rng, inner, log):
    def with_a_rule(fun):
        custom = jax.custom_jvp(fun)
        custom.defjvp(lambda primals, tangents: (fun(*primals), tangents[0]))
        return custom

    return rng.choice([jax.jit, jax.checkpoint, with_a_rule])(inner())


def _batched(rng, inner, log):
    body = jax.vmap(inner(batched=True), axis_name="members")
    return lambda v: [x.sum(0) % 97 for x in body([jnp.stack([x, x[::-1] + 1]) for x in v])]


def _catch_up(rng, inner, log):
    """A member steps unless it leads. When the other overtakes it, it starts again."""
    i, stride = rng.randrange(3), rng.randrange(5, 30)

    def is_behind(x):
        lead = lax.pmax(x[0], "members")
        return (x[0] < lead) & (lead < 150)

    return lambda v: [lax.while_loop(is_behind, lambda x: x + stride, v[i]) % 97, v[1], v[2]]


def _rare_callback(rng, inner, log):
    other, i = inner(), rng.randrange(3)

    def call_back(v):
        jax.debug.callback(lambda x: log.append(x.tolist()), v[i], ordered=True)
        return [jax.pure_callback(lambda x: x // 2, jax.typeof(v[0]), v[0]), v[1], v[2]]

    return lambda v: lax.cond(v[i].sum() % 11 == 0, call_back, other, v)
