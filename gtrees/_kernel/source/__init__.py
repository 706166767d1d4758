"""The third stage: renders a schedule as CUDA C++. No other stage knows the language."""

from .kernel import Source as Source
from .kernel import render as render
