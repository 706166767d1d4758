"""Stand-ins for the Python numbers and NumPy data that are passed but not differentiated.

`jax.grad` leaves these alone, so arithmetic among them is Python's or NumPy's. A stand-in knows its
value in this call and the expression that gave it. Where it meets a JAX array it is a tracer. If
the call has no input for that expression yet, the run goes on with a constant and is not kept.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._base import internals
from ..._base.owners import is_go_between
from ..._trace import BranchTrace, BranchTracer
from . import expressions
from .expressions import Expression, Recipe

_MAX_EXPRESSION_SIZE = 32
_GO_BETWEENS = (internals.NUMPY_FOLDER, "<frozen")
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt)
_EXACT_IN_FLOAT32 = (operator.add, operator.sub, operator.mul, operator.neg, operator.truediv)
_REARRANGEMENTS = ("T", "copy", "flatten", "ravel", "reshape", "squeeze", "swapaxes", "transpose")
_SHAPES = ("nbytes", "shape", "size")
_TYPES = ("dtype", "itemsize", "ndim")
_MEMBERS = """
    all any argmax argmin argsort astype bit_length clip conj conjugate cumprod cumsum diagonal dot
    imag is_integer item max mean min nonzero prod real repeat round searchsorted std sum take
    tobytes tolist trace var view
""".split()  # noqa: SIM905


class Numbers:
    """The stand-ins of one run, and what the run needed that its recipe lacks."""

    def __init__(self, trace: BranchTrace, recipe: Recipe, inputs: Sequence[Any]) -> None:
        self.trace, self._recipe = trace, recipe
        self.is_complete = True
        self._inputs = dict(zip(recipe.inputs, inputs, strict=True))
        self._new_inputs: list[Expression] = []
        self._statics = set(recipe.statics)

    def stand_in(self, index: int, value: Any, tracer: Any) -> Any:
        return self._result(expressions.leaf(index), value, lambda: tracer, has_fixed_shape=True)

    def recipe(self) -> Recipe:
        """The recipe that would have served this run."""
        return self._recipe.extended(self._new_inputs, self._statics)

    def close(self) -> None:
        self._inputs.clear()

    def make_static(self, expression: Expression) -> None:
        if expression not in self._statics and self.trace.is_valid():
            self._statics.add(expression)
            self._discard_run()

    def input_for(self, expression: Expression, value: Any) -> Any:
        if (tracer := self._inputs.get(expression)) is None:
            self._new_inputs.append(expression)
            self._discard_run()
            tracer = self.trace.stage_value(value)
        return tracer

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls `function` on the values of stand-ins and constants."""
        args = tuple(self._value_if_static(x) for x in args)
        operands = [*args, *kwargs.values()]
        try:
            parts = [_expression_of(x) for x in operands]
            named = dict(zip(kwargs, parts[len(args) :], strict=True))
            expression = expressions.applied(function, parts[: len(args)], named)
            value = function(*map(_peek, args), **{k: _peek(x) for k, x in kwargs.items()})
        except Exception:
            # An operand is of another kind, or the error depends on the values.
            return function(*map(read, args), **{k: read(x) for k, x in kwargs.items()})
        if not expression.leaves:
            return value
        is_data = type(value) is bool or expressions.is_host_data(value)
        if not is_data or expression.size > _MAX_EXPRESSION_SIZE:
            for index in expression.leaves:
                self.make_static(expressions.leaf(index))
            return value
        on_device = None if kwargs else _on_device(self, function, args, value)
        is_fixed = all(x._has_fixed_shape for x in args if type(x) is HostTracer)
        return self._result(expression, value, on_device, bool(on_device) and is_fixed)

    def _result(
        self,
        expression: Expression,
        value: Any,
        on_device: Callable[[], Any] | None,
        has_fixed_shape: bool,
    ) -> Any:
        if expression in self._statics:
            return value
        on_device = on_device or functools.partial(self.input_for, expression, value)
        return HostTracer(self, expression, value, on_device, has_fixed_shape or not np.ndim(value))

    def _value_if_static(self, operand: Any) -> Any:
        if type(operand) is not HostTracer:
            return operand
        is_static = operand._expression in self._statics or not operand._trace.is_valid()
        return operand._host if is_static else operand

    def _discard_run(self) -> None:
        self.is_complete = False
        self.trace.keep_no_more_steps()


