#include "python/call/arguments.h"

#include <algorithm>

#include "core/hash.h"
#include "python/array/array.h"
#include "python/base/hooks.h"
#include "python/plan/draws.h"

namespace gtrees::python {
namespace {

// Deeper trees, and containers that hold themselves, are left to JAX.
constexpr int kMaxDepth = 500;

// No type or aval has one of these addresses.
constexpr uintptr_t kStatic = 1;
constexpr uintptr_t kNode = 2;
constexpr uintptr_t kLayout = 3;

// Never destroyed: it would be after the interpreter.
Layouts& layouts() {
  static auto* const kLayouts = new Layouts();
  return *kLayouts;
}

bool is_dictionary(nb::handle object) { return Py_TYPE(object.ptr()) == &PyDict_Type; }

bool is_python_scalar(const PyTypeObject* type) {
  return type == &PyFloat_Type || type == &PyLong_Type || type == &PyBool_Type ||
         type == &PyComplex_Type;
}

bool is_instance(nb::handle object, nb::handle type) {
  return PyType_IsSubtype(Py_TYPE(object.ptr()), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_before(nb::handle a, nb::handle b) {
  if (Py_TYPE(a.ptr()) != Py_TYPE(b.ptr())) return false;
  if (PyUnicode_CheckExact(a.ptr())) return PyUnicode_Compare(a.ptr(), b.ptr()) < 0;
  return PyLong_CheckExact(a.ptr()) && PyObject_RichCompareBool(a.ptr(), b.ptr(), Py_LT) == 1;
}

// Counts the children first, and then the static fields. Returns -1 if it is neither.
Py_ssize_t index_of_field(const Layout& layout, nb::handle name, Py_ssize_t guess) {
  const Py_ssize_t children = std::ssize(layout.children);
  const auto name_at = [&](Py_ssize_t i) {
    return (i < children ? layout.children[i] : layout.statics[i - children]).name();
  };
  if (name_at(guess).is(name)) return guess;
  const Py_ssize_t count = children + std::ssize(layout.statics);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (name_at(i).is(name)) return i;
  }
  for (Py_ssize_t i = 0; i < count && PyUnicode_CheckExact(name.ptr()); ++i) {
    if (PyUnicode_Compare(name_at(i).ptr(), name.ptr()) == 0) return i;
  }
  return -1;
}

}  // namespace

bool Key::operator==(const Key& other) const {
  return words == other.words &&
         std::ranges::equal(values, other.values,
                            [](nb::handle a, nb::handle b) { return a.is(b) || a.equal(b); });
}

void Arguments::flatten(nb::handle args, nb::handle kwargs, const StaticArguments& statics,
                        bool expect_plain, Py_ssize_t skipped) {
  expect_plain_ = expect_plain;
  const Py_ssize_t count = PyTuple_Size(args.ptr());
  is_filtered_ = false;
  add_word(count);
  for (Py_ssize_t i = skipped; i < count; ++i) {
    const auto names_this = [&](Py_ssize_t position) {
      return position == i || position == i - count;
    };
    if (std::ranges::any_of(statics.positions, names_this)) {
      add_static(PyTuple_GetItem(args.ptr(), i));
    } else {
      add_tree(PyTuple_GetItem(args.ptr(), i), 0);
    }
  }
  if (kwargs.is_valid() && PyDict_Size(kwargs.ptr()) != 0) add_dictionary(kwargs, statics.names, 0);
}

void Arguments::clear() {
  key_.hash = 0;
  key_.words.clear();
  key_.values.clear();
  identities_.clear();
  temporaries_.clear();
  leaves_.clear();
  has_tracer_ = false;
}

Key Arguments::key_to_keep() const {
  Key key = key_;
  for (const nb::handle object : identities_) key.pinned.push_back(nb::borrow(object));
  return key;
}

void Arguments::add_word(uintptr_t word) {
  key_.words.push_back(word);
  key_.hash = hash_combine(key_.hash, word);
}

void Arguments::add_identity(nb::handle object) {
  add_word(reinterpret_cast<uintptr_t>(object.ptr()));
  identities_.push_back(object);
}

void Arguments::add_hashed_value(nb::handle value) {
  key_.hash = hash_combine(key_.hash, nb::hash(value));
  key_.values.push_back(nb::borrow(value));
}

// 1, 1.0 and True are equal, but trace differently.
void Arguments::add_static(nb::handle value) {
  add_word(kStatic);
  add_identity(value.type());
  add_hashed_value(value);
}

void Arguments::add_leaf(nb::handle object, Leaf::Kind kind, Foreign* foreign) {
  leaves_.push_back({nb::borrow(object), kind, foreign});
}

// JAX interns avals, so an array's address-sized word stands for its shape, dtype and weak type.
void Arguments::add_tree(nb::handle object, int depth) {
  if (has_tracer_) return;
  if (depth > kMaxDepth) {
    PyErr_SetString(PyExc_RecursionError, "an argument is nested too deeply");
    throw nb::python_error();
  }
  PyObject* pointer = object.ptr();
  const PyTypeObject* type = Py_TYPE(pointer);
  if (type == Array::type) {
    add_identity(Array::from(object)->aval);
    add_leaf(object, Leaf::Kind::kPool);
  } else if (has_type(object, jax().true_array)) {
    Foreign* foreign = expect_plain_ ? nullptr : Foreign::find(object);
    add_identity(foreign != nullptr ? foreign->aval : call(jax().aval_of, object));
    add_leaf(object, Leaf::Kind::kForeign, foreign);
  } else if (type == &PyTuple_Type || type == &PyList_Type) {
    const nb::object items = checked(PySequence_Tuple(pointer));
    const Py_ssize_t count = PyTuple_Size(items.ptr());
    add_word(reinterpret_cast<uintptr_t>(type));
    add_word(count);
    for (Py_ssize_t i = 0; i < count; ++i) add_tree(PyTuple_GetItem(items.ptr(), i), depth + 1);
  } else if (type == &PyDict_Type) {
    add_dictionary(object, nb::handle(), depth);
  } else if (object.is_none()) {
    add_word(reinterpret_cast<uintptr_t>(type));
  } else if (is_filtered_ && is_python_scalar(type)) {
    add_static(object);
  } else if (is_python_scalar(type)) {
    add_word(reinterpret_cast<uintptr_t>(type));
    add_leaf(object, Leaf::Kind::kScalar);
  } else {
    add_uncommon(object, depth);
  }
}

void Arguments::add_dictionary(nb::handle dictionary, nb::handle static_names, int depth) {
  const size_t first_key = key_.values.size();
  const size_t first = temporaries_.size();
  if (!take_items_in_order(dictionary, PyDict_Size(dictionary.ptr()))) {
    take_sorted_items(dictionary);
  }
  const size_t count = temporaries_.size() - first;
  add_word(reinterpret_cast<uintptr_t>(&PyDict_Type));
  add_word(count);
  for (size_t i = 0; i < count; ++i) {
    const nb::handle key = key_.values[first_key + i];
    key_.hash = hash_combine(key_.hash, nb::hash(key));
    if (static_names.is_valid() && PySet_Contains(static_names.ptr(), key.ptr()) == 1) {
      add_static(temporaries_[first + i]);
    } else {
      add_tree(temporaries_[first + i], depth + 1);
    }
  }
}

// The dictionaries in a call's results are in order, and often are the next call's arguments.
bool Arguments::take_items_in_order(nb::handle dictionary, Py_ssize_t count) {
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t i = 0, at = 0; i < count; ++i) {
    if (PyDict_Next(dictionary.ptr(), &at, &key, &item) == 0 ||
        (i > 0 && !is_before(key_.values.back(), key))) {
      key_.values.resize(key_.values.size() - i);
      temporaries_.resize(temporaries_.size() - i);
      return false;
    }
    key_.values.push_back(nb::borrow(key));
    temporaries_.push_back(nb::borrow(item));
  }
  return true;
}

void Arguments::take_sorted_items(nb::handle dictionary) {
  const nb::object keys = checked(PyDict_Keys(dictionary.ptr()));
  if (PyList_Sort(keys.ptr()) != 0) throw nb::python_error();
  const Py_ssize_t count = PyList_Size(keys.ptr());
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* key = PyList_GetItem(keys.ptr(), i);
    temporaries_.push_back(checked(PyObject_GetItem(dictionary.ptr(), key)));
    key_.values.push_back(nb::borrow(key));
  }
}

