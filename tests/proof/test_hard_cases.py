"""Programs in which a shortcut could miss a change, or compute otherwise than JAX does.

Each case takes `jax` or `gtrees`, and returns the outcomes of some calls.
"""

import abc
import collections
import dataclasses
import enum
import functools
import itertools
import operator
import random
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transforming import taken_over_at

import gtrees

eqx, flax, nn = map(pytest.importorskip, ["equinox", "flax", "flax.linen"])
CASES = []
W = jnp.array([1.0, 2.0])


def case(function):
    CASES.append(function)
    return function


def outcome(call):
    """Returns the kind, the dtype and the value of each leaf, or the type of the error."""
    try:
        leaves = jax.tree.leaves(call())
    except Exception as error:
        return type(error)
    return [
        (isinstance(x, jax.Array), np.asarray(x).dtype, np.asarray(x).ravel().tolist())
        for x in leaves
    ]


def repeat(call, change=None, n=4):
    outcomes = [outcome(call) for _ in range(n)]
    if change:
        change()
        outcomes += [outcome(call) for _ in range(2)]
    return outcomes


def with_value(api, fun, *args, change=None):
    return repeat(lambda: api.value_and_grad(fun)(W, *args), change)


def with_aux(api, fun, *args, n):
    return repeat(lambda: api.grad(fun, has_aux=True)(W, *args), n=n)


@case
def enum_classmethod(api):
    state = {"s": 1.0}

    class Phase(enum.Enum):
        A = 1

        @classmethod
        def weight(cls):
            return state["s"]

    return repeat(
        lambda: api.grad(lambda w: (w * Phase.weight()).sum())(W), lambda: state.update(s=5.0)
    )


@case
def enum_property(api):
    state = {"A": 1.0}

    class Task(enum.Enum):
        A = 1

        @property
        def weight(self):
            return state[self.name]

    lin = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    return repeat(
        lambda: api.grad(lambda w, task: (lin.weight @ w * task.weight).sum())(W, Task.A),
        lambda: state.update(A=5.0),
    )


@case
def abc_type(api):
    state = {"s": 1.0}

    class Base(abc.ABC):  # noqa: B024
        def __call__(self, w):
            return w.sum()

    C = type("C", (Base,), {"__call__": lambda self, w: (w * state["s"]).sum()})
    c = C()
    return repeat(lambda: api.grad(lambda w: c(w))(W), lambda: state.update(s=5.0))


@case
def class_getitem(api):
    class Reg:
        table = {"a": 1.0}  # noqa: RUF012

        def __class_getitem__(c, k):
            return c.table[k]

    return repeat(
        lambda: api.grad(lambda w: (w * Reg["a"]).sum())(W), lambda: Reg.table.update(a=5.0)
    )


@case
def keys_unpack(api):
    names = ["a"]

    class Cfg:
        def keys(self):
            return names

        def __getitem__(self, k):
            return 3.0

    c = Cfg()

    def f(w, a=1.0, b=1.0):
        return (w * a * b).sum()

    return repeat(lambda: api.grad(lambda w: f(w, **c))(W), lambda: names.append("b"))


@case
def np_mean_duck(api):
    history = [1.0]

    class Meter:
        def mean(self, **k):
            return sum(history) / len(history)

    c = Meter()
    return repeat(
        lambda: api.grad(lambda w: (w * np.mean(c)).sum())(W), lambda: history.append(9.0)
    )


@case
def eqx_converter(api):
    state = {"s": 1.0}

    class M(eqx.Module):
        a: jax.Array = eqx.field(converter=lambda a: a * state["s"])

    return repeat(lambda: api.grad(lambda w: M(w).a.sum())(W), lambda: state.update(s=5.0))


@case
def linen_patch_inner(api):
    cell = nn.GRUCell(2)
    p = cell.init(jax.random.key(0), W, W)
    old = nn.Dense.__call__

    def patch():
        nn.Dense.__call__ = lambda self, x: 2 * old(self, x)

    try:
        return repeat(lambda: api.grad(lambda w: cell.apply(p, w, w)[0].sum())(W), patch)
    finally:
        nn.Dense.__call__ = old


