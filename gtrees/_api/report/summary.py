"""Lays the report out, as text and as a picture."""

import dataclasses
import linecache
import textwrap
from collections.abc import Iterator

from ..._base.text import printable, quoted_for_dot
from . import causes, parts, unrouted
from .causes import MANY_COMPILES, Cause
from .functions import EAGER, Label, Row, census
from .lines import Amount, ledger
from .places import Place, with_short_paths

_WIDTH = 100
_MAX_LINES = 8
_MAX_FUNCTIONS = 10
_MAX_NAMES = 3
_MAX_CHARACTERS = 400
# Set-up code may call one operation with a few shapes, such as those of a model's layers.
_MANY_CALLS = 20


@dataclasses.dataclass
class Finding:
    """All that one line does for one cause."""

    place: Place
    cause: Cause
    amount: Amount = dataclasses.field(default_factory=Amount)
    names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """What JAX was asked for, by each library function or by the line itself, which is ""."""

    def facts(self) -> str:
        amount = self.amount
        parts = [_duration(amount.seconds)] if amount.seconds else []
        if amount.calls:
            parts.append(_estimate(amount.calls, "call", amount))
        if amount.compiles:
            is_all_known = amount.compile_seconds and not amount.seconds
            took = f" in {_duration(amount.compile_seconds)}" if is_all_known else ""
            counts = {"compile": amount.compiles - amount.loads, "cached compile": amount.loads}
            parts.append(" and ".join(_count(n, noun) for noun, n in counts.items() if n) + took)
        if amount.conversions:
            parts.append(f"{_estimate(amount.conversions, 'array', amount)} converted")
        groups = [
            " in ".join(filter(None, (_some(names, ", "), through)))
            for through, names in self.names.items()
        ]
        return f"{_some(groups, '; ')}: {', '.join(parts)}".removeprefix(": ")

    def is_set_up(self) -> bool:
        """Whether the line ran once, or spent its time on loads. Either needs no remedy."""
        amount = self.amount
        if self.cause is causes.FIRST_CALLS and amount.loads == amount.compiles:
            return True
        # A loop of one line is one visit too, but it has many calls.
        ran_once = amount.visits <= 1 and amount.calls + amount.conversions < _MANY_CALLS
        return ran_once and self.cause in (causes.COLD, causes.FIRST_CALLS, causes.UNROUTED)


