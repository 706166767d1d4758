"""Turns a subgraph into a program: captures it on a back end, or says why it runs plain."""

from .back_ends import capture as capture
from .back_ends import doubtful_on as doubtful_on
from .back_ends import refused_on as refused_on
from .back_ends import started as started
from .cuda import between_captures as between_captures
from .program import Program as Program
from .store import Shelf as Shelf
from .subgraph import Placement as Placement
from .subgraph import Subgraph as Subgraph
from .subgraph import Target as Target
from .subgraph import Uncapturable as Uncapturable