@case
def linen_unbox(api):
    state = {"s": 1.0}

    class Box(flax.struct.PyTreeNode, nn.meta.AxisMetadata):
        v: jax.Array

        def unbox(self):
            return self.v * state["s"]

        def replace_boxed(self, v):
            return Box(v)

        def add_axis(self, i, p):
            return self

        def remove_axis(self, i, p):
            return self

    d = nn.Dense(1, use_bias=False)
    p = {"params": {"kernel": Box(jnp.ones((2, 1)))}}
    return repeat(lambda: api.grad(lambda w: d.apply(p, w).sum())(W), lambda: state.update(s=5.0))


@case
def jit_attr(api):
    f = jax.jit(lambda x: x * x)
    f.eps = 1.0
    return repeat(
        lambda: api.grad(lambda w: (f(w) * f.eps).sum())(W), lambda: setattr(f, "eps", 5.0)
    )


@case
def frozen_eq(api):
    @dataclasses.dataclass(frozen=True)
    class C:
        layers: list

    a, b = C([1]), C([1])
    return repeat(
        lambda: api.grad(lambda w: (w * (1 if a == b else 5)).sum())(W), lambda: a.layers.append(2)
    )


@case
def alias_list(api):
    a = []
    b = a

    def f(w):
        a.append(2.0)
        r = (w * len(b)).sum()
        a.pop()
        return r

    return repeat(lambda: api.grad(f)(W))


@case
def errstate(api):
    def f(w):
        return (w * np.exp(-np.divide(1.0, 0.0))).sum()

    def c(mode):
        with np.errstate(all=mode):
            return outcome(lambda: api.grad(f)(W))

    return [c(x) for x in ["ignore"] * 4 + ["raise"]]


@case
def np_param_mutated(api):
    w0 = np.array([1.0, 2.0])

    def f(w):
        r = (w * w).sum()
        w0[:] += 1
        return r

    return repeat(lambda: api.grad(f)(w0))


@case
def installed_vmap_buf(api):
    w0 = np.array([1.0, 2.0])

    def f(w):
        r = w * w
        w0[:] += 1
        return r

    return repeat(lambda: api.vmap(f)(w0))


@case
def installed_body_twice(api):
    out = []
    for _ in range(5):
        state = {"s": 1}

        def body(c, _, state=state):
            return c * state["s"], None

        out.append(outcome(lambda: lax.scan(body, W, length=1)[0]))
        state["s"] = 3
        out.append(outcome(lambda: lax.scan(body, W, length=1)[0]))
    return out


@case
def reduce_cache(api):
    state = {"s": 1}

    def op(a, b):
        return a + b * state["s"]

    return repeat(
        lambda: api.grad(lambda w: (w * lax.reduce(W, 0.0, op, (0,))).sum())(W),
        lambda: state.update(s=5),
    )


@case
def late_register(api):
    class P:
        def __init__(s, a):
            s.a = a

    p = P((1, 2))
    return repeat(
        lambda: api.grad(lambda w: (w * len(jax.tree.leaves(p))).sum())(W),
        lambda: jax.tree_util.register_pytree_node(P, lambda p: (p.a, None), lambda _, c: P(c)),
    )


@case
def ms_timestamps(api):
    def f(w, ms):
        return (w * jnp.asarray(ms, jnp.float32) / 1e12).sum()

    return with_value(api, f, np.array([1_700_000_000_000, 1_700_000_001_000]))


@case
def linen_rnn_duck(api):
    state = {"s": 1.0}

    class Cell(nn.Module):
        def __call__(self, c, x):
            return c * x, c * x

        def initialize_carry(self, k, s):
            return jnp.ones((1, 2)) * state["s"]

        @property
        def num_feature_axes(self):
            return 1

    r = nn.RNN(Cell())
    return with_value(
        api, lambda w: r.apply({}, w[None, None]).sum(), change=lambda: state.update(s=5.0)
    )


