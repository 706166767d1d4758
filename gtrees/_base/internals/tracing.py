"""What gtrees' own tracer needs of JAX's, also for random draws, gradients and moves."""

# pyright: reportPrivateImportUsage=false

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax._src import (
    api,
    api_util,
    config,
    core,
    dtypes,
    effects,
    errors,
    layout,
    literals,
    sharding_impls,
    source_info_util,
)
from jax._src.interpreters import ad, partial_eval
from jax._src.lax import lax
from jax._src.numpy import array_methods
from jax.ref import AbstractRef

from ..types import Aval, Equation, Jaxpr, Jitted, Origin, Params, Traced
from .arrays import plain_aval
from .classes import jax_jit, jaxlib
from .jaxprs import names_places, open_jaxpr, read_trace

TraceBase: Any = core.Trace
TracerBase: Any = core.Tracer

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep
# It must be spelt as in the file names of code, which `pathlib` would not keep.
GTREES_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep

# So that an equation names the user's line, and not the tracer's.
source_info_util.register_exclusion(GTREES_FOLDER)

# JAX's functions between a tracer's `to_concrete_value` and whoever wants the value. Those that
# only ask whether there is one come first, then those that raise if there is none.
RELAYS = frozenset({"to_concrete_value", "is_concrete", "meth"})
CONVERSIONS = frozenset(
    {"__bool__", "__int__", "__index__", "__hex__", "__oct__", "_item", "concrete_or_error"}
)

# The parameters of an equation that only matter to differentiation.
DERIVATIVE_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})

# It is taken now, as `gtrees.install` replaces the function.
_ARRAY_CONSTRUCTOR = jax.numpy.array.__code__

canonical_value: Callable[[Any], Any] = dtypes.canonicalize_value


def release_failed_traces(error: BaseException) -> None:
    """JAX keeps a trace that has raised, with the arrays that it closed over, for ever."""
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
    for innermost, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
        for frame, _ in traceback.walk_stack(innermost):
            if frame not in running and frame.f_code.co_name.startswith("trace_to_jaxpr"):
                trace = frame.f_locals.get("trace")
                if isinstance(trace, partial_eval.DynamicJaxprTrace):
                    trace.invalidate()


def folds_constants() -> bool:
    """Whether `jax.ensure_compile_time_eval` is in force."""
    return config.eager_constant_folding.value


def equation_origin() -> tuple[Any, Any]:
    """The settings and the source that an equation made now would keep."""
    return core.current_jaxpr_eqn_context(), source_info_util.current()


def origin_of(equation: Equation, caller: Origin | None) -> tuple[Any, Any]:
    """For an equation that is moved out of the one with the origin `caller`."""
    source = equation.source_info
    if caller is not None:
        # The stack of an equation ends where the tracing of its own jaxpr began.
        own, outer = source.traceback, caller[1].traceback
        stack = own + outer if own and outer else own or outer
        source = source.replace(
            traceback=stack, name_stack=caller[1].name_stack + source.name_stack
        )
    return equation.ctx, source


def body_of_jit(equation: Equation) -> Any:
    """None for any other equation, and for a `jit` that places its data."""
    is_jit = equation.primitive.name == "jit"
    return equation.params["jaxpr"] if is_jit and not names_places(equation.params) else None


def branches_of_cond(equation: Equation) -> Sequence[Any]:
    """Empty for any other equation, and for a `cond` that is decided when it is compiled."""
    is_cond = equation.primitive.name == "cond" and not equation.params.get("branches_platforms")
    return equation.params["branches"] if is_cond else ()


def on_refused_read(listener: Callable[[object, str], None]) -> None:
    """Calls `listener` whenever a tracer of `jax.jit` is asked for its value, and refuses.

    It gets what `identity_of_trace` will return for that trace, and where the traced function is.
    """
    tracer_type: Any = partial_eval.DynamicJaxprTracer
    word_error = tracer_type._origin_msg

    def origin_message(tracer: Any) -> str:
        if tracer._trace.is_valid() and (frame := tracer._trace.frame).debug_info:
            listener(_identity(frame), frame.debug_info.func_src_info)
        return word_error(tracer)

    tracer_type._origin_msg = origin_message


