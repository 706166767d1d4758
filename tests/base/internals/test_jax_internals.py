"""Pins what gtrees assumes of each private JAX name, so that a new JAX fails here first."""

import collections
import contextlib
import dataclasses
import gc
import inspect
import os
import sys
import threading
import traceback

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from checks import array, assert_same, count_compiles, pooled, sample
from jax.experimental.layout import Format, Layout

import gtrees
from gtrees._base import internals

NAMES = internals.names_for_extension()
CPU = jax.devices("cpu")[1]


def jaxpr_of(fun, *args):
    return jax.jit(fun).trace(*args).jaxpr


def equations_of(fun, *args):
    return internals.open_jaxpr(jaxpr_of(fun, *args)).eqns


def test_array_types():
    assert type(jnp.ones(1)) is internals.TrueArray is NAMES["true_array"]
    assert type(jax.random.key(0)) is internals.KeyArray is NAMES["key_array"]
    assert jax.jit(lambda x: isinstance(x, NAMES["tracer"]))(1.0)


def test_array_getters():
    x = jax.device_put(sample(0, 2, 3), CPU)
    assert NAMES["aval_of"](x) == jax.typeof(x)
    assert (NAMES["is_committed"](x), NAMES["is_committed"](jnp.ones(1))) == (True, False)
    sharding = NAMES["sharding_of"](x)
    assert type(sharding) is NAMES["single_device_sharding"]
    assert NAMES["device_of"](sharding) is CPU
    assert NAMES["memory_kind_of"](sharding) in (None, CPU.default_memory().kind)
    NAMES["wait_for"](x)
    assert NAMES["is_ready"](x) is True
    assert NAMES["address_of"](x) == x.unsafe_buffer_pointer()
    assert NAMES["is_deleted"](x) is False
    NAMES["delete_array"](x)
    assert NAMES["is_deleted"](x) is True


def test_equal_avals_are_one_object():
    aval = NAMES["aval_of"](array(0, 2, 3))
    assert aval is NAMES["aval_of"](array(1, 2, 3) + 1)
    assert aval is internals.plain_aval([2, 3], np.dtype("float32"))
    assert aval is not internals.plain_aval([2, 3], np.dtype("float32"), weak_type=True)
    assert internals.is_shaped(aval) and not internals.is_shaped(jax.typeof(jax.new_ref(1.0)))


def test_layouts():
    x = array(0, 2, 3)
    row_major = internals.row_major_layout(x.device, x.aval)
    assert NAMES["layout_of"](x) == row_major
    assert x.format.layout.major_to_minor == (0, 1)
    transposed = jax.device_put(x, Format(Layout(major_to_minor=(1, 0)), x.sharding))
    assert NAMES["layout_of"](transposed) != row_major


def test_dlpack_view_shares_memory_and_can_be_retyped():
    x = array(0, 4)
    assert internals.from_dlpack(NAMES["order_before"](x, None), x.device).committed
    view = NAMES["from_dlpack"](NAMES["order_before"](x, None), x.device, None)
    weak = internals.plain_aval((4,), x.dtype, weak_type=True)
    retyped = NAMES["true_array"](weak, internals.sharding_on(x.device), [view], False, True)
    assert (retyped.weak_type, retyped.committed) == (True, False)
    assert retyped.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    assert retyped.tolist() == x.tolist()


@pytest.mark.gpu
def test_an_import_can_wait_on_a_stream():
    x = array(0, 4)
    stream = NAMES["stream_for_imports"](x.device)
    view = NAMES["from_dlpack"](NAMES["order_before"](x, stream), x.device, stream)
    assert isinstance(stream, int) and view.tolist() == x.tolist()


def test_lasting_view_outlives_its_array():
    x = jnp.arange(6.0).reshape(2, 3) + 1
    address, view = x.unsafe_buffer_pointer(), internals.lasting_view(x)
    assert internals.has_default_layout(x) and not view.committed
    x.delete()
    others = jax.block_until_ready([jnp.zeros((2, 3)) + i for i in range(20)])
    assert address == view.unsafe_buffer_pointer()
    assert address not in [each.unsafe_buffer_pointer() for each in others]
    assert view.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_collect_garbage_frees_what_executions_leave_behind():
    device = internals.make_inline_cpu_device()
    x = internals.put(np.zeros(2, np.float32), device)
    executable = internals.BareExecutable(jax.jit(jnp.negative).lower(x).compile(), device)
    arguments = executable.arguments([x])
    gc.disable()
    try:
        for _ in range(1000):
            executable.start(arguments)
        before = sys.getallocatedblocks()
        NAMES["collect_garbage"]()
        assert before - sys.getallocatedblocks() > 500
    finally:
        gc.enable()