class Summary:
    """`str()` gives the report on the whole process, and `to_dot()` the picture."""

    def __init__(self) -> None:
        self._whole, self._shares = parts.shares()
        rows = census.rows()
        self._eager = rows.pop(EAGER, Row())
        self._functions = sorted(rows.items(), key=lambda item: _badness(item[1]), reverse=True)
        self._findings: list[Finding] = []
        self._set_up: list[Finding] = []
        for each in _findings():
            (self._set_up if ledger.is_timing and each.is_set_up() else self._findings).append(each)
        self._warm_up = dataclasses.replace(ledger.warm_up)
        self._is_timed, self._limits = ledger.is_timing, " ".join(_limits())

    def __str__(self) -> str:
        sections = [
            self._time_table(),
            [*self._headline(), *self._warning()],
            self._function_table(),
            _lines(self._findings),
            _folded(self._set_up),
            _wrapped(self._limits),
        ]
        return "\n\n".join(filter(None, ("\n".join(map(printable, each)) for each in sections)))

    __repr__ = __str__

    def to_dot(self) -> str:
        """The functions and the lines in Graphviz's language. What goes to JAX is dashed."""
        nodes = [
            (
                [_title(label), _count(row.calls, "call"), *(each.why for each in row.causes())],
                bool(row.fallbacks),
            )
            for label, row in self._functions[:_MAX_FUNCTIONS]
        ]
        nodes += [
            ([_heading(each.place), each.facts(), each.cause.why], each.cause is not causes.HOT)
            for each in self._findings[:_MAX_LINES]
        ]
        title = quoted_for_dot("\n".join(self._headline()))
        text = ["digraph gtrees {", "  rankdir=LR;", "  node [shape=box];", f"  p [label={title}];"]
        for number, (texts, is_jaxs) in enumerate(nodes):
            label = quoted_for_dot("\n".join(line for each in texts for line in _wrapped(each)))
            style = "dashed" if is_jaxs else "solid"
            text += [f"  n{number} [label={label}, style={style}];", f"  p -> n{number};"]
        return "\n".join([*text, "}"])

    def _time_table(self) -> Iterator[str]:
        if self._shares:
            yield f"The run took {_duration(self._whole)}."
        for name, seconds, remark in self._shares:
            cells = f"{_cells(_duration(seconds))} {seconds / self._whole:4.0%}"
            yield f"{cells}  {name:<18}{remark}".rstrip()

    def _warning(self) -> list[str]:
        names = [
            _title(label)
            for label, row in self._functions
            if any(each.is_of_shapes for each in row.causes())
        ]
        names += [str(each.place) for each in self._findings if each.cause.is_of_shapes]
        text = f"Warning: changing shapes make these compile again and again: {_some(names, '; ')}"
        return _wrapped(text) if names else []

    def _headline(self) -> list[str]:
        calls = sum(row.calls for _, row in self._functions)
        own = sum(max(row.calls - row.fallbacks, 0) for _, row in self._functions)
        operations = _count(self._eager.calls - self._eager.fallbacks, "eager operation")
        text = (
            f"gtrees ran {own:,} of {_count(calls, 'call')} of jitted functions, and {operations}"
        )
        text += f" in {_duration(self._eager.seconds)}." if self._eager.seconds else "."
        if (warm_up := self._warm_up).calls:
            took = f" ({_duration(warm_up.seconds)})" if warm_up.seconds else ""
            calls = _estimate(warm_up.calls, "call", warm_up)
            text += f" Warming those up took {calls} in JAX{took}."
            text += " JAX's other eager work is listed by line."
        if self._eager.fallbacks and not self._is_timed:
            text += f" It left {self._eager.fallbacks:,} hot ones to JAX: {self._eager.reason}."
        return _wrapped(text)

    def _function_table(self) -> Iterator[str]:
        if not self._functions:
            return
        times = ("running", "compiling") if self._is_timed else ()
        yield "Functions, worst first"
        yield _cells("calls", "in JAX", "compiles", *times) + "  name, and first call"
        first_with: dict[Cause, Label] = {}
        for label, row in self._functions[:_MAX_FUNCTIONS]:
            # A function in pieces counts each plain piece.
            in_jax = min(row.fallbacks, row.calls)
            counts = (f"{each:,}" for each in (row.calls, in_jax, row.compiles))
            seconds = map(_duration, (row.seconds, row.compile_seconds) if times else ())
            yield f"{_cells(*counts, *seconds)}  {_title(label)}"
            for cause in row.causes():
                if (first := first_with.setdefault(cause, label)) == label:
                    yield from _advice(cause)
                else:
                    yield f"    Cause as for {_title(first)}."
        rest = self._functions[_MAX_FUNCTIONS:]
        yield from _rest([row.seconds + row.compile_seconds for _, row in rest])


def start_timing() -> None:
    """Times everything from now on, for `--report`."""
    ledger.start_afresh(is_timing=True)
    unrouted.watch_transformations(True)
    parts.watch_jax()


def _findings() -> list[Finding]:
    """Returns them worst first."""
    entries = sorted(ledger.entries.copy().items(), key=lambda item: -item[1].weight)
    # A jit converts its arguments before any of its Python runs, so that cause is less exact.
    unrouted_causes = (causes.EARLY_JIT, causes.UNROUTED)
    exact = {key.place: key.cause for key, _ in entries[::-1] if key.cause in unrouted_causes}
    found: dict[tuple[Place, Cause], Finding] = {}
    for key, amount in entries:
        cause = exact.get(key.place, key.cause) if key.cause is causes.CONVERTS else key.cause
        if cause is causes.COLD:
            cause = _why_cold(amount)
        finding = found.setdefault((key.place, cause), Finding(key.place, cause))
        finding.amount.add(amount)
        finding.names.setdefault(key.through, []).append(key.name)
    for each in found.values():
        amount = each.amount
        if each.cause is causes.OUTSIDE_JIT and _keeps_compiling(amount):
            each.cause = causes.RECOMPILES
        elif each.cause is causes.COLD and 2 * amount.compile_seconds > amount.seconds:
            each.cause = causes.FIRST_CALLS
    return sorted(found.values(), key=lambda each: -each.amount.weight)


def _why_cold(amount: Amount) -> Cause:
    """Takes one operation of one line. Set-up code has its few shapes in one visit to the line."""
    # One kind compiles again and again if its shapes depend on values, as a mask's do.
    if amount.recompiles + 1 >= MANY_COMPILES:
        return causes.CHANGING
    mostly_compiles = 2 * amount.compiles > amount.calls
    if mostly_compiles and min(amount.visits, amount.compiles) >= MANY_COMPILES:
        return causes.CHANGING
    if amount.calls >= _MANY_CALLS and _is_mostly_new(amount):
        return causes.CHANGING if mostly_compiles else causes.VARYING
    return causes.COLD