void Arguments::add_uncommon(nb::handle object, int depth) {
  add_identity(object.type());
  const Layout* layout = layouts().find(object.type());
  if (layout != nullptr && add_by_layout(object, *layout, depth)) return;
  if (has_type(object, jax().ndarray)) {
    key_.values.push_back(nb::getattr(object, jax().dtype_name));
    add_hashed_value(nb::getattr(object, jax().shape_name));
    add_leaf(object, Leaf::Kind::kNumpy);
  } else if (has_type(object, jax().key_array)) {
    key_.values.push_back(nb::getattr(object, jax().key_impl_name));
    add_tree(nb::getattr(object, jax().key_data_name), depth + 1);
  } else if (is_instance(object, jax().numpy_scalar)) {
    add_leaf(object, Leaf::Kind::kNumpy);
  } else if (is_instance(object, jax().tracer)) {
    has_tracer_ = true;
  } else if (nb::isinstance<Generator>(object)) {
    // As a pytree node it would be left out of the hash, and all generators would collide.
    add_identity(object);
  } else {
    add_other(object, depth);
  }
}

void Arguments::add_other(nb::handle object, int depth) {
  const nb::object node = call(jax().flatten_one_level, object);
  if (node.is_none()) {
    if (is_filtered_) {
      add_static(object);
    } else {
      add_leaf(object, Leaf::Kind::kOther);
    }
    return;
  }
  // JAX keeps a registered class alive anyway, but not a namedtuple's.
  if (PyTuple_Check(object.ptr()) == 0 && layouts().find(object.type()) == nullptr &&
      add_by_layout(object, layouts().learn(object.type(), hooks::functions.layout_of), depth)) {
    return;
  }
  // The node's data may be unhashable.
  const nb::object children = checked(PySequence_Tuple(PyTuple_GetItem(node.ptr(), 0)));
  const Py_ssize_t count = PyTuple_Size(children.ptr());
  temporaries_.push_back(nb::borrow(object));
  key_.values.push_back(nb::borrow(PyTuple_GetItem(node.ptr(), 1)));
  add_word(kNode);
  add_word(count);
  for (Py_ssize_t i = 0; i < count; ++i) add_tree(PyTuple_GetItem(children.ptr(), i), depth + 1);
}

