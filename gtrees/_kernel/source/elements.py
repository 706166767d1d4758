"""Renders one element of a value: a load if it is stored, and otherwise all that is fused in it."""

from collections.abc import Sequence

from ..graph import BOOL, INDEX, Combiner, Kind, Node, Span, Value
from ..schedule.steps import Buffer, Schedule, Space
from . import spelling
from .writer import Index, Number, Writer, times, total

# A longer array in registers moves to the thread's own memory if its index is not known.
_MOST_PICKED = 16


class Elements:
    """It notes the buffers and the inputs that the source uses, and names them."""

    def __init__(self, schedule: Schedule, writer: Writer) -> None:
        self._schedule, self._writer = schedule, writer
        self.buffers: dict[Buffer, str] = {}
        self.inputs: dict[Value, str] = {}
        """These are the parameters and the constant arrays that are read from memory."""
        self.round: Number = 0
        """This says which of its own elements a lane is at."""

    def get(self, value: Value, index: Index = ()) -> str:
        """Returns a name or a literal. A scalar stands for all elements."""
        index, writer = index if value.shape else (), self._writer
        if (key := (value, index)) not in writer.known:
            if (buffer := self._schedule.buffers.get(value)) is not None:
                writer.known[key] = self.load(buffer, index)
            else:
                assert value.node is not None
                writer.known[key] = self.compute(value.node, index)
        return writer.known[key]

    def compute(self, node: Node, index: Index) -> str:
        writer, operands, result = self._writer, node.operands, node.results[0]
        match node.kind:
            case Kind.MAP:
                return self._map(node, [self.get(each, index) for each in operands])
            case Kind.TAKE:
                steps = (0 if axis is None else times(index[axis], by) for axis, by in node.detail)
                return self.get(operands[0], self.shifted(operands[1:], list(steps), index))
            case Kind.RESHAPE:
                flat = writer.flattened(index, result.shape)
                return self.get(operands[0], writer.unflattened(flat, operands[0].shape))
            case Kind.PLACE:
                return self._place(node, index)
            case Kind.IOTA:
                return str(index[0])
            case Kind.COORDINATE:
                return f"coordinate{node.detail}"
            case Kind.EMPTY:
                return f"{spelling.type_name(result.dtype)}()"
            case Kind.CONSTANT if all(isinstance(each, int) for each in index):
                return spelling.literal(node.detail[index], result.dtype)
            case _:
                return writer.let(result.dtype, self.input(result, index))

    def input(self, leaf: Value, index: Index) -> str:
        name = self.inputs.setdefault(leaf, f"input{len(self.inputs)}")
        return f"{name}[{self._writer.flattened(index, leaf.shape)}]"

    def shifted(self, starts: Sequence[Value], steps: Sequence[Number], index: Index) -> Index:
        """Adds each step to its start's element at `index`."""
        firsts = (self.get(each, index) for each in starts)
        pairs = zip(firsts, steps, strict=True)
        return tuple(total([int(first) if first.isdigit() else first, x]) for first, x in pairs)

    def _map(self, node: Node, operands: Sequence[str]) -> str:
        dtype = node.results[0].dtype
        text = spelling.function(node.detail, operands, node.operands[-1].dtype, dtype)
        return self._writer.let(dtype, text)

    def combine(self, combiner: Combiner, operands: Sequence[str]) -> list[str]:
        names = dict(zip(combiner.arguments, operands, strict=True))
        for node in combiner.block.nodes:
            inputs = [names.get(each) or self.get(each) for each in node.operands]
            names[node.results[0]] = self._map(node, inputs)
        return [names.get(each) or self.get(each) for each in combiner.block.results]

    def _place(self, node: Node, index: Index) -> str:
        """Outside its spans the piece is read at its first element, which is then not used."""
        (background, piece), writer = node.operands, self._writer
        conditions, inner = [], []
        for span, i, size in zip(node.detail, index, background.shape, strict=True):
            offset = total([i, -span.start])
            if isinstance(offset, int):
                if offset not in range(0, span.length * span.stride, span.stride):
                    return self.get(background, index)
                offset //= span.stride
            elif span.length < size:
                conditions.append(writer.let(BOOL, _is_inside(offset, span)))
                step = f"{offset} / {span.stride}" if span.stride > 1 else offset
                offset = span.length > 1 and writer.let(INDEX, f"{conditions[-1]} ? {step} : 0")
            inner += [offset] * (span.length > 1)
        element = self.get(piece, tuple(inner))
        if not conditions or background.made_by(Kind.EMPTY):
            return element
        other = self.get(background, index)
        return writer.let(piece.dtype, f"{' && '.join(conditions)} ? {element} : {other}")

    def load(self, buffer: Buffer, index: Index) -> str:
        name, position = self._locate(buffer, index)
        if self._is_picked(buffer, position):
            return self._writer.let(buffer.dtype, f"pick({name}, {position})")
        if buffer.space is Space.REGISTERS and isinstance(position, int):
            return f"{name}[{position}]" if buffer.shape else name
        return self._writer.let(buffer.dtype, f"{name}[{position}]")

    def store(self, buffer: Buffer, index: Index, element: str) -> None:
        name, position = self._locate(buffer, index)
        if self._is_picked(buffer, position):
            self._writer.line(f"put({name}, {position}, {element});")
        elif buffer.space is Space.REGISTERS and not buffer.shape:
            self._writer.line(f"{name} = {element};")
        else:
            self._writer.line(f"{self._guard(buffer)}{name}[{position}] = {element};")

    def _is_picked(self, buffer: Buffer, position: Number) -> bool:
        is_short = buffer.space is Space.REGISTERS and buffer.size <= _MOST_PICKED
        return is_short and isinstance(position, str)

    def _locate(self, buffer: Buffer, index: Index) -> tuple[str, Number]:
        schedule = self._schedule
        if buffer.space is Space.OUTPUT:
            (shape, coordinates), own = schedule.region.outputs[buffer.place], iter(index)
            index = tuple(next(own) if x is None else f"coordinate{x}" for x in coordinates)
            return f"output{buffer.place}", self._writer.flattened(index, shape)
        name = self.buffers.setdefault(buffer, f"b{len(self.buffers)}")
        if buffer.space is Space.LANES:
            return name, self.round
        return name, times(self._writer.flattened(index, buffer.shape), stride(buffer, schedule))

    def _guard(self, buffer: Buffer) -> str:
        """Members that agree on an output leave it to the first of them."""
        if buffer.space is not Space.OUTPUT:
            return ""
        region = self._schedule.region
        others = set(range(len(region.batch))) - set(region.outputs[buffer.place].coordinates)
        return "".join(f"if (coordinate{number} == 0) " for number in sorted(others))


def stride(buffer: Buffer, schedule: Schedule) -> int:
    """Members of one lane each interleave their elements, so that a warp reads neighbours."""
    strides = {Space.SHARED: schedule.teams, Space.SCRATCH: schedule.region.members}
    return strides.get(buffer.space, 1) if schedule.team.lanes == 1 else 1


def _is_inside(offset: str, span: Span) -> str:
    text = f"u32({offset}) < {span.length * span.stride}"
    return text if span.stride == 1 else f"{text} && {offset} % {span.stride} == 0"
