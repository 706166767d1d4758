"""Rewrites a program's loops and branches, so that a capture shows their bodies.

XLA reads a loop's test or a branch's index on the host, which a capture cannot do. Only a loop
whose trip count it knows needs no read. So each body, a *region*, becomes a loop of exactly two
trips. A *mark* before it takes the flag that says whether the body is to run, and one inside says
whether it is to run again. XLA lays out memory as for any loop, so the same kernels are right for
any number of trips. ops/core/regions.h finds them in the capture, and CUDA's conditional nodes
run them as often as the flags say.

This works on the StableHLO that JAX gives XLA, as some loops appear only there, such as those of
`jax.random.gamma`.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._base.internals import ir, stablehlo
from .. import costs
from .hlo import MARK, Role

# MLIR's objects, whose classes have no type annotations.
_Block: TypeAlias = Any
_Operation: TypeAlias = Any
_Value: TypeAlias = Any
# Takes a region's carries, adds its operations, and returns the new carries and a loop's flag.
_Fill = Callable[[Sequence[_Value]], tuple[Sequence[_Value], _Value | None]]

# XLA merges counters of its usual types, and would then take the user's to stop after two trips.
_FIRST_TRIP = np.int16(-20_000)
_CONTROL_FLOW = ("stablehlo.case", "stablehlo.while")
_FREE = frozenset(
    {"stablehlo.broadcast_in_dim", "stablehlo.constant", "stablehlo.reshape", "stablehlo.return"}
)


def mark(module: Any, dropped: Container[int] = ()) -> None:
    """Changes the module in place. Short loops of a known length stay, and so get unrolled.

    Each `while` and `case` has a number, which its marks bear. Those that are `dropped` are taken
    out, as if their regions had made no trip.
    """
    with module.context:
        _unshare(ir.SymbolTable(module.operation), "main", {})
        _Marker(module, dropped).size_of_function("main")


def _unshare(functions: Any, name: str, seen: dict[str, bool]) -> bool:
    """Gives each call of a function with control flow a copy of its own, and so its own numbers.

    One call's loop may be unused while another's is not. Returns whether this function has any.
    """
    has_control_flow = False
    for operation in list(_nested(functions[name].operation)):
        has_control_flow |= operation.name in _CONTROL_FLOW
        if operation.name != "func.call":
            continue
        callee = operation.attributes["callee"].value
        if seen.get(callee):
            shared = functions[callee].operation
            callee = functions.insert(shared.clone(ip=ir.InsertionPoint(shared))).value
            operation.attributes["callee"] = ir.FlatSymbolRefAttr.get(callee)
        if callee not in seen:
            seen[callee] = _unshare(functions, callee, seen)
        has_control_flow |= seen[callee]
    return has_control_flow


class _Marker:
    """Works from the inside out. A *size* counts operations, with each unrolled trip."""

    def __init__(self, module: Any, dropped: Container[int]) -> None:
        self._functions, self._dropped = ir.SymbolTable(module.operation), dropped
        self._sizes: dict[str, int] = {}
        # The key is a first block, as an operation's hash changes with its operands.
        control_flow = (each for each in _nested(module.operation) if each.name in _CONTROL_FLOW)
        self._numbers = {_blocks(each)[0]: number for number, each in enumerate(control_flow)}

    def size_of_function(self, name: str) -> int:
        if name not in self._sizes:
            self._sizes[name] = self._size_of_block(_blocks(self._functions[name])[0])
        return self._sizes[name]

    def _size_of_block(self, block: _Block) -> int:
        return sum(map(self._size_of_operation, _operations(block)))

    def _size_of_operation(self, operation: _Operation) -> int:
        name = operation.name
        if name == "func.call":
            return self.size_of_function(operation.attributes["callee"].value)
        if name not in _CONTROL_FLOW:
            return name not in _FREE
        number = self._numbers.pop(_blocks(operation)[0])
        size = sum(map(self._size_of_block, _blocks(operation)))
        is_loop = name == "stablehlo.while"
        trips = _trip_count(operation) if is_loop else None
        is_dropped = number in self._dropped
        if trips is not None and costs.is_unrolled(trips, size) and not is_dropped:
            return trips * size
        with operation.location, ir.InsertionPoint(operation):
            results = (_loop if is_loop else _branches)(operation, None if is_dropped else number)
        for old, new in zip(operation.results, results, strict=True):
            old.replace_all_uses_with(new)
        operation.erase()
        return size


def _nested(operation: _Operation) -> Iterator[_Operation]:
    yield operation
    for block in _blocks(operation):
        for inner in _operations(block):
            yield from _nested(inner)


def _trip_count(loop: _Operation) -> int | None:
    """Recognizes the loop that JAX makes of a `scan`. XLA has the last word on the count."""
    test, trip = _blocks(loop)
    comparison = _producer(_results(test)[0], "stablehlo.compare")
    if comparison is None or "LT" not in str(comparison.attributes["comparison_direction"]):
        return None
    counter, limit = comparison.operands
    for argument, first, new in zip(test.arguments, loop.operands, _results(trip), strict=True):
        if argument == counter and (step := _producer(new, "stablehlo.add")):
            start, end = _number(first), _number(limit)
            if start is not None and end is not None and _number(step.operands[1]) == 1:
                return max(end - start, 0)
    return None


def _loop(loop: _Operation, number: int | None) -> Sequence[_Value]:
    """Without a number it makes no trip."""
    if number is None:
        return list(loop.operands)
    test, trip = _blocks(loop)

    def tested(carries: Sequence[_Value]) -> tuple[Sequence[_Value], _Value]:
        # XLA may compute a value anew for each of its uses, and round it differently each time.
        pairs = zip(carries, test.arguments, strict=True)
        carries = [_barrier(x) if list(at.uses) and not _is_integer(x) else x for x, at in pairs]
        return carries, _copy_of(test, carries)[0]

    def fill(carries: Sequence[_Value]) -> tuple[Sequence[_Value], _Value]:
        for argument, carry in zip(trip.arguments, carries, strict=True):
            argument.replace_all_uses_with(carry)
        return tested(_move_here(trip))

    return _region(Role.BEFORE_LOOP, number, *tested(list(loop.operands)), fill)


def _branches(case: _Operation, number: int | None) -> Sequence[_Value]:
    """The results are carried through one region for each branch, of which one runs, once.

    Without a number none runs.
    """
    (index,), blocks = case.operands, _blocks(case)
    if (known := 0 if len(blocks) == 1 else _number(index)) is not None:
        return _move_here(blocks[known if 0 <= known < len(blocks) else -1])
    for block in blocks:
        if all(each.name in _FREE for each in _operations(block)):
            _move_here(block)
    # A result starts as a value from outside that some branch returns, if there is one. Then that
    # branch may have nothing left to do, and the others can update the value in place.
    outside = [
        [None if _is_made_in(block, value) else value for value in _results(block)]
        for block in sorted(blocks, key=lambda block: len(block.operations))
    ]
    firsts = [
        next(filter(None, choices), None) or _uninitialized(result.type)
        for result, *choices in zip(case.results, *outside, strict=True)
    ]
    if number is None:
        return firsts
    busy = [i for i, block in enumerate(blocks) if not all(map(_is_same, _results(block), firsts))]
    if len(busy) > 1:
        index = _barrier(index)  # All flags must come from the same value.
    values: Sequence[_Value] = firsts
    for i in busy:
        flag = _is_taken(index, i, len(blocks))
        values = _region(Role.BEFORE_BRANCH, number, values, flag, _branch(blocks[i], firsts))
    return values


def _branch(block: _Block, firsts: Sequence[_Value]) -> _Fill:
    def fill(carries: Sequence[_Value]) -> tuple[Sequence[_Value], None]:
        # No other branch has run if this one does, so each carry still has its first value.
        same = {x: carry for x, carry in zip(firsts, carries, strict=True) if _number(x) is None}
        kept = list(map(_is_same, _results(block), firsts))
        for operation in _operations(block):
            _substitute(operation, same)
        results = zip(kept, carries, _move_here(block), strict=True)
        return [carry if is_kept else new for is_kept, carry, new in results], None

    return fill


def _is_taken(index: _Value, number: int, count: int) -> _Value:
    """An index that is out of range takes the last branch."""
    if number < count - 1:
        return _compare(index, "EQ", np.int32(number))
    return stablehlo.or_(
        _compare(index, "GE", np.int32(number)), _compare(index, "LT", np.int32(0))
    )


def _region(
    role: Role, number: int, firsts: Sequence[_Value], flag: _Value, fill: _Fill
) -> Sequence[_Value]:
    """The *link*, a byte that each mark passes on to the next, keeps the marks in their order."""
    operands = [_constant(_FIRST_TRIP), _mark(role, number, flag), *firsts]
    types = [each.type for each in operands]
    loop = stablehlo.WhileOp(types, operands)
    with ir.InsertionPoint(test := loop.cond.blocks.append(*types)):
        stablehlo.return_([_compare(test.arguments[0], "LT", _FIRST_TRIP + np.int16(2))])
    with ir.InsertionPoint(trip := loop.body.blocks.append(*types)):
        counter, link, *carries = trip.arguments
        carries, again = fill(carries)
        link = _mark(Role.INSIDE, number, _constant(np.int8(0)) if again is None else again, link)
        stablehlo.return_([stablehlo.add(counter, _constant(np.int16(1))), link, *carries])
    return list(loop.results)[2:]


def _mark(role: Role, number: int, flag: _Value, *link: _Value) -> _Value:
    labels = {"number": number, "role": role}
    in_place = stablehlo.OutputOperandAlias.get([], 1, [])
    return stablehlo.custom_call(
        [ir.RankedTensorType.get([], ir.IntegerType.get_signless(8))],
        [flag, *link],
        MARK,
        has_side_effect=True,
        backend_config=ir.DictAttr.get(
            {key: _integer_attribute(64, x) for key, x in labels.items()}
        ),
        api_version=_integer_attribute(32, 4),  # XLA's FFI.
        output_operand_aliases=ir.ArrayAttr.get([in_place] * len(link)),
    )


def _uninitialized(kind: Any) -> _Value:
    # Without a side effect XLA would merge two of them, and then copy one.
    return stablehlo.custom_call([kind], [], "AllocateBuffer", has_side_effect=True)


# ---- Reading and changing MLIR. New operations go to the current insertion point.


def _blocks(operation: _Operation) -> list[_Block]:
    return [block for region in operation.regions for block in region.blocks]


def _operations(block: _Block) -> list[_Operation]:
    return [each.operation for each in block.operations]


def _results(block: _Block) -> list[_Value]:
    return list(block.operations[len(block.operations) - 1].operands)


def _move_here(block: _Block) -> list[_Value]:
    """Leaves only the block's `return` behind, and returns its results."""
    for operation in _operations(block)[:-1]:
        ir.InsertionPoint.current.insert(operation.detach_from_parent())
    return _results(block)


