// One pass over the arguments of one call, which compares all of them with a form. That is several
// times faster than to write theirs down. It may refuse arguments that a `Reading` finds alike.
//
// A comparison or a pytree rule may run Python, and so let other threads change anything. Each
// method therefore holds what it uses across one, and takes what nobody holds for it.
#pragma once

#include <algorithm>

#include "python/call/form.h"

namespace gtrees::python::forms {

class Matching {
 public:
  Matching(Contents& contents, const Form& form)
      : contents_(contents), item_(form.parts.data()), value_(form.values.data()) {
    contents.numbering.reserve(form.object_count);
  }

  [[gnu::always_inline]] bool matches(nb::handle object) {
    const Item& item = *item_++;
    if (item.part == Part::kStatic) return is_next_value(object);
    if (item.part == Part::kLeaf) return matches_leaf(object, item);
    return object.is_valid() && matches_parent(object, item);
  }

 private:
  [[gnu::always_inline]] bool is_next_value(nb::handle value) {
    const nb::handle expected = *value_++;
    return value.is(expected) || is_equal(value, expected);
  }
  [[gnu::noinline]] static bool is_equal(nb::handle value, nb::handle expected) {
    return value.is_valid() && is_same(nb::borrow(value), expected);
  }
  bool has_next_type(nb::handle object) { return object.type().is(*value_++); }

  bool matches_leaf(nb::handle object, const Item& item) {
    if (!object.is_valid()) return false;
    contents_.add_leaf(object, item.count != 0);
    return is_array(object) || (item.takes_numbers && is_number(object) &&
                                call(jax().flatten_one_level, object).is_none());
  }

  bool matches_parent(nb::handle object, const Item& item) {
    switch (item.part) {
      case Part::kTuple:
        return PyTuple_CheckExact(object.ptr()) && matches_children(nb::borrow(object), item);
      case Part::kList:
        return PyList_CheckExact(object.ptr()) &&
               matches_children(checked(PyList_AsTuple(nb::borrow(object).ptr())), item);
      case Part::kDict:
        return PyDict_CheckExact(object.ptr()) && matches_items(nb::borrow(object), item);
      case Part::kMapping:
        return has_next_type(object) &&
               matches_attribute(nb::borrow(object), item.layout->children[0]);
      case Part::kNode:
        return has_next_type(object) && matches_node(nb::borrow(object), item);
      case Part::kObject:
        return is_new(object) &&
               matches_items(checked(PyObject_GenericGetDict(object.ptr(), nullptr)), item);
      case Part::kVariable:
        return is_new(object) && matches_attribute(object, item.layout->statics[0]) &&
               matches_attribute(object, item.layout->children[0]);
      case Part::kRecord:
        return has_next_type(object) && matches_record(nb::borrow(object), *item.layout);
      case Part::kSeen:
        return object.is(contents_.numbering.objects()[item.count]);
      default:
        return false;
    }
  }

  // The numbering then holds it.
  bool is_new(nb::handle object) {
    return has_next_type(object) && contents_.numbering.find_or_add(object) < 0;
  }

  [[gnu::always_inline]] bool matches_attribute(nb::handle object, const Attribute& attribute) {
    const nb::handle value = attribute.peek(object);
    return value.is_valid() ? matches(value) : matches(attribute.of(object));
  }

  bool matches_record(nb::handle record, const Layout& layout) {
    return std::ranges::all_of(layout.statics, [&](const Attribute& attribute) {
      const nb::handle value = attribute.peek(record);
      return value.is_valid() ? is_next_value(value) : is_next_value(attribute.of(record));
    });
  }

  bool matches_node(nb::handle object, const Item& item) {
    const nb::object node = call(jax().flatten_one_level, object);
    return !node.is_none() && is_next_value(PyTuple_GetItem(node.ptr(), 1)) &&
           matches_children(checked(PySequence_Tuple(PyTuple_GetItem(node.ptr(), 0))), item);
  }

  bool matches_children(nb::handle tuple, const Item& item) {
    if (PyTuple_Size(tuple.ptr()) != item.count) return false;
    for (uint32_t i = 0; i < item.count; ++i) {
      if (!matches(PyTuple_GetItem(tuple.ptr(), i))) return false;
    }
    return true;
  }

  bool matches_items(nb::handle dictionary, const Item& item) {
    if (PyDict_Size(dictionary.ptr()) != item.count) return false;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t left = item.count, at = 0; left > 0; --left) {
      if (PyDict_Next(dictionary.ptr(), &at, &key, &value) == 0) return false;
      if (key != value_->ptr()) {
        if (!matches_item(key, nb::borrow(value))) return false;
        continue;
      }
      ++value_;
      if (!matches(value)) return false;
    }
    return true;
  }

  [[gnu::noinline]] bool matches_item(nb::handle key, nb::handle value) {
    return is_next_value(key) && matches(value);
  }

  Contents& contents_;
  const Item* item_;
  const nb::object* value_;
};

}  // namespace gtrees::python::forms
