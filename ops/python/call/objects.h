// Reads arguments that hold mutable objects, such as Flax's modules, and writes results into them.
//
// Each call reads every object in full, and so finds the arguments' form. See form.h.
#pragma once

#include "python/base/jax.h"

namespace gtrees::python {

void bind_objects(nb::module_& module);

}  // namespace gtrees::python