@case
def initvar_default(api):
    state = [1.0]

    @dataclasses.dataclass
    class M:
        a: object
        k: dataclasses.InitVar[object] = lambda: state[0]

        def __post_init__(self, k):
            self.a = self.a * k()

    return with_value(api, lambda w: M(w).a.sum(), change=lambda: state.insert(0, 5.0))


@case
def patch_partialmethod(api):
    state = {"s": 1.0}
    old = eqx.nn.Linear.__call__
    eqx.nn.Linear.__call__ = functools.partialmethod(lambda s, x, k: old(s, x) * state[k], k="s")
    layer = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    try:
        return with_value(api, lambda w: layer(w).sum(), change=lambda: state.update(s=5.0))
    finally:
        eqx.nn.Linear.__call__ = old


@case
def enum_member_attr(api):
    class K(enum.Enum):
        A = 1

    K.A.eps = 1.0
    return with_value(api, lambda w: (w * K.A.eps).sum(), change=lambda: setattr(K.A, "eps", 5.0))


@case
def enum_missing(api):
    state = {"s": 1.0}

    class K(enum.Enum):
        A = 1
        B = 5

        @staticmethod
        def current():
            return K(int(state["s"]))

    return with_value(
        api, lambda w: (w * K.current().value).sum(), change=lambda: state.update(s=5.0)
    )


@case
def enum_wrapped_call(api):
    state = {"s": 1.0}

    class K(enum.Enum):
        A = 1

        @staticmethod
        def __call__(x):
            return x * state["s"]

    return with_value(api, lambda w: K.A(w).sum(), change=lambda: state.update(s=5.0))


@case
def type_eqx(api):
    state = {"s": 1.0}
    C = type("C", (eqx.Module,), {"__call__": lambda s, w: w * state["s"]})
    c = C()
    return with_value(api, lambda w: c(w).sum(), change=lambda: state.update(s=5.0))


@case
def shape_duck(api):
    state = {"s": 1.0}

    class B:
        @property
        def size(self):
            return int(state["s"])

    b = B()
    return with_value(api, lambda w: (w * np.size(b)).sum(), change=lambda: state.update(s=5.0))


@case
def aux_device_put(api):
    return with_aux(api, lambda w, x: (w.sum(), jax.device_put(x)), 1.5, n=5)


@case
def aux_stopgrad(api):
    return with_aux(
        api, lambda w, x: (w.sum(), lax.stop_gradient(x)), {"a": np.ones(2), "b": 1.0}, n=3
    )


@case
def tree_norm(api):
    return with_aux(api, lambda w, x: (w.sum(), jax.tree.map(np.mean, x)), {"a": np.ones(2)}, n=3)


@case
def rule_fwd_differs(api):
    @jax.custom_vjp
    def g(x):
        return x

    g.defvjp(lambda x: (x * 3, None), lambda _, c: (c,))

    def f(w):
        time.time()
        y = g(w)
        return (w * lax.stop_gradient(y)).sum()

    return with_value(api, f)


@case
def rule_jvp_primal_differs(api):
    @jax.custom_jvp
    def g(x):
        return x

    g.defjvp(lambda p, t: (p[0] + 3, t[0]))

    def f(w):
        time.time()
        y = g(w)
        return (w * 2).sum() if y[0] > 2 else w.sum()

    return with_value(api, f)


@case
def rule_fwd_noise(api):
    @jax.custom_vjp
    def g(x):
        return jnp.argmax(x), x

    g.defvjp(lambda x: ((jnp.argmin(x), x), None), lambda _, c: (c[1],))

    def f(w):
        time.time()
        i, y = g(w)
        return y[i]

    return with_value(api, f)


@case
def rule_float_proved(api):
    @jax.custom_vjp
    def g(x, t):
        return x

    g.defvjp(lambda x, t: (x, t), lambda t, c: (c * (1 - t) * 1e9, None))
    return with_value(api, lambda w, t: g(w, t).sum(), 1 - 1e-9)


