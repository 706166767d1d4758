"""The StableHLO that JAX gives XLA, for a pass that changes it."""

# pyright: reportPrivateImportUsage=false

from typing import Any

from jax._src.lib.mlir import ir as _ir
from jax._src.lib.mlir.dialects import hlo as _stablehlo

# These are generated bindings, which a type checker cannot follow.
ir: Any = _ir
stablehlo: Any = _stablehlo


def module_of(lowered: Any) -> Any:
    """Returns the very module that `lowered.compile` will compile, and not a copy."""
    return lowered.compiler_ir("stablehlo")
