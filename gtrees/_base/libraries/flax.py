"""Every private or undocumented name of Flax's that gtrees uses.

flax_trials.py tries what is assumed of each before it is used, and
tests/base/test_library_internals.py pins it.
"""

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._ops import LayoutKind
from .. import internals
from ..types import Leaf
from .descriptions import Constant, Instance, Layout

VALUE = "_raw_value"
"""The attribute that holds a Variable's value."""

TRACE_STATE = "_trace_state"
"""The attribute that says under which transformation an object was made."""

_VARIABLE = Layout(LayoutKind.VARIABLE, [VALUE], ["_var_metadata"])
# Flax calls these as it takes objects apart and updates them, so they must be its own.
_VARIABLE_METHODS = (
    *("_new", "from_metadata", "get_metadata", "get_raw_value", "set_raw_value"),
    *("update_from_state", "__getattribute__", "__setattr__"),
)
_OBJECT_METHODS = (
    *("_graph_node_flatten", "_graph_node_create_empty", "_graph_node_clear", "_graph_node_init"),
    *("_pytree__flatten", "_pytree__flatten_with_paths", "_pytree__unflatten"),
)


def _module(name: str) -> Any:
    """Returns None unless it has been imported."""
    return sys.modules.get(f"flax.{name}")


def missing_methods() -> list[str]:
    """Returns those of the methods above that Flax no longer has."""
    nnx = _module("nnx")
    pairs = (nnx.Variable, _VARIABLE_METHODS), (nnx.Pytree, _OBJECT_METHODS)
    return [name for cls, names in pairs for name in names if not hasattr(cls, name)]


def _inherits(cls: type, base: type, methods: Sequence[str]) -> bool:
    others = [each for each in cls.__mro__ if each not in base.__mro__]
    return issubclass(cls, base) and not any(name in vars(c) for c in others for name in methods)


# ---- Pytree classes

FROZEN_DICT_MODULE = "flax.core.frozen_dict"


def is_variable(cls: type) -> bool:
    if (module := _module("nnx.variablelib")) is None:
        return False
    flatten, _ = internals.pytree_rule(cls) or (None, None)
    return flatten is module._variable_flatten and _inherits(
        cls, module.Variable, _VARIABLE_METHODS
    )


def layout_of(cls: type) -> Layout | None:
    if cls is getattr(sys.modules.get(FROZEN_DICT_MODULE), "FrozenDict", None):
        return Layout(LayoutKind.MAPPING, ["_dict"])
    if cls is getattr(_module("nnx.statelib"), "State", None):
        return Layout(LayoutKind.MAPPING, ["_mapping"])
    return _VARIABLE if is_variable(cls) else None


def recipe_for(cls: type, data: Any, children: Sequence[Any]) -> Instance | None:
    if (layout := layout_of(cls)) is None:
        return None
    if layout is _VARIABLE:
        metadata = {name: Constant(value) for name, value in data}
        attributes = {TRACE_STATE: _at_top_level(), "_var_metadata": metadata}
        return Instance(cls, attributes | {VALUE: children[0]})
    items: dict[str, Any] = {layout.children[0]: dict(zip(data, children, strict=True))}
    return Instance(cls, items | ({"_hash": Constant(None)} if "_dict" in items else {}))


def _at_top_level() -> Instance:
    """What a Variable notes of where it was made. Plans only run outside transformations."""
    module = _module("nnx.tracers")
    with internals.at_top_level():
        return Instance(module.TraceState, {"_jax_trace": Constant(module.current_jax_trace())})


# ---- Objects that keep their identity


