"""Adds, changes and removes settings before its imports, of which a library's is the first."""

import os
import sys

print([name for name in ("gtrees", "jax", "jaxlib", "numpy") if name in sys.modules])
del os.environ["JAX_ENABLE_X64"]
os.environ["JAX_DEFAULT_PRNG_IMPL"] = "rbg"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "0"  # JAX reads no such variable.


def main():
    import equinox
    import jax
    from witness import launching

    with launching("Equinox"):
        y = equinox.filter_jit(lambda x: x + 1)(jax.numpy.ones(2))
    print(y.dtype, jax.config.jax_default_prng_impl, jax.config.jax_numpy_rank_promotion)
    print(jax.config.values["jax_cpu_enable_async_dispatch"])
    print(bool(equinox.tree_equal(y, jax.numpy.full(2, 2, y.dtype), typematch=True)))


main()