def _copy_of(block: _Block, arguments: Sequence[_Value]) -> list[_Value]:
    copies = dict(zip(block.arguments, arguments, strict=True))
    for operation in _operations(block)[:-1]:
        _substitute(copy := operation.clone().operation, copies)
        copies.update(zip(operation.results, copy.results, strict=True))
    return [copies.get(result, result) for result in _results(block)]


def _substitute(operation: _Operation, new: dict[_Value, _Value]) -> None:
    for position, operand in enumerate(list(operation.operands)):
        if operand in new:
            operation.operands[position] = new[operand]
    for block in _blocks(operation):
        for inner in _operations(block):
            _substitute(inner, new)


def _is_made_in(block: _Block, value: _Value) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.block == block


def _producer(value: _Value, name: str) -> _Operation | None:
    operation = None if isinstance(value.owner, ir.Block) else value.owner.operation
    return operation if operation is not None and operation.name == name else None


def _is_integer(value: _Value) -> bool:
    kind = value.type.element_type
    return isinstance(kind, ir.IntegerType) and kind.width > 1


def _number(value: _Value) -> int | None:
    """Returns the value of a constant whole number."""
    constant = _producer(value, "stablehlo.constant")
    if constant is None or value.type.shape or not _is_integer(value):
        return None
    return int(constant.attributes["value"].get_splat_value().value)


def _is_same(a: _Value, b: _Value) -> bool:
    return a == b or (_number(a) is not None and _number(a) == _number(b))


def _constant(number: np.integer[Any]) -> _Value:
    return stablehlo.constant(ir.DenseElementsAttr.get(np.array(number), shape=[]))


def _integer_attribute(bits: int, number: int) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), int(number))


def _compare(value: _Value, direction: str, number: np.integer[Any]) -> _Value:
    direction = stablehlo.ComparisonDirectionAttr.get(direction)
    return stablehlo.compare(value, _constant(number), direction)


def _barrier(value: _Value) -> _Value:
    return stablehlo.OptimizationBarrierOp([value]).results[0]