@case
def rule_float_taped(api):
    @jax.custom_vjp
    def g(x, t):
        return x

    g.defvjp(lambda x, t: (x, t), lambda t, c: (c * (1 - t) * 1e9, None))

    def f(w):
        time.time()
        return g(w, 1 - 1e-9).sum()

    return with_value(api, f)


@case
def donate_batch(api):
    ema = jax.jit(lambda e, w: 0.9 * e + 0.1 * w, donate_argnums=0)
    state = {"e": jnp.zeros(2)}

    def f(w):
        r = ((w - state["e"]) ** 2).sum()
        state["e"] = ema(state["e"], lax.stop_gradient(w))
        return r

    return with_value(api, f)


@case
def installed_cond_float(api):
    return repeat(lambda: lax.cond(1e-60, lambda x: x, lambda x: x * 2, W), n=5)


@case
def installed_scan_closure(api):
    def c():
        ms = np.array([1_700_000_000_000, 2])
        return lax.scan(lambda c, _: (c * jnp.asarray(ms, float), None), W, length=1)[0]

    return repeat(c, n=5)


@case
def installed_jvp_id(api):
    return repeat(lambda: api.jvp(lambda x: x, (1.5,), (1.0,)), n=5)


@case
def value_id(api):
    return repeat(lambda: api.value_and_grad(lambda x: x)(1.5), n=5)


@case
def installed_hess(api):
    return repeat(lambda: api.hessian(lambda x, p: (x**p).sum())(W - 1, np.array(1)), n=3)


@case
def poly_second_derivative(api):
    def f(x, degrees):
        return sum(x**k for k in degrees)

    return repeat(lambda: api.grad(api.grad(f))(0.0, jnp.arange(4)), n=3)


@case
def rule_bool_arg(api):
    @jax.custom_vjp
    def g(x, flip):
        return x

    g.defvjp(lambda x, flip: (x, flip), lambda flip, c: (-c if flip is True else c, None))

    def f(w):
        time.time()
        return g(w, True).sum()

    return with_value(api, f)


@case
def rule_fwd_differs_proved(api):
    @jax.custom_vjp
    def g(x):
        return x

    g.defvjp(lambda x: (x * 3, None), lambda _, c: (c,))
    return with_value(api, lambda w: (w * lax.stop_gradient(g(w))).sum())


@case
def tree_map_operator(api):
    times = np.array([1.7e9, 1.7e9 + 1])
    return with_value(
        api, lambda w, a, b: (w * jax.tree.map(operator.sub, a, b)).sum(), times, times[::-1].copy()
    )


@case
def stop_gradient_float(api):
    return with_value(api, lambda w, x: (w * (lax.stop_gradient(x) - 1.7e9)).sum(), 1.7e9 + 1)


@case
def float64_to_int(api):
    return with_value(
        api, lambda w, x: (w * (jnp.asarray(x, jnp.int32) % 10)).sum(), np.array([1.7e9, 1.7e9 + 1])
    )


@case
def negative_power(api):
    return with_value(api, lambda w, p: (w * jnp.arange(1, 3) ** p).sum(), jnp.array(-1))


@case
def becomes_alias_argument(api):
    class Task:
        def __init__(self, x):
            self.x = x

    tasks = [Task(W), Task(W + 1)]

    def f(w, current):
        return sum((w * t.x).sum() for t in tasks if t != current)

    held_out = Task(W + 2)
    return [outcome(lambda t=t: api.grad(f)(W, t)) for t in [held_out] * 4 + tasks]


@case
def becomes_alias_frozen_layers(api):
    class Layer:
        def __init__(self, k):
            self.k = k

    old, layer = Layer(W), Layer(W + 1)
    frozen = [old]

    def f(w):
        y = w * layer.k
        return (lax.stop_gradient(y) if layer in frozen else y).sum()

    return with_value(api, f, change=lambda: frozen.__setitem__(0, layer))