def asker_of_value(frame: Any) -> Any:
    """Takes a frame that words the error for a read, and returns the one that wanted the value."""
    while frame.f_back and (
        frame.f_code.co_name == "origin_message" or frame.f_code.co_filename in _TRACER_FILES
    ):
        frame = frame.f_back
    return frame


_TRACER_FILES = frozenset({core.__file__, errors.__file__, array_methods.__file__})


def identity_of_trace(jaxpr: Jaxpr) -> object:
    """Returns an object that only the trace which made this jaxpr has, if that had any input."""
    return _identity(open_jaxpr(jaxpr))


def _identity(frame_or_jaxpr: Any) -> object:
    inputs = frame_or_jaxpr.invars
    return inputs[-1] if inputs else frame_or_jaxpr.debug_info.func_src_info


@contextlib.contextmanager
def resume_origin(settings: Any, source: Any) -> Iterator[None]:
    at_source = source_info_util.user_context(source.traceback, name_stack=source.name_stack)
    with at_source, settings.manager:
        yield


def bind(primitive: Any, inputs: Sequence[Any], params: Params) -> list[Any]:
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def call_body(body: Any, inputs: Sequence[Any]) -> Any:
    """Calls a function that JAX has handed to a trace."""
    return body.call_wrapped(*inputs)


def stage_shard_map(primitive: Any, body: Any, inputs: Sequence[Any], params: Any) -> Any:
    """Binds it inside a `jax.jit`, whose own trace knows how to make an equation of it."""
    staged = []

    def shard_map(*tracers: Any) -> list[Any]:
        with core.take_current_trace() as trace:
            staged.append(trace.process_shard_map(primitive, body, list(tracers), **params))
        return list(staged[0])

    outputs = jax_jit(shard_map)(*inputs)
    return staged.pop().update(outputs)


def weaken(value: Any, weak_type: bool = True) -> Any:
    return lax._convert_element_type(value, jax.typeof(value).dtype, weak_type=weak_type)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, AbstractRef)


def placing_options(jitted: Jitted) -> tuple[bool, bool]:
    """Whether shardings or layouts were given for the arguments, and for the results."""
    info = jitted._jit_info

    def any_given(*leaves: Any) -> bool:
        return not all(x is None or isinstance(x, sharding_impls.UnspecifiedValue) for x in leaves)

    return (
        any_given(*info.in_shardings_leaves, *info.in_layouts_leaves),
        any_given(*info.out_shardings_leaves, *info.out_layouts_leaves),
    )


EVAL_TRACE: Any = core.eval_trace
Primitive: Any = core.Primitive
threefry: Callable[..., Any] = importlib.import_module(
    "jax._src.random.threefry2x32"
).threefry2x32_p.bind
"""Elementwise, from the two words of a key and the two of a block to two words."""


def current_trace() -> Any:
    return core.trace_ctx.trace


class Relay(TraceBase):
    """A trace of gtrees' own that sits on top of another, and runs each line of Python once."""

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace: Any = current_trace()
        self.requires_low = self.parent_trace.requires_low

    def stage_value(self, value: Any) -> Any:
        with core.set_current_trace(self.parent_trace):
            return self.parent_trace.stage_value(value)


def trace_under_derivatives() -> Any:
    """The innermost trace that is no part of `jvp`, `linearize` or `grad`."""
    trace = current_trace()
    while isinstance(trace, (ad.JVPTrace, ad.LinearizeTrace, partial_eval.JaxprTrace, Relay)):
        trace = trace.parent_trace
    return trace


def staged_for(trace: Any) -> str | None:
    """What a trace makes a jaxpr for, such as "jit" or "scan". None if it makes none."""
    if not isinstance(trace, partial_eval.DynamicJaxprTrace):
        return None
    return getattr(trace.frame.debug_info, "traced_for", "a transformation")


def makes_jaxpr(code: CodeType) -> bool:
    """Whether this is the function of JAX's that calls the user's in order to stage it."""
    name = code.co_name
    return name.startswith("trace_to_jaxpr") and "nounits" not in name


def runs_callback(code: CodeType) -> bool:
    return code.co_name == "_wrapped_callback"