def test_donated_positions():
    assert internals.donated_positions(jax.jit(lambda a, b: a, donate_argnames="b")) == (1,)


def test_keys():
    key = jax.random.key(3, impl="rbg")
    data, impl = NAMES["key_data_name"], internals.key_impl(jax.typeof(key))
    assert_same(getattr(key, data), jax.random.key_data(key))
    assert getattr(key, NAMES["key_impl_name"]) is impl
    assert {k: v for k, v in vars(key).items() if k != data} == internals.key_attributes(impl)
    assert internals.key_impl(jax.typeof(1)) is None
    assert internals.physical_aval(jax.typeof(key)) == jax.typeof(jax.random.key_data(key))
    flipped = jax.random.wrap_key_data(~jax.random.key_data(key), impl="rbg")
    assert_same(internals.map_key_data(jnp.invert, key), flipped)


def test_tree_nodes():
    ordered = collections.OrderedDict(b=1, a=2)
    children, data = NAMES["flatten_one_level"](ordered)
    assert (list(children), data) == ([1, 2], ("b", "a"))
    assert NAMES["flatten_one_level"](object()) is None
    build = internals.node_builder(jax.tree.structure(ordered))
    assert build([[3], None]) == collections.OrderedDict(b=[3], a=None)
    assert internals.is_registered_node(collections.OrderedDict)
    assert not internals.is_registered_node(collections.namedtuple("Point", "x"))


def test_the_registry_shows_each_kind_of_rule():
    class Unhashable(type):
        __hash__ = None

    def flatten(node):
        return (), None

    empty = dataclasses.make_dataclass("Empty", [])
    pair = dataclasses.make_dataclass("Pair", ["a", "b"])
    point = collections.namedtuple("Point", "x")
    built_by_pair = type("BuiltByPair", (), {})
    assert [internals.pytree_rule(cls) for cls in (empty, pair, point, dict)] == [None] * 4

    jax.tree_util.register_dataclass(empty, [], [])
    jax.tree_util.register_dataclass(pair, ["b"], ["a"])
    jax.tree_util.register_pytree_node(point, flatten, print)
    jax.tree_util.register_pytree_node(built_by_pair, flatten, pair)
    assert internals.pytree_rule(point) == (flatten, print)
    assert internals.pytree_rule(built_by_pair) == (flatten, pair)
    assert internals.pytree_rule(empty)[1]((), []) == empty()
    assert internals.pytree_rule(pair)[1]((1,), [2]) == pair(a=1, b=2)
    fields = [internals.dataclass_fields(cls) for cls in (empty, pair, point, dict)]
    assert fields == [(), ("b", "a"), None, None]
    assert internals.is_registered_node(empty) and internals.is_registered_node(dict)
    assert not internals.is_registered_node(Unhashable("Leaf", (), {}))


def read_context():
    return NAMES["trace_context"](), [NAMES["setting_value"](s) for s in NAMES["settings"]]


@pytest.mark.parametrize(
    ("setting", "needs_jax"),
    [
        (lambda: jax.enable_x64(True), None),
        (lambda: jax.default_matmul_precision("highest"), None),
        (lambda: jax.default_device(CPU), None),
        (lambda: jax.numpy_rank_promotion("raise"), None),
        (lambda: jax.set_mesh(jax.sharding.Mesh([CPU], "x")), None),
        (jax.disable_jit, "jax_disable_jit"),
        (lambda: jax.debug_nans(True), "jax_debug_nans"),
        (lambda: jax.debug_infs(True), "jax_debug_infs"),
        (lambda: jax.debug_key_reuse(True), "jax_debug_key_reuse"),
        (lambda: jax.no_execution(True), "jax_no_execution"),
    ],
)
def test_setting_shows_in_the_context(setting, needs_jax):
    outside = read_context()
    with setting():
        assert read_context() != outside
        assert internals.setting_that_needs_jax() == needs_jax
    assert read_context() == outside
    assert internals.setting_that_needs_jax() is None