@case
def becomes_alias_function(api):
    def make(k):
        return lambda x: x * k

    a, b = make(2), make(2)
    s = {"act": b}
    return with_value(
        api,
        lambda w: (s["act"](w) * (5 if s["act"] == a else 1)).sum(),
        change=lambda: s.update(act=a),
    )


@case
def list_becomes_alias(api):
    s = {"a": [], "b": []}

    def f(w):
        s["a"].append(1)
        r = (w * (1 + len(s["b"]))).sum()
        s["a"].pop()
        return r

    return with_value(api, f, change=lambda: s.update(b=s["a"]))


@case
def np_scratch_in_helper(api):
    mask = np.zeros(2, np.float32)

    def term(w):
        return (w * w * mask.copy()).sum()

    def f(w):
        total = 0.0
        for i in range(2):
            mask[:] = 0
            mask[i] = 1
            total = total + term(w)
        return total

    mask[1] = 1
    return with_value(api, f)


@case
def np_view_write_restore(api):
    full = np.ones(4, np.float32)
    head = full[:2]

    def f(w):
        full[0] = 0
        r = (w * head.copy()).sum()
        full[0] = 1
        return r

    return with_value(api, f)


@case
def taped_post_init_loosened(api):
    state = {"c": 5.0}

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class P:
        w: jax.Array

        def __post_init__(self):
            if isinstance(self.w, jax.Array):
                self.w = jnp.clip(self.w, -state["c"], state["c"])

    p = P(W)
    state["c"] = 1.5

    def f(p):
        time.time()
        return (p.w**2).sum()

    return repeat(lambda: api.value_and_grad(f)(p), lambda: state.update(c=5.0))


@case
def converter_also_named(api):
    stats = {"scale": jnp.ones(2)}

    def normalize(x):
        return x * stats["scale"]

    class Batch(eqx.Module):
        x: jax.Array = eqx.field(converter=normalize)

    return with_value(
        api,
        lambda w: (Batch(w).x + normalize(w)).sum(),
        change=lambda: stats.update(scale=5 * jnp.ones(2)),
    )


@case
def converter_partial(api):
    scale = np.ones(2, np.float32)

    class M(eqx.Module):
        x: jax.Array = eqx.field(converter=functools.partial(jnp.multiply, scale))

    return with_value(api, lambda w: M(w).x.sum(), change=lambda: scale.fill(5))


@case
def converter_random(api):
    rng = np.random.default_rng(0)

    class M(eqx.Module):
        order: np.ndarray = eqx.field(converter=rng.permutation)

    return with_value(api, lambda w: (w * M(9).order[:2]).sum())


@case
def classmethod_default_factory(api):
    rng = random.Random(0)

    class M(eqx.Module):
        w: jax.Array
        noise: float = eqx.field(default_factory=rng.random)

        @classmethod
        def of(cls, w):
            return cls(w)

    m = M(W)
    return with_value(api, lambda w: (w * m.of(w).noise).sum())


@case
def aux_static_list(api):
    class Out(flax.struct.PyTreeNode):
        y: jax.Array
        tags: list = flax.struct.field(pytree_node=False)

    def call():
        g, out = api.grad(lambda w: (w.sum(), Out(w, ["a"])), has_aux=True)(W)
        out.tags.append("seen")
        return g, len(out.tags)

    return repeat(call, n=6)


@case
def taped_aux_static_uncompared(api):
    @dataclasses.dataclass(frozen=True)
    class Info:
        name: str
        step: int = dataclasses.field(compare=False)

    class Out(flax.struct.PyTreeNode):
        y: jax.Array
        info: Info = flax.struct.field(pytree_node=False)

    steps = itertools.count()

    def call():
        g, out = api.grad(lambda w: (w.sum(), Out(w, Info("a", next(steps)))), has_aux=True)(W)
        return g, out.info.step

    return repeat(call, n=6)


