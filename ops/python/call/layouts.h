// Where the instances of a class keep their contents, so that a call can read them without Python.
// gtrees/_base/libraries/ knows the classes.
#pragma once

#include <unordered_map>
#include <vector>

#include "python/base/jax.h"

namespace gtrees::python {

// An attribute of one class's instances. It passes over the class's own `__getattr__` and
// `__setattr__`, and goes straight to the attribute's slot if it has one.
class Attribute {
 public:
  Attribute(nb::handle type, nb::handle name);

  nb::handle name() const { return name_; }
  // Returns null if the object has none.
  nb::object of(nb::handle object) const {
    return offset_ == 0 ? look_up(object) : nb::borrow(*slot_in(object));
  }
  // Returns null unless it is in a slot. The value lasts only until Python next runs.
  nb::handle peek(nb::handle object) const { return offset_ == 0 ? nullptr : *slot_in(object); }
  void set(nb::handle object, nb::handle value) const;

 private:
  nb::object look_up(nb::handle object) const;
  PyObject** slot_in(nb::handle object) const {
    return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

  nb::object name_;
  Py_ssize_t offset_;  // In bytes. Zero if it has no slot.
};

struct Layout {
  enum class Kind : uint8_t {
    kRule,      // Only the class's pytree rule knows, if it has one.
    kFields,    // `__dict__` holds `children` and `statics`. If it holds more, the rule runs.
    kMapping,   // The one child is a dictionary of the real children.
    kVariable,  // It has one child, and its one static attribute is a dictionary.
    kFiltered,  // In its one child, every leaf that is no array is static.
    // The rest are for objects that keep their identity. See form.h.
    kObject,   // Its one static attribute is a record of which others in `__dict__` hold data.
    kRecord,   // It has only static attributes.
    kUnknown,  // It cannot be checked.
  };

  Kind kind = Kind::kRule;
  std::vector<Attribute> children, statics;
};

// The layouts of the classes seen so far. It keeps the classes alive. Guarded by the GIL.
class Layouts {
 public:
  // Returns null for a new class. A layout lasts as long as the table.
  const Layout* find(nb::handle type) {
    if (type.is(latest_type_)) return latest_;
    const auto found = by_type_.find(type.ptr());
    if (found == by_type_.end()) return nullptr;
    latest_type_ = type;
    return latest_ = &found->second;
  }
  // Takes what `describe(type)` returns: the kind, the children's names and the static names.
  const Layout& learn(nb::handle type, nb::handle describe);

 private:
  std::unordered_map<PyObject*, Layout> by_type_;
  std::vector<nb::object> types_;
  nb::handle latest_type_;  // Layers of one class often come in a row.
  const Layout* latest_ = nullptr;
};

void bind_layouts(nb::module_& module);

}  // namespace gtrees::python