def test_settings_that_are_read_on_their_own():
    def read():
        names = "guard_to_device", "guard_to_host", "no_tracing"
        return [NAMES["setting_value"](NAMES[name]) for name in names]

    assert read() == [None, None, False]
    with jax.transfer_guard("log"), jax.no_tracing():
        assert read() == ["log", "log", True]
        assert NAMES["call_with_tracing"](read, (), {}) == ["log", "log", False]


def test_mesh_shows():
    with jax.set_mesh(jax.sharding.Mesh([CPU], "x")):
        assert internals.has_mesh()
    assert not internals.has_mesh()


def test_context_has_names():
    with jax.default_matmul_precision("highest"):
        assert internals.context()["jax_default_matmul_precision"] == "highest"


def test_first_setting_is_the_current_trace():
    def is_at_top(*_):
        return NAMES["setting_value"](NAMES["settings"][0]) is NAMES["top_level_trace"]

    seen = []
    thread = threading.Thread(target=lambda: seen.append(is_at_top()))
    thread.start()
    thread.join()
    assert is_at_top() and seen == [True]
    assert not jax.jit(is_at_top)()
    assert not jax.vmap(is_at_top, axis_size=1)(None)[0]


def test_default_device():
    assert internals.default_device() is jax.devices()[0]
    with jax.default_device(CPU):
        assert internals.default_device() is CPU


def test_clear_caches_reaches_ours():
    class Cache:
        clears = 0

        def cache_clear(self):
            self.clears += 1

    internals.on_clear_caches(cache := Cache())
    jax.clear_caches()
    assert cache.clears == 1


def test_clear_cache_of_jaxs_own_jit_reaches_ours():
    state = [1.0]

    def scaled(x):
        return x * state[0]

    ours = gtrees.jit(scaled)
    assert float(ours(1.0)) == 1
    state[0] = 2.0
    jax.jit(scaled).clear_cache()
    assert (float(ours(1.0)), ours.stats().traces) == (2, 2)


def test_only_arrays_that_others_hold_are_copied():
    held, number = np.ones(3, np.float32), np.array(2, np.float32)
    own = jax.make_jaxpr(lambda x: jax.nn.gelu(2 * x) + np.arange(3.0, dtype="f"))(held)
    assert internals.as_first_seen(own) is own
    inner = jax.jit(lambda x: x * held * number)
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.cond(x[0] > 0, inner, jnp.negative, x))(held)
    copy = internals.as_first_seen(jaxpr)
    held[:], number[()] = 5, 7
    assert internals.as_first_seen(jaxpr) is copy
    assert internals.jaxpr_as_fun(copy)(jnp.ones(3))[0].tolist() == [2, 2, 2]


def test_static_arguments_and_their_names():
    jitted = jax.jit(lambda x, n, *rest, mode: x, static_argnames=("n", "mode"))
    assert internals.static_arguments(jitted) == ((1,), {"n", "mode"})
    assert [internals.parameter_name(jitted, i) for i in (1, 2, 3)] == ["n", "args[2]", "args[3]"]


def test_trace_options():
    def read(**options):
        return internals.read_trace(jax.jit(lambda x, y: x, **options).trace(1.0, 2.0))

    options = {"xla_embed_ir_in_executable": True}
    trace = read(donate_argnums=1, keep_unused=True, compiler_options=options)
    assert (trace.donated, trace.keep_unused) == ((1,), True)
    assert dict(trace.compiler_options) == options
    assert trace.is_ordinary and not trace.is_placed
    assert not read(in_shardings=None, out_shardings=None).is_placed
    assert read(out_shardings=internals.sharding_on(CPU)).is_placed
    assert read(in_shardings=internals.sharding_on(CPU)).is_placed


def test_one_trace_is_one_jaxpr_object():
    jaxpr = jaxpr_of(jnp.negative, 1.0)
    assert jaxpr is jaxpr_of(jnp.negative, 2.0)
    copy = jaxpr.replace()
    assert copy is not jaxpr and str(copy) == str(jaxpr)


def test_argument_names_and_pruning():
    jaxpr = jaxpr_of(lambda tree, y: (jnp.sin(y), jnp.cos(tree["w"]))[1], {"w": 1.0}, 2.0)
    assert internals.argument_names(jaxpr) == ("tree['w']", "y")
    live, _, used = internals.prune(jaxpr)
    assert (used, len(live.eqns)) == ([True, False], 1)