def object_layout_of(cls: Any) -> Layout:
    """Says how `_ops.ObjectReader` reads an instance. Calling its class makes a record again."""
    objects, graphs = _module("nnx.pytreelib"), _module("nnx.graphlib")
    if is_variable(cls):
        return _VARIABLE
    if _inherits(cls, objects.Pytree, _OBJECT_METHODS):
        return Layout(LayoutKind.OBJECT, (), ["_pytree__nodes"] if cls._pytree__is_pytree else [])
    if cls is _module("nnx.statelib").State:
        return Layout(LayoutKind.MAPPING, ["_mapping"])
    if cls is objects.PytreeState:
        return Layout(LayoutKind.RECORD, (), ["_initializing", "_is_setup"])
    if cls is graphs.HashableMapping:
        return Layout(LayoutKind.RECORD, (), ["_mapping"])
    is_mutable = cls in graphs.GRAPH_REGISTRY or issubclass(cls, graphs.Variable)
    return Layout(LayoutKind.UNKNOWN if is_mutable else LayoutKind.RULE)


def fill_variable(variable: Any, metadata: dict[str, Any], value: Any) -> None:
    """Completes what `object.__new__` has made."""
    object.__setattr__(variable, TRACE_STATE, _module("nnx.tracers").TraceState())
    object.__setattr__(variable, "_var_metadata", metadata)
    object.__setattr__(variable, VALUE, value)


def is_object(node: Any) -> bool:
    """Whether it is a module, a Variable or anything else that keeps its identity."""
    return _module("nnx.graphlib").is_graph_node(node)


def is_graph(cls: type) -> bool:
    return cls is getattr(_module("nnx.graphlib"), "GraphDef", None)


def contents_of_graph(graph: Any) -> list[Any]:
    """Its lists are Flax's own, and new for each graph, so their items stand for them."""
    fields = (getattr(graph, each.name) for each in dataclasses.fields(graph))
    return [tuple(each) if type(each) is list else each for each in fields]


def _indices(objects: Sequence[Any]) -> Any:
    return _module("nnx.graphlib").RefMap((each, index) for index, each in enumerate(objects))