@case
def shared_duck_shape(api):
    class Spec:
        def __init__(self):
            self.size = 2

    spec = Spec()

    class M:
        def __call__(self, w):
            return w.sum() / np.size(spec)

    m = M()
    return with_value(api, lambda w: m(w), change=lambda: setattr(spec, "size", 5))


@case
def frozen_eq_namespace(api):
    @dataclasses.dataclass(frozen=True)
    class C:
        opt: object

    a, b = C(types.SimpleNamespace(lr=1)), C(types.SimpleNamespace(lr=1))
    return with_value(
        api, lambda w: (w * (1 if a == b else 5)).sum(), change=lambda: setattr(a.opt, "lr", 2)
    )


@case
def abc_register(api):
    class Frozen(abc.ABC):  # noqa: B024
        pass

    class Layer:
        pass

    layer = Layer()
    return with_value(
        api,
        lambda w: (w * (0.0 if isinstance(layer, Frozen) else 1.0)).sum(),
        change=lambda: Frozen.register(Layer),
    )


@case
def patch_scope_rng(api):
    d, key, old = nn.Dropout(0.5, deterministic=False), jax.random.key(0), flax.core.Scope.make_rng

    def patch():
        flax.core.Scope.make_rng = lambda self, name="params": jax.random.key(3)

    try:
        return with_value(
            api, lambda w: d.apply({}, jnp.tile(w, 20), rngs={"dropout": key}).sum(), change=patch
        )
    finally:
        flax.core.Scope.make_rng = old


@case
def setup_helper(api):
    class Cfg:
        used = False

    cfg = Cfg()
    cfg.used = False

    def setup(c):
        c.used = True

    class M:
        def __init__(self, w):
            setup(cfg)
            self.w = w

    def call():
        cfg.used = False
        return api.grad(lambda w: M(w).w.sum())(W), cfg.used

    return repeat(call, n=6)


@case
def fresh_jit_over_a_buffer(api):
    offset = np.zeros(2, np.float32)

    def f(w):
        total = (jax.jit(lambda w: w + offset)(w) ** 2).sum()
        offset[:] += 1
        return total

    return with_value(api, f)


def over_buffer(api, wrap, shape, is_taped):
    """A kept function has closed over a NumPy array, which is then changed in place."""
    buf = np.ones(shape, np.float32)
    g = wrap(lambda w: w * w * buf)

    def taped(w):
        time.time()
        return g(w).sum()

    return with_value(api, taped if is_taped else lambda w: g(w).sum(), change=lambda: buf.fill(3))


def branched(one):
    return lambda w: lax.cond(True, one, one, w)


@case
def kept_cond_taped(api):
    return over_buffer(api, branched, (), True)


@case
def kept_checkpoint_proved(api):
    return over_buffer(api, jax.checkpoint, (), False)


@case
def descriptor_effect(api):
    log = []

    class Checked:
        def __set__(self, obj, value):
            log.append(1)

    class Layer:
        size = Checked()

        def __init__(self, w):
            self.size = 2
            self.w = w

    return repeat(lambda: (api.grad(lambda w: Layer(w).w.sum())(W), len(log)), n=6)


@case
def rule_np_mean_duck(api):
    class Meter:
        def __init__(self):
            self.seen = [1.0]

        def mean(self, **_):
            return sum(self.seen) / len(self.seen)

    meter = Meter()

    @jax.custom_vjp
    def g(x):
        return x

    g.defvjp(lambda x: (x, None), lambda _, c: (c / np.mean(meter),))
    return with_value(api, lambda w: g(w).sum(), change=lambda: meter.seen.append(9.0))


@case
def rule_setter(api):
    state = {"s": 1.0}

    class Scaled:
        w = None

        def __init__(self, w):
            self.raw = w

        def _set(self, w):
            self.w = w * state["s"]

        raw = property(None, _set)

    @jax.custom_vjp
    def g(x):
        return x

    g.defvjp(lambda x: (x, None), lambda _, c: (Scaled(c).w,))
    return with_value(api, lambda w: g(w).sum(), change=lambda: state.update(s=5.0))