def flat_jit_options(traced: Traced, extra_inputs: int) -> dict[str, Any]:
    """The keywords of a trace's `jax.jit`, for a function from its leaves to a tuple of leaves."""
    params, trace = traced._params, read_trace(traced)
    options = {
        "donate_argnums": trace.donated,
        "keep_unused": trace.keep_unused,
        "compiler_options": dict(trace.compiler_options),
    }
    for side, extra in (("in", extra_inputs), ("out", 0)):
        pairs = zip(params[f"{side}_layouts"], params[f"{side}_shardings"], strict=True)
        places = [where if how is None else layout.Format(how, where) for how, where in pairs]
        if not all(isinstance(place, sharding_impls.UnspecifiedValue) for place in places):
            options[f"{side}_shardings"] = (*places, *[sharding_impls.UNSPECIFIED] * extra)
    return options


def at_top_level() -> Any:
    """A context in which no transformation is under way."""
    return core.set_current_trace(core.eval_trace)


def is_tracing() -> bool:
    """Whether operations go to a transformation. It is the quick test that the extension makes."""
    return core.trace_state_strong_ref.value is not core.eval_trace


def is_top_level() -> bool:
    """Whether no transformation is under way."""
    return core.trace_state_clean()


def traces_that_run_python() -> Iterator[Any]:
    """From the current trace inwards, as far as the first that computes or stages operations."""
    trace = current_trace()
    yield trace
    while not isinstance(trace, partial_eval.DynamicJaxprTrace) and hasattr(trace, "parent_trace"):
        trace = trace.parent_trace
        yield trace


def weak_scalar(value: np.ndarray) -> Any:
    return literals.TypedNdArray(value, plain_aval((), value.dtype, weak_type=True))


def asks_in_array_constructor(frame: Any) -> bool:
    """Whether `jnp.array` wants a tracer's value, only to see whether it has one."""
    while frame.f_code.co_name in RELAYS:
        frame = frame.f_back
    return frame.f_code is _ARRAY_CONSTRUCTOR


def is_naming_a_function() -> bool:
    """Returns whether JAX wants a callable's text, of which it keeps only a name for messages."""
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code is api_util.fun_sourceinfo.__code__ for frame, _ in frames)


def is_linearizing(trace: Any) -> bool:
    return isinstance(trace, ad.LinearizeTrace)


def add_to_derivative(trace: Any, marker: Any, **params: Any) -> None:
    """Appends an equation to the linear jaxpr that the trace is making."""
    tangents, source = trace.tangent_trace, source_info_util.current()
    # Only an equation that reads a tangent takes part in the backward sweep.
    for variable in tangents.frame.invars[:1]:
        tangent = tangents.var_to_tracer(variable, source)
        tangents.default_process_primitive(marker, [tangent], params)


def linear_marker(name: str, on_reach: Callable[..., None]) -> Any:
    """A primitive with no result. To run or transpose it calls `on_reach`, and stages nothing."""
    marker: Any = core.Primitive(name)
    marker.multiple_results = True
    marker.bind = lambda *_, **params: on_reach(**params) or []
    ad.fancy_transposes[marker] = lambda *_, **params: on_reach(**params)
    kept = {core.Effect()}
    marker.def_effectful_abstract_eval(lambda *_, **__: ([], kept))
    return marker


def is_transposed_move(params: Any) -> bool:
    """Whether a `device_put` has a source and no target, as a transpose may."""
    triples = zip(params["devices"], params["srcs"], params["copy_semantics"], strict=True)
    always = jaxlib.ArrayCopySemantics.ALWAYS_COPY
    return any(to is None and source is not None and how == always for to, source, how in triples)


def asks_for_source(frame: Any) -> bool:
    """Whether `jax.device_put` wants a tracer's value, only to see its sharding."""
    while frame.f_code.co_name in RELAYS:
        frame = frame.f_back
    return frame.f_code is _INFER_SOURCE


_INFER_SOURCE = api._infer_src_sharding.__code__


def has_ordered_effects(equation: Equation) -> bool:
    return bool(effects.ordered_effects.filter_in(equation.effects))
