"""The branch tree of one signature: its steps, and what the tracer must remember about them."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence

from .. import _ops
from .._base import forks
from .._base.types import Aval, Device, Leaf
from .._compile import Program, Target
from .families import Family, Variant
from .requests import Line, Request

# A node counts as one more towards `max_subgraphs` for each of these that it keeps.
_BYTES_PER_NODE = 16 * 1024


@dataclasses.dataclass(frozen=True, slots=True)
class Read:
    """How a node came about, to be checked when the function runs that far again."""

    request: Request
    position: tuple[int, int]  # How many values the run had made, and which one was asked for.
    fingerprint: int
    granted: frozenset[Request]  # Those of JAX's requests that were answered in that run.
    aval: Aval = None  # The guard's. A cut in a backward pass has none.


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One stretch: a Run, unless there is nothing to compute, and then a Switch or a Return."""

    first: _ops.Step
    last: _ops.Step
    outputs: range
    """The registers that it fills."""
    program: Program | None = None
    kept: Sequence[int] = ()
    """The slots of the stretch that go into those registers."""
    releases: Sequence[int] = ()
    arrays: Sequence[Leaf] = ()
    """The JAX arrays that it closes over."""
    has_effects: bool = False
    read: Read | None = None
    is_closed: bool = False
    """It takes no more children."""
    overflows: int = 0
    """How many calls have left the tree here."""
    # These are indices, as freeing a long chain of references would recurse.
    index: int = 0
    parent: int = 0
    outcome: bytes = b""
    """That of the parent's guard."""

    @property
    def line(self) -> Line | None:
        return self.read.request.line if self.read else None

    @property
    def switch(self) -> _ops.Switch:
        assert isinstance(self.last, _ops.Switch)
        return self.last


class Tree:
    """`devices` has each argument's if there are several. None leaves all placing to JAX."""

    def __init__(
        self,
        target: Target,
        devices: tuple[Device | None, ...] | None,
        avals: Sequence[Aval],
        donated: Sequence[int],
    ) -> None:
        self.target, self.devices, self.avals, self.donated = target, devices, avals, donated
        self.root = _ops.Switch()
        self.nodes = [Node(self.root, self.root, range(len(avals)))]
        """Parents come before their children."""
        self.size = 0
        self.has_failed_after_effects = False
        self.families: set[Family] = set()
        self.executables: set[Program] = set()
        self.variants_at: defaultdict[Hashable, set[Variant]] = defaultdict(set)
        self.arrays: dict[Hashable, Leaf] = {}
        """NumPy constants on the device, by content."""
        self._lock = forks.new_lock()

    def attach(self, parent: Node, outcome: bytes, node: Node, nbytes: int) -> bool:
        """Returns False if another thread has attached the same."""
        node.parent, node.outcome = parent.index, outcome
        with self._lock:
            # The list keeps the steps alive, so it must hold them before a walk can reach them.
            node.index = len(self.nodes)
            self.nodes.append(node)
            if isinstance(node.last, _ops.Switch):
                node.last.label = node.index
            if not parent.switch.add_path(outcome, node.first):
                self.nodes.pop()
                return False
            self.size += 1 + (nbytes + len(outcome)) // _BYTES_PER_NODE
        return True

    def path_to(self, index: int, outcome: bytes) -> list[tuple[Node, bytes]]:
        """Returns each node from the root on, with the outcome of its guard."""
        path = [(node := self.nodes[index], outcome)]
        while node.index:
            node, outcome = self.nodes[node.parent], node.outcome
            path.append((node, outcome))
        return path[::-1]