@case
def positional_out(api):
    class Cfg:
        weights = np.array([3.0, -3.0], np.float32)

    def f(w):
        np.clip(Cfg.weights, 0, 1, Cfg.weights)
        return (w * Cfg.weights).sum()

    def call():
        Cfg.weights[:] = 3, -3
        return api.grad(f)(W), Cfg.weights.copy()

    return repeat(call, n=6)


@case
def dataclass_init_defaults(api):
    @dataclasses.dataclass
    class Cfg:
        scale: float = 1.0

    def change():
        Cfg.__init__.__defaults__ = (5.0,)

    return with_value(api, lambda w: (w * Cfg().scale).sum(), change=change)


@case
def taped_static_type(api):
    class M(eqx.Module):
        w: jax.Array
        k: object = eqx.field(static=True)

    s = [M(W, 1)]

    def change():
        s[0] = M(W, 1.0)

    def f(m):
        time.time()
        return m.w.sum()

    return repeat(lambda: api.grad(f)(s[0]).k, change)


@case
def underflow_raises(api):
    old = np.geterr()
    try:
        return with_value(
            api, lambda w: w.sum() + np.exp(-1000.0), change=lambda: np.seterr(all="raise")
        )
    finally:
        np.seterr(**old)


@case
def defvjp_inside(api):
    g = jax.custom_vjp(lambda x: x)

    def fwd(x):
        return x, None

    one, two = (lambda _, c: (c,)), (lambda _, c: (2 * c,))

    def f(w):
        g.defvjp(fwd, two)
        return g(w).sum()

    def call():
        g.defvjp(fwd, one)
        return api.grad(f)(W), g.bwd is two

    return repeat(call, n=6)


@case
def treedef_struct_uncompared(api):
    @dataclasses.dataclass(frozen=True)
    class Cfg:
        name: str
        scale: float = dataclasses.field(compare=False)

    @flax.struct.dataclass
    class M:
        w: jax.Array
        cfg: Cfg = flax.struct.field(pytree_node=False)

    def f(w, treedef):
        m = jax.tree.unflatten(treedef, [w])
        return (m.w * m.cfg.scale).sum()

    s = [jax.tree.structure(M(W, Cfg("a", 1.0)))]

    def change():
        s[0] = jax.tree.structure(M(W, Cfg("a", 5.0)))

    return repeat(lambda: api.grad(f)(W, s[0]), change)


@case
def treedef_with_equal_number(api):
    @functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["k"])
    @dataclasses.dataclass
    class M:
        w: jax.Array
        k: object

    def f(w, treedef):
        m = jax.tree.unflatten(treedef, [w])
        return (m.w * (10 if isinstance(m.k, int) else m.k)).sum()

    s = [jax.tree.structure(M(W, 1))]

    def change():
        s[0] = jax.tree.structure(M(W, 1.0))

    return repeat(lambda: api.grad(f)(W, s[0]), change)


@case
def rule_effect_in_setter(api):
    log = []

    class Box:
        def __init__(self, w):
            self.raw = w

        raw = property(None, lambda self, w: log.append(1))

    @jax.custom_vjp
    def g(x):
        return x

    def bwd(_, c):
        Box(c)
        return (c,)

    g.defvjp(lambda x: (x, None), bwd)
    return repeat(lambda: (api.grad(lambda w: g(w).sum())(W), len(log)), n=6)


@case
def taped_equal_key(api):
    def f(w):
        time.time()
        return w.sum(), {s[0]: w}

    s = [0]

    def change():
        s[0] = False

    return repeat(lambda: list(api.grad(f, has_aux=True)(W)[1]), change)


@case
def class_level_layers(api):
    nnx = pytest.importorskip("flax.nnx")

    class Net(nnx.Sequential):
        layers = [jnp.tanh]  # noqa: RUF012

        def __init__(self):
            pass

    net = Net()
    return repeat(lambda: api.grad(lambda w: net(w).sum())(W), lambda: Net.layers.append(jnp.exp))