def test_pruning_opens_composite_primitives():
    live, _, used = internals.prune(jaxpr_of(jnp.searchsorted, jnp.ones(9), 1.0))
    assert (live.is_high, used) == (False, [True, True])


def test_inner_jaxprs_and_source_lines():
    def fun(x):
        return jax.lax.cond(True, jax.lax.sin, jax.lax.cos, x)

    equation = equations_of(fun, 1.0)[-1]
    inner = [each.eqns[0].primitive.name for each in internals.inner_jaxprs(equation)]
    assert inner == ["cos", "sin"]
    lines = internals.lines_of(internals.origin_of(equation, None))
    own = next(number for file, number in lines if file == __file__)
    assert own == inspect.getsourcelines(fun)[1] + 1


@pytest.mark.parametrize("target", [None, CPU])
def test_device_put_names_its_target(target):
    (equation,) = equations_of(lambda x: jax.device_put(x, target), 1.0)
    assert internals.moves_data(equation) == (target is not None)


def test_hoisted_constants_are_the_executables_hidden_arguments():
    constant = array(0, 100)
    traced = jax.jit(lambda x: x + constant).trace(1.0)
    hidden = traced.lower().compile()._params.const_args
    assert [id(x) for x in internals.hoisted_constants(traced.jaxpr)] == [id(x) for x in hidden]


def test_copy_to_device_is_a_concrete_copy_even_in_a_trace():
    value, made = np.array([1 + 2**-40]), []
    aval = internals.plain_aval((1,), value.dtype, weak_type=True)
    sharding = internals.sharding_on(CPU)
    jax.jit(lambda: made.append(internals.copy_to_device(value, aval, sharding, False))).trace()
    (copy,) = jax.block_until_ready(made)
    value[0] = 0
    assert (type(copy), copy.aval, copy.committed) == (internals.TrueArray, aval, False)
    assert copy.tolist() == [1 + 2**-40]


def test_a_jit_has_one_value_for_every_sharding_that_was_not_given():
    (equation,) = jax.make_jaxpr(jax.jit(lambda x, y: x + y))(1.0, 2.0).eqns
    (value,) = {*equation.params["in_shardings"], *equation.params["out_shardings"]}
    assert type(value) is internals.Unspecified and not vars(value)


def test_put_gives_the_sharding_of_a_result():
    x = internals.put(sample(0, 2), CPU)
    assert x.committed
    assert x.sharding == jax.jit(jnp.sin)(x).sharding == internals.sharding_on(CPU)


def test_shareable_members_need_no_true_array():
    x, true = pooled(np.array([[3]])), jnp.array([[3]])
    assert true.tolist() == [[3]]  # JAX 0.10 makes a second array for this.
    before = len(jax.live_arrays())
    for name, member in internals.shareable_members().items():
        if isinstance(member, property):
            assert getattr(x, name) == getattr(true, name), name
        elif callable(member) and name != "__reduce__":
            arguments = ("",) if name == "__format__" else ()
            outcomes = []
            for each in (x, true):
                with contextlib.suppress(TypeError):
                    outcomes.append(str(member(each, *arguments)))
            assert len(outcomes) != 1 and len(set(outcomes)) <= 1, name
    assert len(jax.live_arrays()) <= before


def test_jax_takes_our_array_type():
    x = pooled(sample(0, 4))
    assert jax.tree.leaves(x)[0] is x
    assert jax.typeof(x) is x.aval
    negate = jax.jit(lambda x: -x)
    for result in (negate(x), negate(x), negate.lower(x).compile()(x), jax.jit(lambda: -1 * x)()):
        assert_same(result, -sample(0, 4))
    assert negate._cache_size() == 1
    assert_same(jax.device_put(x, CPU), sample(0, 4))


def run_bare(device):
    constant = array(1, 100)
    sharding = internals.sharding_on(device)
    jitted = jax.jit(lambda x: (x + constant, -x))
    compiled = jitted.lower(jax.ShapeDtypeStruct((100,), "float32", sharding=sharding)).compile()
    results = internals.BareExecutable(compiled, device)([internals.put(sample(0, 100), device)])
    assert device not in jax.devices()
    assert all(result.devices() == {device} for result in results)
    assert_same(results, [sample(0, 100) + sample(1, 100), -sample(0, 100)])


