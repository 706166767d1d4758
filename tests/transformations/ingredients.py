"""The parts of which random functions are made. Each is source, in which `v` is a new number."""

from typing import NamedTuple

PRELUDE = """
import array, collections, contextvars, dataclasses, functools, io, itertools, logging, math, os
import queue, sys, types, warnings
import jax, jax.numpy as jnp, numpy as np, optax
from jax import lax
seen, text = [], io.StringIO()
def cell(value):
    def read():
        return value
    def write(new):
        nonlocal value
        value = new
    return read, write
"""


class Term(NamedTuple):
    """An expression of the array `w`, and the state that it reads."""

    setup: str
    expression: str
    change: str = "pass"


_CONFIG = "@dataclasses.dataclass\nclass Config:\n    a: float = 1.0\n    b: float = 2.0\n"
_HOLDER = """
class Holder:
    shared, table = 1.0, {"k": 1.0}
    def __init__(self): self.own = jnp.ones(3)
    def __call__(self, w): return w * self.own * self.shared
    def __mul__(self, w): return w * self.table["k"]
    @property
    def doubled(self): return 2 * self.own
holder = Holder()
"""
_JVP = """
read_j, write_j = cell(1.0)
@jax.custom_jvp
def tilted(x): return jnp.sin(x)
@tilted.defjvp
def _(xs, ts): return tilted(xs[0]), read_j() * ts[0] * xs[0]
"""
_VJP = """
slope = [1.0]
@jax.custom_vjp
def steep(x): return x * x
steep.defvjp(lambda x: (x * x, x), lambda x, g: (slope[0] * g * x,))
"""
_NOISY_VJP = """
@jax.custom_vjp
def noisy(x): return x * x
noisy.defvjp(lambda x: (seen.append("f") or x * x, x), lambda x, g: (seen.append("b") or g * x,))
"""
_MATCH = f"""{_CONFIG}
chosen = Config()
def weight():
    match chosen:
        case Config(b=b): return b
"""

PURE = [
    Term("SCALE = 1.5", "SCALE * w", "SCALE = v"),
    Term("POWER = 0.5", "(1 - POWER) * w", "POWER = v"),
    Term("ZERO = 0.0", "w * math.copysign(1, ZERO)", "ZERO = -ZERO"),
    Term("COUNT = 1", "w[COUNT % 3] * w", "COUNT += 1"),
    Term("FLAG = True", "(w if FLAG is True else w * w)", "FLAG = 1 if FLAG is True else True"),
    Term("read, write = cell(2.0)", "w / read()", "write(v)"),
    Term("WEIGHTS = jnp.ones(3)", "WEIGHTS * w", "WEIGHTS = jnp.arange(3.0) + v"),
    Term("BUFFER = np.ones(3)", "w * BUFFER", "BUFFER[1] = v"),
    Term("MEANS = np.ones(4)", "w * MEANS[1:].mean()", "MEANS[2] = v"),
    Term(
        "BASE = np.ones(6); VIEW = BASE[::2]; VIEW.flags.writeable = 0", "VIEW * w", "BASE[2] = v"
    ),
    Term(
        "table = {'a': 1.0, 'b': 2.0}", "w * list(table.values())[0]", "table['a'] = table.pop('a')"
    ),
    Term("items = [1.0]", "w * sum(items)", "items.append(v)"),
    Term(_CONFIG + "config = Config()", "config.a * w", "config.a = v"),
    Term(_CONFIG + "two = Config(), Config()", "w * (two[0] == two[1])", "two[0].b = -two[0].b"),
    Term("space = types.SimpleNamespace(a=1.0)", "space.a * w", "space.a = v"),
    Term("module = types.ModuleType('m'); module.a = 1.0", "module.a * w", "module.a = v"),
    Term(_HOLDER, "holder(w)", "Holder.shared = v"),
    Term(_HOLDER, "holder(w) + holder.doubled * w", "holder.own = jnp.full(3, v)"),
    Term(_HOLDER, "holder(w)", "holder.shared = v"),
    Term(_HOLDER, "holder * w", "Holder.table['k'] = v"),
    Term(_HOLDER, "holder(w)", "Holder.__call__ = lambda self, w, v=v: w * v"),
    Term("def helper(w, k=1.0): return k * w", "helper(w)", "helper.__defaults__ = (v,)"),
    Term("bound = functools.partial(jnp.clip, min=0.0)", "bound(w)", "bound.keywords['min'] = -v"),
    Term("", "abs(w)", "abs = jnp.square"),
    Term("", "optax.l2_loss(w)", "patch(optax, 'l2_loss', lambda x, v=v: v * x)"),
    Term("", "optax.huber_loss(w)", "patch(jnp, 'minimum', lambda x, y, v=v: v * x)"),
    Term("", "w * math.sqrt(2)", "patch(math, 'sqrt', lambda x, v=v: v)"),
    Term("", "w * jax.random.normal(jax.random.key(0))", "setting('default_prng_impl', 'rbg')"),
    Term("J = 1.0; jitted = jax.jit(lambda w: J * w)", "jitted(w)", "J = v"),
    Term("K = 1.0; again = jax.jit(lambda w: K * w)", "again(w)", "K = v; again.clear_cache()"),
    Term("T = 1.0; trip = lambda c, x: (c * T + x, c)", "lax.scan(trip, 1.0, w)[1]", "T = v"),
    Term("U = 1.0", "lax.scan(lambda c, x: (jax.nn.relu(c * U + x), c), 1.0, w)[1]", "U = v"),
    Term("Y = np.ones(3, 'f')", "jax.jit(lambda x: x * Y)(w)", "Y[0] = v"),
    Term(_JVP, "tilted(w)", "write_j(v)"),
    Term(_VJP, "steep(w)", "slope[0] = v"),
    Term("INNER = 1.0", "jax.grad(lambda x: INNER * (x * w * x).sum())(w)", "INNER = v"),
    Term("", "jax.vmap(lambda x, y: jax.nn.relu(x) * y.sum(), (0, None))(w, w)"),
    Term("", "(w * w if w[0] > 0 else -w)"),
    Term("", "w * int(w[1] > 0) + jnp.where(w > 0, w, 0) * lax.stop_gradient(w)"),
    Term(
        "EDGE = 1.0", "jnp.sqrt(EDGE * w * w) + w / EDGE", "EDGE = [0.0, math.inf, 1.0][int(v) % 3]"
    ),
]