def _is_mostly_new(amount: Amount) -> bool:
    return 2 * amount.novel_calls > amount.calls >= MANY_COMPILES


def _keeps_compiling(amount: Amount) -> bool:
    """One call may compile many primitives, so compiles are the guide only if calls are unknown."""
    if amount.calls:
        return _is_mostly_new(amount)
    return 2 * amount.recompiles > amount.compiles >= MANY_COMPILES


def _badness(row: Row) -> tuple[float, bool, int, int]:
    """Without `--report` there are no times, so the rest decides."""
    can_be_mended = any(each.remedy != causes.NOTHING for each in row.causes())
    return row.seconds + row.compile_seconds, can_be_mended, row.fallbacks, row.calls


def _lines(findings: list[Finding]) -> Iterator[str]:
    if not findings:
        yield "No line needs a remedy." if ledger.entries else "No line was seen to go to JAX."
        return
    yield "Lines, worst first"
    first_with: dict[Cause, int] = {}
    for number, finding in enumerate(findings[:_MAX_LINES], 1):
        yield f"{number:2}. {_heading(finding.place)}"
        if (first := first_with.setdefault(finding.cause, number)) == number:
            yield from _wrapped(finding.facts(), "    ")
            yield from _advice(finding.cause)
        else:
            yield from _wrapped(f"{finding.facts()}. Cause as for {first}.", "    ")
    yield from _rest([each.amount.seconds for each in findings[_MAX_LINES:]])


def _folded(set_up: list[Finding]) -> list[str]:
    if not set_up:
        return []
    where = list(dict.fromkeys(str(each.place) for each in set_up))
    took = sum(max(each.amount.seconds, each.amount.compile_seconds) for each in set_up)
    return _wrapped(
        f"Set-up needs no remedy: {_duration(took)} in {_count(len(where), 'line')} that ran once "
        f"or only loaded from disk ({_some(where, ', ')})."
    )


def _rest(seconds: list[float]) -> Iterator[str]:
    if seconds:
        took = f", {_duration(sum(seconds))} in all" if any(seconds) else ""
        yield f"    and {len(seconds):,} more{took}"


def _limits() -> Iterator[str]:
    hidden = "JAX's own jitted functions, and others that gtrees does not route,"
    if not unrouted.sees_transformations():
        hidden = "jax.grad, lax.scan and all else that gtrees does not route"
    yield f"Calls of {hidden} are seen only when they compile,"
    yield "or are the first to give JAX one of gtrees' arrays."
    if ledger.is_timing:
        yield "Times are the host's. Those of functions and lines include compiles, cached or not."
        yield "A function's compiles include its loads from disk."
    else:
        yield "Run python -m gtrees --report for times and exact counts."
    if ledger.has_dropped:
        yield "There were too many lines, so the cheapest were dropped."


def _advice(cause: Cause) -> Iterator[str]:
    yield from _wrapped(with_short_paths(cause.why), "    Cause:  ")
    yield from _wrapped(cause.remedy, "    Remedy: ")


def _heading(place: Place) -> str:
    where = _shortened(str(place), 2 * _WIDTH)
    source = _shortened(linecache.getline(*place).strip(), max(_WIDTH - 6 - len(where), 40))
    return f"{where}  {source}".rstrip()


def _title(label: Label) -> str:
    name, place = label
    return _shortened(printable(name), _WIDTH // 2) + (f", {place}" if place else "")


def _some(names: list[str], separator: str) -> str:
    names = list(dict.fromkeys(filter(None, names)))
    return separator.join(names[:_MAX_NAMES] + ["..."] * (len(names) > _MAX_NAMES))


def _cells(*cells: str) -> str:
    return "".join(f" {each:>9}" for each in cells)


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _estimate(count: int, noun: str, amount: Amount) -> str:
    if amount.guesses > 0:
        count = round(count, 2 - len(str(count)))
    return ("over " if amount.open_ends else "about " * (amount.guesses > 0)) + _count(count, noun)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _wrapped(text: str, start: str = "") -> list[str]:
    return textwrap.wrap(
        _shortened(text, _MAX_CHARACTERS),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_on_hyphens=False,
    )
