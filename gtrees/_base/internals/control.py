"""Takes apart the equations that hold other jaxprs, so that a pass can build them again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from ..types import Equation, Jaxpr, Leaf
from .classes import jax_jit
from .tracing import bind, body_of_jit

_CALLS = frozenset({"closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr"})


def body_of_call(equation: Equation) -> Jaxpr | None:
    """Returns the jaxpr that JAX compiles in the equation's place, if that is all it does."""
    name, params = equation.primitive.name, equation.params
    if name == "custom_linear_solve":
        return params["jaxprs"].solve
    if name == "remat2":
        return params["jaxpr"]
    return params.get("call_jaxpr") if name in _CALLS else body_of_jit(equation)


def passed_to_call(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """Takes an item for each of the equation's operands, and returns those of `body_of_call`."""
    if equation.primitive.name != "custom_linear_solve":
        return list(operands)
    counts = equation.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return [*operands[first : first + counts.solve], *operands[sum(counts) :]]


def inputs_of_call(equation: Equation, operands: Sequence[Leaf]) -> list[Leaf]:
    """Returns what `body_of_call` gets of the equation's operands, which are tracers."""
    name, params = equation.primitive.name, equation.params
    if name == "remat2" and params["differentiated"] and params["prevent_cse"] is not False:
        # Without the barrier XLA would keep the forward pass's values, and recompute nothing.
        return jax.lax.optimization_barrier(list(operands))
    return passed_to_call(equation, operands)


class While(NamedTuple):
    """A `while`. Its operands are the constants of `test`, those of `trip`, and the carries."""

    test: Jaxpr
    """Under `vmap` it may give an array, with one answer for each member of the batch."""
    trip: Jaxpr
    of_test: int
    of_trip: int


def parts_of_while(equation: Equation) -> While | None:
    if equation.primitive.name != "while":
        return None
    names = "cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts"
    return While(*(equation.params[name] for name in names))


class Scan(NamedTuple):
    """A `scan`. Its operands are the constants, the carries, and the arrays that it goes along."""

    trip: Jaxpr
    constants: int
    carries: int
    options: dict[str, Any]
    """The keywords for `lax.scan`."""


def parts_of_scan(equation: Equation) -> Scan | None:
    params = equation.params
    if equation.primitive.name != "scan":
        return None
    if "ft_in" in params:
        constants, carries, _ = map(len, params["ft_in"].unpack())
    else:  # JAX 0.10.
        constants, carries = params["num_consts"], params["num_carry"]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    return Scan(params["jaxpr"], constants, carries, options)


def stablehlo_of(equation: Equation, platform: str) -> str:
    """Returns the text that JAX would give XLA for this equation alone."""
    jitted = jax_jit(lambda *operands: bind(equation.primitive, operands, equation.params))
    traced = jitted.trace(*(each.aval for each in equation.invars))
    return traced.lower(lowering_platforms=(platform,)).as_text()