IMPURE = [
    Term(_CONFIG + "named = Config()", "getattr(named, 'ab'[1]) * w", "named.b = v"),
    Term(_MATCH, "weight() * w", "chosen.b = v"),
    Term("box = types.SimpleNamespace(a=1.0)", "vars(box)['a'] * w", "box.a = v"),
    Term("G = 1.0", "globals()['G'] * w", "G = v"),
    Term("file.write_text('1')", "float(file.read_text()) * w", "file.write_text(str(v))"),
    Term("clock = itertools.count(1).__next__", "clock() * w"),
    Term("rng = np.random.default_rng(0)", "rng.normal() * w"),
    Term("np.random.seed(0)", "np.random.sample() * w"),
    Term("numbers = (i + 1 for i in range(99))", "next(numbers) * w"),
    Term("raw = array.array('f', [1])", "raw[0] * w", "raw[0] = v"),
    Term("recent = collections.deque([1.0])", "recent[-1] * w", "recent.append(v)"),
    Term("waiting = queue.SimpleQueue()", "(1 + waiting.qsize()) * w", "waiting.put(v)"),
    Term(
        "current = contextvars.ContextVar('c', default=1.0)", "current.get() * w", "current.set(v)"
    ),
    Term("", "np.get_printoptions()['edgeitems'] * w", "np.set_printoptions(edgeitems=int(9 * v))"),
    Term("", "float(os.getenv('GTREES_TEST_V', 1)) * w", "os.environ['GTREES_TEST_V'] = str(v)"),
    Term("latest = functools.cache(lambda: [1.0])", "latest()[0] * w", "latest()[0] = v"),
    Term(_NOISY_VJP, "noisy(w)"),
]

