"""Passes that rewrite a subgraph's control flow, so that more of it can be captured."""

from .callbacks import without_rare_callbacks as without_rare_callbacks
from .flatten import flatten as flatten
from .unused import without_unused_loops as without_unused_loops
