"""gtrees.Array wherever a jax.Array goes."""

import base64
import copy
import operator
import pickle
import weakref

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same, is_pooled, pooled, sample

import gtrees

TrueArray = type(jnp.zeros(1))
CPU = jax.devices("cpu")[1]

USES = {
    "jnp": lambda x: (jnp.sin(x), jnp.stack([x, x]), jnp.einsum("ij,ij", x, x), jnp.ones_like(x)),
    "constructors": lambda x: (jnp.asarray(x), jnp.array(x), jnp.array([x, x]), jnp.bfloat16(x)),
    "types": lambda x: (jnp.result_type(x, 1), jax.typeof(x), jnp.shape(x)),
    "lax": lambda x: (jax.lax.add(x, x), jax.lax.stop_gradient(x), jax.lax.map(jnp.sum, x)),
    "operators": lambda x: (x + x, 2 - x, x @ x.T, -x, x < 0, x == x, divmod(x, 2), abs(x) ** 2),
    "mixed operators": lambda x: (np.ones(3) * x, jnp.ones(3) * x, np.float32(2) * x, x == None),  # noqa: E711
    "in place": lambda x: (operator.iadd(x, 1), x),
    "indexing": lambda x: (x[0], x[:, 1:], x[x > 0], x.at[0].add(1), list(x), len(x)),
    "methods": lambda x: (x.sum(0), x.reshape(-1), x.astype(int), x.view(np.int32), x.mT, x.real),
    "attributes": lambda x: (x.shape, x.nbytes, x.device, x.devices(), x.sharding, x.format),
    "shards": lambda x: [(each.index, each.device, each.data) for each in x.addressable_shards],
    "text": lambda x: (repr(x), str(x), f"{x}"),
    "NumPy": lambda x: (np.asarray(x), np.array(x, float), np.sin(x), np.concatenate([x, x])),
    "NumPy flags": lambda x: (np.asarray(x).flags.writeable, np.array(x).flags.writeable),
    "lists": lambda x: (x.tolist(), x.item(1, 2), x.tobytes(), np.array([x, x])),
    "buffer": lambda x: (memoryview(x).shape, memoryview(x).readonly, bytes(memoryview(x))),
    "DLPack": lambda x: (jnp.from_dlpack(x), x.__dlpack_device__()),
    "DLPack to NumPy": np.from_dlpack,
    "CUDA interface": lambda x: x.__cuda_array_interface__["shape"],
    "array API": lambda x: (x.__array_namespace__().__name__, x.to_device(CPU)),
    "copies": lambda x: (copy.copy(x), copy.deepcopy(x), x.copy(), pickle.loads(pickle.dumps(x))),
    "device_put": lambda x: (jax.device_put(x), jax.device_put(x, CPU), jax.device_get([x])),
    "donating device_put": lambda x: (jax.device_put(x, CPU, donate=True), x.is_deleted(), x),
    "waiting": lambda x: (jax.block_until_ready([x, x]), x.is_ready(), jax.copy_to_host_async([x])),
    "reference": lambda x: (jax.new_ref(x)[...], weakref.ref(x)() is x),
    "closure": lambda x: jax.jit(lambda: x + 1)(),
    "callback": lambda x: jax.pure_callback(lambda _: x, x, x),
    "flattening": lambda x: jax.flatten_util.ravel_pytree([x, x])[0],
    "hash": hash,
    "truth": bool,
    "number": float,
    "assignment": lambda x: operator.setitem(x, 0, 1),
}
SCALAR_USES = {
    "numbers": lambda x: (float(x), int(x), bool(x), x.item(), complex(x)),
    "index": lambda x: ("abcd"[x], jnp.arange(5)[x], jnp.zeros(x), np.zeros(x), hex(x)),
    "text": lambda x: (f"{x:.2f}", repr(x), round(x)),
    "length": len,
}


def outcome(use, x):
    try:
        return use(x)
    except Exception as error:
        return type(error)


