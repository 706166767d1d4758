"""Names the parts of JAX that compute only from their arguments and from JAX's settings."""

# pyright: reportPrivateImportUsage=false

from typing import Any

import jax
from jax._src import core, dtypes

from .classes import jaxlib

PURE_PACKAGES = {
    "jax._src.image": "",
    "jax._src.lax": "empty empty2 rng_uniform",
    "jax._src.nn": "",
    "jax._src.numpy": """
        array_repr array_str empty empty_like from_dlpack frombuffer fromfile get_printoptions
        isscalar iterable load printoptions save savez set_printoptions
    """,
    "jax._src.ops": "",
    "jax._src.random.core": "",
    "jax._src.scipy": "",
    "jax._src.third_party.scipy": "",
    "jax._src.tree": "",
}
"""All functions of these are pure, except for those that are named."""

PURE_NAMES = {
    "jax._src.ad_checkpoint": "checkpoint checkpoint_name remat",
    "jax._src.api": """
        device_put eval_shape grad hessian jacfwd jacobian jacrev jit jvp linearize value_and_grad
        vjp vmap
    """,
    "jax._src.core": "typeof",
    "jax._src.custom_derivatives": "custom_jvp custom_vjp",
    "jax._src.dtypes": "canonicalize_dtype issubdtype result_type",
    "jax._src.flatten_util": "ravel_pytree",
    "jax._src.traceback_util": "api_boundary",
    "jax._src.tree_util": """
        register_pytree_with_keys register_static tree_all tree_flatten tree_flatten_with_path
        tree_leaves tree_leaves_with_path tree_map tree_map_with_path tree_reduce tree_structure
        tree_transpose tree_unflatten
    """,
    "jax._src.xla_bridge": "default_backend device_count devices local_devices",
}
"""Only the named functions of these are, with the functions that they return."""

CACHING = (
    *("jax._src.ad_checkpoint.", "jax._src.api.eval_shape", "jax._src.api.jit"),
    *("jax._src.lax.control_flow.", "jax._src.numpy.lax_numpy.piecewise"),
    *("jax._src.scipy.optimize.", "jax._src.scipy.sparse."),
)
"""Functions whose full names start so may remember a trace of a function that they are given."""

RANDOM_MODULE = "jax._src.random.core"

ScalarType: type = type(jax.numpy.float32)
JittedType: type = jaxlib.PjitFunction
PURE_CONSTANTS: tuple[Any, ...] = (core.no_axis_name, dtypes.finfo, dtypes.iinfo)

RULE_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    jax.custom_jvp: ("fun", "jvp", "nondiff_argnums", "symbolic_zeros"),
    jax.custom_vjp: ("fun", "fwd", "bwd", "nondiff_argnums", "symbolic_zeros"),
}
"""What decides the results of a function with a derivative rule of its own."""

JITTED_ATTRIBUTES = ("_fun",)
KEY_ATTRIBUTES = ("_impl", "_base_array")
KeyImpl: type = type(jax.random.key_impl.__globals__["prng"].prngs["threefry2x32"])
