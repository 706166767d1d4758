"""Finds the regions in XLA's optimized program that no result depends on.

XLA takes a mark for a side effect, so it keeps every region and all that goes into one. This
follows the results back to what they are computed from, one element of a tuple at a time. What it
does not know, it takes to need all of its operands.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from . import hlo

_LINE = re.compile(r" +(ROOT )?%(\S+) = .*?[\]})] ([a-z0-9-]+)\(([^)[]*)\)(.*)")
_NAME = re.compile(r"%([^ ,(){}]+)")
_INDEX = re.compile(r", index=(\d+)")
_BODY = re.compile(r"\b(?:body|calls|to_apply)=%([^ ,]+)")
_INNER_MARK = re.compile(rf'"{hlo.MARK}".*?\bnumber = (\d+).*?\brole = {hlo.Role.INSIDE}')


class _Instruction(NamedTuple):
    """One line of the text, with what stands inside its parentheses and what follows them."""

    opcode: str
    operands: str
    attributes: str


class _Need(NamedTuple):
    """A value that is needed. Without an element, all of it is."""

    computation: str
    name: str
    element: int | None = None


def unused_regions(text: str) -> frozenset[int]:
    """Returns the numbers of the loops and `case`s that XLA has kept only for their marks' sake."""
    if hlo.MARK not in text or (program := _Program.read(text)) is None:
        return frozenset()
    needed = {(each.computation, each.name) for each in program.needs()}
    used = {number for place, number in program.marks.items() if place in needed}
    return frozenset(program.marks.values()) - used


class _Program:
    """The instructions of each computation. Those of one that is called twice serve both calls."""

    def __init__(self) -> None:
        self.marks: dict[tuple[str, str], int] = {}
        """The number of each inner mark, by its computation and its name."""
        self._instructions: dict[tuple[str, str], _Instruction] = {}
        self._entry = ""
        self._roots: dict[str, str] = {}
        self._callers: dict[str, list[tuple[str, str]]] = {}
        self._marks_in: dict[str, list[str]] = {}

    @classmethod
    def read(cls, text: str) -> "_Program | None":
        """Returns None if the text has an unknown form, as any region might then be needed."""
        program = cls()
        for is_entry, computation, body in hlo.COMPUTATION.findall(text):
            program._entry = computation if is_entry else program._entry
            for line in body.splitlines():
                if (match := _LINE.fullmatch(line)) is None:
                    return None
                program._add(computation, match[2], _Instruction(*match.group(3, 4, 5)))
                if match[1]:
                    program._roots[computation] = match[2]
        are_in_loops = all(map(program._is_body_of_loop, program._marks_in))
        return program if are_in_loops and program._entry in program._roots else None

    def _is_body_of_loop(self, computation: str) -> bool:
        callers = self._callers.get(computation, ())
        return {self._instructions[each].opcode for each in callers} == {"while"}

    def _add(self, computation: str, name: str, instruction: _Instruction) -> None:
        self._instructions[computation, name] = instruction
        # Another instruction's name, as of one that has to come first, does no harm here.
        for callee in _NAME.findall(instruction.attributes):
            self._callers.setdefault(callee, []).append((computation, name))
        if mark := _INNER_MARK.search(instruction.attributes):
            self.marks[computation, name] = int(mark[1])
            self._marks_in.setdefault(computation, []).append(name)

    def needs(self) -> set[_Need]:
        found, waiting = set(), [self._root(self._entry)]
        while waiting:
            if (need := waiting.pop()) not in found:
                found.add(need)
                waiting.extend(self._sources(need))
        return found

    def _root(self, computation: str, element: int | None = None) -> _Need:
        return _Need(computation, self._roots[computation], element)

    def _sources(self, need: _Need) -> Iterator[_Need]:
        computation, name, element = need
        opcode, arguments, attributes = self._instructions[computation, name]
        if opcode == "parameter":
            yield from self._arguments(computation, int(arguments), element)
            return
        operands = [_Need(computation, each) for each in _NAME.findall(arguments)]
        callees = [each for each in _NAME.findall(attributes) if each in self._roots]
        body = _BODY.search(attributes)
        if opcode == "get-tuple-element" and (index := _INDEX.match(attributes)):
            yield operands[0]._replace(element=int(index[1]))
        elif opcode == "tuple" and element is not None:
            yield operands[element]
        elif opcode in ("call", "fusion") and body:
            yield self._root(body[1], element)
        elif opcode == "while" and body:
            yield operands[0]._replace(element=element)
            yield from (self._root(x, element if x == body[1] else None) for x in callees)
            # The inner mark's flag and link lead to all that decides how often a region runs.
            yield from (_Need(body[1], mark) for mark in self._marks_in.get(body[1], ()))
        else:
            yield from (*operands, *map(self._root, callees))

    def _arguments(self, computation: str, number: int, element: int | None) -> Iterator[_Need]:
        """Yields what the parameter of a computation is given. Other callers need all operands."""
        for caller, name in self._callers.get(computation, ()):
            opcode, arguments, _ = self._instructions[caller, name]
            if opcode == "while":
                yield _Need(caller, name, element)
            elif opcode in ("call", "fusion"):
                yield _Need(caller, _NAME.findall(arguments)[number], element)