def assert_same_outcome(use, value):
    got, wanted = outcome(use, pooled(value)), outcome(use, jnp.array(value))
    assert jax.tree.structure(got) == jax.tree.structure(wanted), (got, wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        if isinstance(b, jax.Array | np.ndarray):
            assert isinstance(a, np.ndarray) == isinstance(b, np.ndarray)
            assert_same(a, b)
        else:
            assert (type(a), a) == (type(b), b)
    return wanted


@pytest.mark.parametrize("name", USES)
def test_use(name):
    wanted = assert_same_outcome(USES[name], sample(0, 2, 3))
    on_gpu = jax.default_backend() == "gpu"
    refused = {"buffer", "DLPack to NumPy"} if on_gpu else {"CUDA interface"}
    assert isinstance(wanted, type) == (name in {*refused, "hash", "truth", "number", "assignment"})


@pytest.mark.filterwarnings("ignore:Casting from complex")
@pytest.mark.parametrize("dtype", [np.bool_, np.int32, np.float32, jnp.bfloat16, np.complex64])
def test_scalar(dtype):
    for use in SCALAR_USES.values():
        assert_same_outcome(use, np.array(2.5).astype(dtype))


def test_has_every_public_member():
    assert not {name for name in dir(TrueArray) if name[0] != "_"} - set(dir(gtrees.Array))


def test_deleted_array_refuses_as_jax_does():
    for name in ("jnp", "NumPy", "lists", "DLPack", "copies", "device_put", "waiting", "shards"):
        ours, theirs = pooled(sample(0, 2, 3)), jnp.array(sample(0, 2, 3))
        ours.delete(), theirs.delete()
        assert issubclass(outcome(USES[name], theirs), Exception)
        with pytest.raises(RuntimeError, match="deleted"):
            USES[name](ours)


def test_reading_makes_no_jax_array():
    x, scalar = pooled([sample(0, 3), np.float32(2)])
    before = len(jax.live_arrays())
    assert (float(scalar), np.asarray(x).tolist()) == (2, sample(0, 3).tolist())
    assert_same(jax.device_get(x), sample(0, 3))
    assert len(jax.live_arrays()) <= before


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_to_jax_keeps_every_type(dtype):
    values = [np.arange(6).reshape(2, 3).astype(dtype), np.ones((), dtype), np.ones((0, 2), dtype)]
    assert_same(gtrees.to_jax(pooled(values)), [jnp.array(value) for value in values])


def test_to_jax_converts_a_tree_once():
    key, weak = gtrees.jit(lambda: jax.random.key(1))(), pooled(2.0)
    committed = pooled(jax.device_put(sample(0, 3), CPU))
    tree = {"key": key, "weak": weak, "there": committed, "text": "a"}
    converted = gtrees.to_jax(tree)
    assert type(jax.random.key_data(converted["key"])) is type(converted["weak"]) is TrueArray
    assert (converted["text"], converted["weak"].weak_type) == ("a", True)
    assert (converted["weak"].committed, converted["there"].committed) == (False, True)
    assert converted["there"].devices() == {CPU}
    assert_same([converted["key"], converted["there"]], [jax.random.key(1), sample(0, 3)])
    assert gtrees.to_jax(tree)["weak"] is converted["weak"] and is_pooled(tree["weak"])


def test_pickle_is_that_of_a_jax_array():
    for value in (sample(0, 2, 3), sample(1, 3, dtype=jnp.bfloat16), 2.0):
        data = pickle.dumps(pooled(value))
        assert b"gtrees" not in data
        assert_same(pickle.loads(data), jnp.asarray(value))
        assert pickle.loads(data).__reduce__()[0] is pooled(value).__reduce__()[0]


# Written by gtrees 0.1.0 on jax 0.10.2. Every later release must read it.
STORED = """
gASVLwEAAAAAAAB9lCiMBHdlYWuUjA5qYXguX3NyYy5hcnJheZSMEl9yZWNvbnN0cnVjdF9hcnJheZSTlCiMFm51bXB5Ll9j
b3JlLm11bHRpYXJyYXmUjAxfcmVjb25zdHJ1Y3SUk5SMBW51bXB5lIwHbmRhcnJheZSTlEsAhZRDAWKUh5QoSwEpaAiMBWR0
eXBllJOUjAJmNJSJiIeUUpQoSwOMATyUTk5OSv////9K/////0sAdJRiiUMEAAAgQJR0lH2UjAl3ZWFrX3R5cGWUiHN0lFKU
jAd3ZWlnaHRzlGgEKGgHaApLAIWUaAyHlChLAUsDhZRoD4wCaTSUiYiHlFKUKEsDaBNOTk5K/////0r/////SwB0lGKJQwwA
AAAAAQAAAAIAAACUdJR9lGgYiXN0lFKUdS4=
"""


def test_stored_pickle_opens():
    wanted = {"weights": jnp.arange(3, dtype=np.int32), "weak": jnp.asarray(2.5)}
    assert_same(pickle.loads(base64.b64decode(STORED)), wanted)