EFFECTS = [
    "print('step', file=text)",
    "print('step')",
    "print(w.shape, jnp.ones(2) + 1, w.sum())",
    "logging.getLogger('random functions').warning('step')",
    "warnings.warn('step')",
    "seen.append(len(seen))",
    "seen.append((jnp.ones(2) * 2, w.argmax(), lax.stop_gradient(w), jnp.floor(w), w * 2))",
    "alias = seen; alias += [1]",
    "state['key'], key = jax.random.split(state['key']); w = w * jax.random.uniform(key)",
    "state['last'] = w > 0",
    "global calls; calls += 1",
    "if w[2] > 0.5: seen.append('large')",
    "if w[2] > 0.5: raise ValueError('large')",
    "if state['fails']: raise KeyError('now')",
    "assert w.shape == (3,), f'{w.shape}'",
    "jax.debug.callback(lambda x: seen.append('called'), w)",
]


class Argument(NamedTuple):
    """An expression for the other argument, `a`, and what the function does with it."""

    value: str
    use: str


ARGUMENTS = [
    Argument("v", "w = w * a"),
    Argument("v", "w = w * (1 - a)"),
    Argument("v", "w = w * (type(a) is float) + w * isinstance(a, float)"),
    Argument("v", "w = w * isinstance(a, jax.Array) + w"),
    Argument("[1, 1.0, True][int(v) % 3]", "w = w * len(f'{a}')"),
    Argument("2**40 + int(v)", "w = w * (a % 7)"),
    Argument("jnp.full(3, v)", "w = w * a"),
    Argument("jnp.float32(v)", "w = w * float(a)"),
    Argument("dict([('b', v), ('a', 1.0)][:: (-1) ** int(v)])", "w = w * list(a.values())[0]"),
    Argument("{0: v, 'a': 1.0}", "w = w * a[0]"),
    Argument("{'x': v}", "w = w * a.pop('x')"),
    Argument("[v]", "a.append(1.0); w = w * len(a)"),
    Argument("types.SimpleNamespace(x=jnp.full(3, v))", "w = w * a.x"),
    Argument("np.full(3, v)", "w = a * w"),
    Argument("np.full((3, 1), v)", "w = w * a.reshape(-1) + a.T[..., :1].shape[0]"),
    Argument("np.full(3, v)", "w = w * (2 if a[0] > 2 else 1)"),
    Argument("np.full(3, v)", "w = w * isinstance(a, np.ndarray) * (a.dtype == np.float64)"),
    Argument("np.array([v, 1, 2])", "b = a.copy(); b.sort(); b[1:] /= 2; w = w * b"),
    Argument("np.full(3, v)", "a *= 2; w = w * a"),
    Argument("np.full(3, [np.nan, np.inf, v][int(v) % 3])", "w = w * a"),
]

AUXILIARY = ["None", "w * 2", "{'n': 'text', 'best': w.argmax(), 'half': 0.5}", "f'{w.shape}'"]

# Each calls `f(w, a)`, which gives a number, or `pair`, which gives auxiliary data too.
OWN = [
    "kept(m.grad, f)(w, a)",
    "m.grad(lambda w: f(w, a))(w)",
    "kept(m.value_and_grad, pair, has_aux=True)(w, a=a)",
    "pulled(*m.vjp(lambda w: f(w, a), w))",
    "m.grad(lambda w: (m.grad(f)(w, a) ** 2).sum())(w)",
]
INSTALLED = [
    *OWN,
    "jax.vmap(lambda w: f(w, a))(jnp.stack([w, -w]))",
    "jax.vmap(jax.grad(f), (0, None))(jnp.stack([w, -w]), a)",
    "jax.jvp(lambda w: pair(w, a), (w,), (w,), has_aux=True)",
    "kept(jax.jacfwd, f)(w, a)",
    "jax.jacrev(pair, has_aux=True)(w, a)",
    "jax.hessian(f)(w, a)",
    "lax.scan(lambda c, x: (c + f(x, a), c), jnp.float32(0), jnp.stack([w, -w]))",
    "lax.map(lambda x: f(x, a), jnp.stack([w, -w]))",
    "lax.fori_loop(0, 2, lambda i, x: x + f(x, a) / 9, w)",
    "lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + f(c[1], a) / 9), (0, w))",
    "lax.cond(w[0] > 0, lambda: f(w, a), lambda: w[1])",
    "lax.switch(int(v), [lambda x: f(x, a), lambda x: x[0], lambda x: f(-x, a)], w)",
]