def snapshot(objects: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Returns the objects' structure, and their Variables, bare arrays and static values."""
    flatten = _module("nnx.graphlib").flatten
    graph, state = flatten(list(objects), ref_outer_index=_indices(objects), graph=True)
    # Equal values may differ, as (1,) and (1.0,) do, so these are compared by identity too.
    statics = [getattr(attribute, "value", None) for _, attribute in graph.attributes]
    return graph, [*state.leaves, *statics]


def split(nodes: Sequence[Any], known: Sequence[Any], rewrites: bool) -> tuple[Any, list[Leaf]]:
    """Takes `nodes` apart for `merge`, and with `rewrites` also the objects that are `known`."""
    flatten = functools.partial(_module("nnx.graphlib").flatten, graph=True)
    if rewrites:
        graph, state = flatten([list(nodes), list(known)], ref_outer_index=_indices(known))
    else:
        graph, state = flatten([list(nodes), []], ref_index=_indices(known))
    return graph, list(state.leaves)


def merge(graph: Any, leaves: list[Leaf], known: Sequence[Any], rewrites: bool) -> list[Any]:
    """Returns the nodes that were split, with these `known` objects in place of those."""
    module = _module("nnx.graphlib")
    objects = module.IndexMap(enumerate(known))
    # The graph serves later calls too, so no object may share a list or a dictionary with it.
    attributes = [(key, _unshared(each, module.Static)) for key, each in graph.attributes]
    graph = dataclasses.replace(graph, attributes=attributes)
    if rewrites:
        return module.unflatten(graph, leaves, outer_index_outer_ref=objects)[0]
    return module.unflatten(graph, leaves, index_ref=objects)[0]


def _unshared(value: Any, static: Any) -> Any:
    if type(value) is static:
        return static(_unshared(value.value, static))
    if type(value) is dict:
        return {key: _unshared(each, static) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_unshared(each, static) for each in value)
    return value


# ---- What nnx.jit returns


WRAPPER_ATTRIBUTES = """
    __* fun graph in_shardings jax_in_shardings jax_out_shardings jitted_fn kwarg_shardings
    out_shardings partial_args static_argnums
"""


def wrapper_types() -> list[type]:
    """Returns the classes of what `nnx.jit` returns, as far as they exist."""
    module = _module("nnx.transforms.compilation")
    return [cls for x in ("JitWrapped", "SimpleJitWrapped") if (cls := getattr(module, x, None))]


def jit_inside(wrapper: Any) -> Any:
    if isinstance(wrapper, functools.partial):
        wrapper = wrapper.func
    return vars(wrapper).get("jitted_fn") if isinstance(wrapper, tuple(wrapper_types())) else None


def whole_jit_inside(wrapper: Any) -> Any:
    """Returns None if the wrapper passes arguments of its own, as one from `jit_partial` may."""
    return None if getattr(wrapper, "partial_args", None) else wrapper.jitted_fn


def function_inside(wrapper: Any) -> Callable[..., Any]:
    """The function that the user has decorated."""
    return wrapper.fun


def replace_jit(wrapper: Any, replace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Any:
    """Has the wrapper call `replace(pure)`, where it would call `jax.jit(pure)`. Returns it."""
    wrapper.jitted_fn = replace(wrapper.jitted_fn.__wrapped__)
    return wrapper


def pending_cache() -> Callable[[], Any]:
    """Returns what gives the cache that `nnx.cached_partial` has left for `nnx.jit`, or None."""
    return functools.partial(getattr, _module("nnx.graphlib").GRAPH_CONTEXT, "tmp_static_cache")


@contextlib.contextmanager
def no_pending_cache() -> Iterator[None]:
    """Sets that cache aside, as the next call of any wrapper would take it."""
    context, cache = _module("nnx.graphlib").GRAPH_CONTEXT, pending_cache()()
    context.tmp_static_cache = None
    try:
        yield
    finally:
        context.tmp_static_cache = cache


def is_in_graph_mode(wrapper: Any) -> bool:
    return getattr(wrapper, "graph", True)


def renews_every_array(wrapper: Any) -> bool:
    """Whether a call gives its objects new arrays in place of those that it leaves alone, too."""
    return isinstance(wrapper, _module("nnx.transforms.compilation").JitWrapped)


# ---- The state that Flax's code may reach, as state.py names it

PRINTING = (
    *("flax.errors", "flax.linen.summary", "flax.nnx.reprlib", "flax.nnx.summary"),
    *("flax.nnx.visualization", "__nnx_repr__", "__repr__", "__treescope_repr__"),
)
"""These modules and methods only make text."""

# Each is a marker, a registry of classes, a cache, or a context that lasts for one call. The rest
# are watched by `pending_cache` and `surroundings`, or are read only when something is traced.
LINEN_STATE = """
    KW_ONLY _STATE_DICT_REGISTRY _caches _context _context.call_info_stack _context.capture_stack
    _context.module_stack _error_context _error_context.path _global_interceptor_stack
    _global_interceptor_stack.pop _uninitialized_module_internal_state _unspecified_parent
    _use_named_call absl broadcast child_rng_token config empty_node hashlib no_flag opt_einsum
    optax sys uuid
"""
NNX_STATE = """
    BUILDING_DOCS DATA_REGISTRY GRAPH_CONTEXT GRAPH_CONTEXT.caching GRAPH_CONTEXT.graph_mode_stack
    GRAPH_CONTEXT.graph_updates_stack GRAPH_CONTEXT.index_ref_stack GRAPH_CONTEXT.ref_index_stack
    GRAPH_CONTEXT.tmp_static_cache GRAPH_CONTEXT.update_context_stacks GRAPH_REGISTRY
    JAX_PYTREE_REGISTRY LEAF_ATTR NODE_ATTR NO_UPDATE PYTREE_NODE_IMPL PYTREE_REGISTRY REPEATED
    VARIABLE_CONTEXT VARIABLE_CONTEXT.eager_shard_stack VARIABLE_CONTEXT.variable_hijax_stack
    VARIABLE_CONTEXT.variable_ref_stack VariableTypeCache _STATE_DICT_REGISTRY _axis_rules
    _axis_rules.rules _error_context _error_context.path _labeled_tuples_cache absl config
    config.flax_always_shard_variable config.flax_hijax_variable config.nnx_graph_mode
    config.nnx_graph_updates empty_node get_variable_p globals new_variable_p opt_einsum optax
    set_variable_p
"""


# ---- What is pure

LAYER_MODULES = (
    *(f"flax.linen.{name}" for name in ("activation", "attention", "combinators", "dtypes")),
    *(f"flax.linen.{name}" for name in ("initializers", "linear", "normalization", "pooling")),
    *("flax.linen.recurrent", "flax.linen.stochastic", "flax.nnx.nn", "flax.nnx.helpers"),
)
"""These compute with JAX's public functions."""

PURE_NAMES = {
    "flax.core.frozen_dict": "FrozenDict freeze unfreeze",
    "flax.ids": "FlaxId",
    "flax.linen.kw_only_dataclasses": "_process_class",
    "flax.linen.module": """
        Module ModuleBase ParentDescriptor compact create_descriptor_wrapper DescriptorWrapper
        _wrap_hash merge_param wrap_method_once
    """,
    "flax.nnx.graphlib": "GraphDef LeafAttr NodeAttr NodeDef NodeRef Static VariableDef merge",
    "flax.nnx.module": "Module ModuleMeta",
    "flax.nnx.pytreelib": "Object Pytree PytreeMeta PytreeState",
    "flax.nnx.reprlib": "MappingReprMixin Representable SequenceReprMixin",
    "flax.nnx.rnglib": "RngCount RngKey RngState RngStream Rngs",
    "flax.nnx.statelib": "State",
    "flax.nnx.variablelib": "BatchStat Cache Intermediate Param Variable VariableMeta",
    "flax.struct": "PyTreeNode dataclass",
    "flax.training.train_state": "TrainState",
    "flax.typing": "HashableMapping",
}

LIKE_LAYERS = ("flax.nnx.rnglib", "flax.training.train_state")
"""These call public functions and the methods of users' objects, as the layers do."""

GRAPH_MODULE = "flax.nnx.graphlib"
"""Its objects name classes, of which `nnx.merge` makes instances without calling `__init__`."""


def bookkeeping(cls: type) -> dict[str, Callable[[], Any]]:
    """Returns the attributes that say nothing of what an instance computes, with their makers."""
    bases = {f"{each.__module__}.{each.__name__}" for each in cls.__mro__}
    if "flax.linen.module.Module" in bases:
        return {"_state": _module("linen.module")._ModuleInternalState}
    if bases & {"flax.nnx.variablelib.Variable", "flax.nnx.pytreelib.PytreeState"}:
        return {TRACE_STATE: _module("nnx.tracers").TraceState}
    return {"_hash": type(None)} if "flax.core.frozen_dict.FrozenDict" in bases else {}


def builds_without_init(cls: type) -> bool:
    """Returns whether JAX and Flax rebuild an instance without calling its class."""
    return any(each.__module__.startswith("flax.nnx.") for each in cls.__mro__)


def surroundings(cls: type) -> list[tuple[Any, str, Any]]:
    """Returns what instances of one of Flax's own classes read, besides themselves.

    Each is an object, an attribute, and the value that it must have.
    """
    name, module = f"{cls.__module__}.{cls.__name__}", _module("linen.module")
    if name not in ("flax.linen.module.Module", "flax.nnx.pytreelib.Pytree"):
        return []
    settings = sys.modules["flax"].config
    found: list[tuple[Any, str, Any]] = [(settings, "_values", dict(settings._values))]
    if name == "flax.linen.module.Module":
        # Inside another module's method, a new module would become a child of that one.
        found += [(module._context, "module_stack", [None]), (module._context, "capture_stack", [])]
        found += [(module._context, "call_info_stack", [])]
        found += [(module._global_interceptor_stack, "_storage", [])]
        scope, meta = _module("core.scope").Scope, _module("core.meta")
        found += [(scope, "__dict__", types.MappingProxyType(dict(vars(scope))))]
        found += [(meta, "unbox", meta.unbox)]
        random = sys.modules["jax.random"]
        found += [(random, "fold_in", random.fold_in)]
    return found