@case
def class_level_layer(api):
    nnx = pytest.importorskip("flax.nnx")

    class Tied(nnx.Linear):
        kernel = nnx.Param(jnp.ones((2, 1)))

    net = Tied(2, 1, rngs=nnx.Rngs(0))
    del net.kernel
    return repeat(
        lambda: api.grad(lambda w: net(w).sum())(W),
        lambda: Tied.kernel.set_value(jnp.zeros((2, 1))),
    )


@case
def record_row_flag(api):
    table = np.zeros(8, [("seen", "?"), ("scale", "f4")])
    table["scale"] = 2
    rows = iter(table)

    def f(w, row):
        row["seen"] = True
        return (w * row["scale"]).sum()

    return repeat(lambda: (api.grad(f)(W, next(rows)), table["seen"].copy()), n=6)


@case
def frozen_with_counter(api):
    @dataclasses.dataclass(frozen=True)
    class Stage:
        tasks: object

    now, first = Stage(collections.defaultdict(int)), Stage(collections.defaultdict(int))
    return repeat(
        lambda: api.grad(lambda w: w.sum() * (2 if now == first else 5))(W),
        lambda: now.tasks.update(x=2),
    )


@case
def frozen_with_namedtuple(api):
    T = collections.namedtuple("T", "sizes")

    @dataclasses.dataclass(frozen=True)
    class Stage:
        opts: object

    now, first = Stage(T([1])), Stage(T([1]))
    return repeat(
        lambda: api.grad(lambda w: w.sum() * (2 if now == first else 5))(W),
        lambda: now.opts.sizes.append(2),
    )


@case
def enum_private_attr(api):
    class E(enum.Enum):
        A = 1

    E.A._weight = 1.0

    class Loss:
        def __init__(self):
            self._weight = 2.0

        def __call__(self, w, task):
            return w.sum() * self._weight * task._weight

    return repeat(lambda: api.grad(Loss())(W, E.A), lambda: setattr(E.A, "_weight", 4.0))


@case
def patch_enum(api):
    class E(enum.Enum):
        A = 1

    def ch():
        E.__bool__ = lambda self: False

    return repeat(lambda: api.grad(lambda w: w.sum() * (2 if E.A else 5))(W), ch)


@case
def view_base(api):
    data = np.arange(4.0)
    view = data[:2]
    cfg = types.SimpleNamespace(base=2)
    return repeat(
        lambda: api.grad(
            lambda w: w.sum() * cfg.base * (1 if view.base is None else view.base.sum())
        )(W),
        lambda: data.put(3, 9.0),
    )


@case
def reinit_in_ctor(api):
    class Meter:
        def __init__(self):
            self.n = 0

    class Run:
        total = Meter()

        def __init__(self):
            self.own = Meter()
            self.total.__init__()

    def f(w):
        Run()
        return w.sum()

    def call():
        Run.total.n = 7
        return api.grad(f)(W), Run.total.n

    return repeat(call, n=6)


@case
def rule_positional_out(api):
    seen = np.zeros(2)

    @jax.custom_vjp
    def g(x):
        return x

    def bwd(_, c):
        np.clip(np.ones(2), 0, 1, seen)
        return (c,)

    g.defvjp(lambda x: (x, None), bwd)

    def f(w):
        time.time()
        return g(w).sum()

    def call():
        seen.fill(0)
        return api.grad(f)(W), seen.copy()

    return repeat(call, n=6)


def assert_alike(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        if isinstance(theirs, type):
            assert ours is theirs
        else:
            assert ours == [(*kind, pytest.approx(x, rel=1e-4, nan_ok=True)) for *kind, x in theirs]


@pytest.mark.parametrize("run", CASES)
def test_each_call_goes_as_under_jax(run):
    wanted = run(jax)
    assert not all(isinstance(each, type) for each in wanted) or run is negative_power
    if not run.__name__.startswith("installed_"):
        assert_alike(run(gtrees), wanted)
        gtrees.reset()
    with taken_over_at(0):
        assert_alike(run(jax), wanted)