bool Arguments::add_by_layout(nb::handle object, const Layout& layout, int depth) {
  if (layout.kind == Layout::Kind::kRule) return false;
  if (layout.kind == Layout::Kind::kFields) return add_fields(object, layout, depth);
  const nb::object child = layout.children[0].of(object);
  if (!child.is_valid()) return false;
  if (layout.kind == Layout::Kind::kMapping && !is_dictionary(child)) return false;
  if (layout.kind == Layout::Kind::kVariable) {
    const nb::object metadata = layout.statics[0].of(object);
    if (!metadata.is_valid() || !is_dictionary(metadata)) return false;
    key_.values.push_back(checked(PyDict_Copy(metadata.ptr())));
  }
  const bool outside = is_filtered_;
  if (layout.kind == Layout::Kind::kFiltered) is_filtered_ = true;
  add_word(kLayout);
  add_tree(child, depth + 1);
  is_filtered_ = outside;
  return true;
}

bool Arguments::add_fields(nb::handle object, const Layout& layout, int depth) {
  const nb::object fields = checked(PyObject_GenericGetDict(object.ptr(), nullptr));
  const Py_ssize_t children = std::ssize(layout.children);
  const Py_ssize_t count = children + std::ssize(layout.statics);
  if (PyDict_Size(fields.ptr()) != count) return false;
  const size_t first = temporaries_.size();
  const size_t first_static = key_.values.size();
  temporaries_.resize(first + children);
  key_.values.resize(first_static + count - children);
  // No two keys are equal, so each field gets its value if each key is that of a field.
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t i = 0, at = 0; i < count; ++i) {
    const bool has_next = PyDict_Next(fields.ptr(), &at, &name, &value) != 0;
    const Py_ssize_t field = has_next ? index_of_field(layout, name, i) : -1;
    if (field < 0) {
      temporaries_.resize(first);
      key_.values.resize(first_static);
      return false;
    }
    (field < children ? temporaries_[first + field]
                      : key_.values[first_static + field - children]) = nb::borrow(value);
  }
  add_word(kLayout);
  for (Py_ssize_t i = 0; i < children; ++i) add_tree(temporaries_[first + i], depth + 1);
  return true;
}

}  // namespace gtrees::python
