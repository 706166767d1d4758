"""The second stage: divides a member's work into stages, gives them storage, and adds barriers."""

from .estimate import in_graph as in_graph
from .estimate import in_kernel as in_kernel
from .scheduler import schedule as schedule
from .steps import Card as Card
from .steps import Schedule as Schedule
from .steps import Team as Team