@pytest.mark.parametrize("single_worker", [False, True])
def test_private_cpu_device(single_worker):
    environment = dict(os.environ)
    run_bare(internals.make_inline_cpu_device(single_worker))
    assert os.environ == environment
    assert internals.cuda_ordinal(CPU) is None


@pytest.mark.gpu
def test_private_cuda_device():
    ordinal = internals.cuda_ordinal(jax.devices()[0])
    assert ordinal == 0
    run_bare(internals.make_private_cuda_device(ordinal))


def test_choice_of_platform():
    def choose(x):
        x = jax.lax.platform_dependent(x, cuda=jnp.sin, default=jnp.cos)
        return jax.lax.cond(x > 0, jnp.sin, jnp.cos, x)

    conds = [each for each in equations_of(choose, 1.0) if each.primitive.name == "cond"]
    assert list(map(internals.is_choice_of_platform, conds)) == [True, False]


def test_an_executable_moves_to_another_client_without_a_compile():
    first, second = (internals.make_inline_cpu_device() for _ in range(2))
    argument = jax.ShapeDtypeStruct((100,), "float32", sharding=internals.sharding_on(first))
    compiled = jax.jit(lambda x: x + sample(1, 100)).lower(argument).compile()
    with count_compiles() as compiles:
        (y,) = internals.BareExecutable(compiled, second)([internals.put(sample(0, 100), second)])
    assert (y.devices(), compiles) == ({second}, [])
    assert_same(y, sample(0, 100) + sample(1, 100))


@pytest.mark.gpu
def test_cuda_plugin_version():
    assert internals.cuda_plugin_version() == jax.__version_info__


def test_names_that_jax_extend_also_has():
    public = jax.extend.core
    for name in ("jaxpr_as_fun", "set_current_trace", "Literal"):
        assert getattr(internals, name) is getattr(public, name)
    assert (public.Jaxpr, public.ClosedJaxpr) == internals.JAXPR_TYPES


def test_the_traces_that_draws_tell_apart():
    seen = []

    def look(x):
        codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        trace = internals.trace_under_derivatives()
        kind = "eager" if trace is internals.EVAL_TRACE else internals.staged_for(trace)
        seen.append((kind, any(map(internals.makes_jaxpr, codes))))
        return x

    jax.grad(jax.grad(look))(1.0)
    jax.jit(jax.grad(look))(1.0)
    jax.vmap(jax.grad(look))(jnp.ones(1))
    jax.lax.scan(lambda x, _: (look(x), None), 1.0, length=1)
    assert seen == [("eager", False), ("jit", True), (None, False), ("scan", True)]


def test_the_frame_of_a_callback():
    codes = []

    def note():
        codes.extend(frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))

    jax.jit(lambda: jax.debug.callback(note))()
    jax.effects_barrier()
    assert any(map(internals.runs_callback, codes))


def test_the_array_constructor_converts_a_tracer_that_has_a_value():
    # A stand-in for a Python number would divide as Python does, and raise.
    fast = gtrees.grad(lambda w, k: w * (jnp.asarray(k) / 0 > 0))
    assert float(fast(1.0, 1)) == 1


def test_threefry():
    assert np.array(internals.threefry(*np.zeros(4, np.uint32))).tolist() == [
        0x6B200159,
        0x99BA4EFE,
    ]


def test_flat_jit_options():
    sharding = internals.sharding_on(CPU)
    placed = Format(Layout((1, 0)), sharding)
    jitted = jax.jit(lambda a, b: a[0] + b, donate_argnums=1, out_shardings=placed)
    options = internals.flat_jit_options(jitted.trace([sample(0, 2, 3)], sample(1, 2, 3)), 1)
    assert "in_shardings" not in options
    assert (options["donate_argnums"], options["out_shardings"]) == ((1,), (placed,))


def test_a_jaxpr_becomes_one_equation_that_xla_inlines():
    constant, x = jnp.arange(3.0), jnp.ones(3)
    call = internals.as_one_equation(jax.jit(lambda x: jnp.sin(x) * constant).trace(x).jaxpr)
    traced = jax.jit(lambda x: call(x)[0]).trace(x)
    compiled = traced.lower().compile()
    assert len(traced.jaxpr.eqns) == 1 and " call(" not in compiled.as_text()
    np.testing.assert_allclose(compiled(x), jnp.sin(x) * constant, rtol=1e-6)