class HostTracer(BranchTracer):
    """A Python number or NumPy array to the user's code, and a tracer to JAX's."""

    __slots__ = ("_expression", "_has_fixed_shape", "_host", "_numbers", "_on_device", "_tracer")

    def __init__(
        self,
        numbers: Numbers,
        expression: Expression,
        value: Any,
        on_device: Callable[[], Any],
        has_fixed_shape: bool,
    ) -> None:
        fitting = value if expressions.fits_device(value) else 0
        internals.TracerBase.__init__(self, numbers.trace, jax.typeof(fitting))
        self._numbers, self._expression, self._host = numbers, expression, value
        self._on_device, self._has_fixed_shape = on_device, has_fixed_shape
        self._tracer: Any = None

    def __del__(self) -> None:
        """The plain tracer owns the register."""

    def plain(self) -> Any:
        """An ordinary tracer with its value."""
        if self._tracer is None:
            with internals.set_current_trace(self._trace):
                self._tracer = self._on_device()
        return self._tracer

    @property
    def __jax_array__(self) -> Any:
        """Makes what `jax.numpy` returns an ordinary tracer, whose arithmetic is JAX's."""
        return self.plain

    def to_concrete_value(self) -> Any:
        """`jnp.asarray` would return a tracer as it is, and converts one that has a value."""
        if internals.asks_in_array_constructor(sys._getframe(1)):
            return self._host
        return self.plain().to_concrete_value()

    @property
    def _value(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.plain()._value

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Makes `isinstance(x, float)` true in the user's code."""
        return type(self._host) if _is_called_by_user() else HostTracer

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or any(map(_is_jax_array, args)):
            kwargs = jax.tree.map(read, kwargs)
            return getattr(ufunc, method)(*map(read, args), **kwargs)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._numbers.apply(function, *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_called_by_user():
            return np.array(read(self), *args, **kwargs)
        return self.plain().__array__(*args, **kwargs)

    def __bool__(self) -> bool:
        if type(self._host) in (int, float):
            return self._convert(operator.truth, self._numbers.apply(operator.ne, self, 0))
        is_flag = type(self._host) is bool
        return self._convert(operator.truth, self if is_flag else self._numbers.apply(bool, self))

    def __index__(self) -> int:
        return self._integer(operator.index)

    def __int__(self) -> int:
        return self._integer(int)

    def __len__(self) -> int:
        self._fact("shape")
        return len(self._host)

    def __iter__(self) -> Iterator[Any]:
        return iter([self._numbers.apply(operator.getitem, self, i) for i in range(len(self))])

    def _integer(self, convert: Callable[[Any], int]) -> int:
        is_integer = type(self._host) is int
        return self._convert(convert, self if is_integer else self._numbers.apply(convert, self))

    def _convert(self, convert: Callable[[Any], Any], exact: Any) -> Any:
        """Reads a flag or an `int` on the device, so that a loop is cut at each trip."""
        if type(exact) is not HostTracer or not expressions.fits_device(exact._host):
            return convert(read(exact))
        if self._trace.is_valid():
            exact.plain()
        if self._numbers.is_complete and self._trace.is_valid():
            return convert(exact.plain())
        return convert(exact._host)

    def _fact(self, name: str) -> Any:
        """Its shape or size, which may depend on values, as after indexing with a mask."""
        if not self._has_fixed_shape:
            self._numbers.make_static(expressions.applied(np.shape, [self._expression], {}))
        return getattr(np.asarray(self._host), name)


def read(value: Any) -> Any:
    """The value of a stand-in, which becomes static. Anything else is returned as it is."""
    if type(value) is not HostTracer:
        return value
    value._numbers.make_static(value._expression)
    return value._host


def plain(value: Any) -> Any:
    return value.plain() if type(value) is HostTracer else value


def _peek(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_peek, value))
    if type(value) is slice:
        return slice(*_peek((value.start, value.stop, value.step)))
    return value._host if type(value) is HostTracer else value


def _pack(*items: Any) -> tuple[Any, ...]:
    return items


def _expression_of(value: Any) -> Expression:
    if type(value) is HostTracer:
        return value._expression
    if type(value) is tuple:
        return expressions.applied(_pack, [_expression_of(item) for item in value], {})
    if type(value) is slice:
        parts = value.start, value.stop, value.step
        return expressions.applied(slice, [_expression_of(part) for part in parts], {})
    return expressions.constant(value)


def _is_jax_array(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(map(_is_jax_array, value))
    return type(value) is not HostTracer and isinstance(value, jax.Array)


def _is_called_by_user() -> bool:
    """Whether the caller's caller is the user's code or a library's, as opposed to JAX's."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_GO_BETWEENS) and frame.f_back:
        frame = frame.f_back
    return not is_go_between(frame.f_code.co_filename)


# ---- Operations whose result on the device is the host's


def _on_device(
    numbers: Numbers, function: Callable[..., Any], args: Sequence[Any], result: Any
) -> Callable[[], Any] | None:
    """Returns what computes the result on the device, if nothing is lost by that."""
    values = [_peek(x) for x in args]
    if function in _COMPARISONS and all(map(_is_real, values)):
        if all(type(x) is int and expressions.fits_device(x) for x in values):
            return lambda: function(*map(plain, args))
        return lambda: function(_order(*[numbers.apply(_digits, x) for x in args]), 0)
    if function in _EXACT_IN_FLOAT32:
        is_exact = np.ndim(result) > 0 and all(map(_is_float32, [result, *values]))
    elif function is operator.getitem:
        is_exact = _is_basic_index(args[1])
    elif function in (getattr, _call_method):
        keeps_values = args[1] == "astype" and result.dtype == args[0].aval.dtype
        is_exact = keeps_values or args[1] in _REARRANGEMENTS
        is_exact &= not any(_expression_of(x).leaves or type(x) is str for x in args[2:])
    else:
        is_exact = False
    return (lambda: function(*map(plain, args))) if is_exact else None


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**53)


def _is_float32(value: Any) -> bool:
    return type(value) in (int, float) or getattr(value, "dtype", None) == np.float32


def _is_basic_index(index: Any) -> bool:
    if type(index) is tuple:
        return all(map(_is_basic_index, index))
    if type(index) is slice:
        return _is_basic_index((index.start, index.stop, index.step))
    return index is None or index is ... or type(index) is int


def _digits(number: float) -> np.ndarray:
    """Three numbers that are exact in float32, and that order all of Python's floats."""
    if not _is_real(number):
        raise TypeError("this number is not exact as a float")
    if math.isnan(number):
        return np.full(3, np.nan, np.float32)
    bits = int(np.float64(abs(number)).view(np.int64))
    sign = -1 if number < 0 else 1
    return np.array([sign * (bits >> shift & (2**21 - 1)) for shift in (42, 21, 0)], np.float32)


def _order(a: Any, b: Any) -> Any:
    """A number with the sign of the difference between two results of `_digits`."""
    return (jnp.sign(jnp.subtract(plain(a), plain(b))) * np.array([4, 2, 1], np.float32)).sum()


# ---- The operators and members of a stand-in


def _call_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: HostTracer, *others: Any) -> Any:
        args = (*others, self) if is_reflected else (self, *others)
        is_jaxs = any(map(_is_jax_array, others)) or not _is_called_by_user()
        if is_jaxs and self._trace.is_valid():
            return function(*map(plain, args))
        return self._numbers.apply(function, *args)

    return method


def _reader(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: HostTracer, *others: Any) -> Any:
        is_read = _is_called_by_user() or function is hash
        return function(read(self) if is_read else self.plain(), *others)

    return method


def _member(name: str) -> property:
    def get(self: HostTracer) -> Any:
        is_hosts = _is_called_by_user() and hasattr(self._host, name)
        if name in _SHAPES:
            return self._fact(name)
        if name in _TYPES:
            return getattr(self._host, name) if is_hosts else getattr(super(HostTracer, self), name)
        if not is_hosts:
            return getattr(self.plain(), name)
        if callable(getattr(self._host, name)):
            return functools.partial(call, self)
        return self._numbers.apply(getattr, self, name)

    def call(self: HostTracer, *args: Any, **kwargs: Any) -> Any:
        if _is_jax_array([*args, *kwargs.values()]):
            return getattr(self.plain(), name)(*args, **kwargs)
        return self._numbers.apply(_call_method, self, name, *args, **kwargs)

    return property(get)


def _define_members() -> None:
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
        function = getattr(operator, f"__{name}__")
        setattr(HostTracer, f"__{name}__", _operator(function))
        setattr(HostTracer, f"__r{name}__", _operator(function, is_reflected=True))
    unary = (operator.neg, operator.pos, operator.abs, operator.invert, operator.getitem)
    for function in (*_COMPARISONS, *unary, divmod, round, math.floor, math.ceil, math.trunc):
        setattr(HostTracer, f"__{function.__name__}__", _operator(function))
    for function in (float, complex, str, format, hash):
        setattr(HostTracer, f"__{function.__name__}__", _reader(function))
    for name in (*_MEMBERS, *_REARRANGEMENTS, *_SHAPES, *_TYPES):
        setattr(HostTracer, name, _member(name))


_define_members()
