// Copies of arrays that need no executable: to the host, to another device, and to another length.
#pragma once

#include "python/array/leaf.h"

namespace gtrees::python {

// Waits for the array's bytes. Returns false if only JAX can read them. For `layout`, see
// Foreign::prepare.
bool copy_to_host(void* to, const Leaf& leaf, size_t nbytes, nb::handle layout);

// Returns an uncommitted copy in the device's pool, or null if JAX must make it.
nb::object copy_to(Device& device, const Leaf& leaf, nb::handle aval, size_t nbytes,
                   nb::handle layout);

// Returns a copy of a value in the device's pool, or null if there is no room.
Hold copy_of(Device& device, const Block& block);

void bind_copies(nb::module_& module);

}  // namespace gtrees::python
