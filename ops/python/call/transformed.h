// A function under one of JAX's transformations. If it has a form that was proved pure, a call
// runs none of its Python. gtrees/_api/grad/transformed.py has the other half.
#pragma once

#include "python/base/jax.h"

namespace gtrees::python {

void bind_transformed(nb::module_& module);

}  // namespace gtrees::python
