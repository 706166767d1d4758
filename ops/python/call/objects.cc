#include "python/call/objects.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <optional>

#include "python/array/array.h"
#include "python/base/exit.h"
#include "python/base/recycler.h"
#include "python/base/slots.h"
#include "python/call/layouts.h"

namespace gtrees::python {
namespace {

constexpr int kMaxDepth = 500;

// What becomes of a value that holds no others.
enum class Role : uint8_t {
  kLeaf,    // It is a leaf.
  kData,    // It is a leaf, but inside a container it has the role that the mode gives.
  kEither,  // It is a leaf if it is an array, and static otherwise.
  kStatic,  // It is static. Only tuples, lists and dictionaries are looked into.
};

// 1, 1.0 and True are equal, but trace differently.
bool is_same(nb::handle a, nb::handle b) {
  return a.is(b) || (a.type().is(b.type()) && a.equal(b));
}

// One part of a form. What comes before it in the form decides all but its kind and count.
struct Item {
  bool operator==(const Item& other) const { return part == other.part && count == other.count; }

  Part part;
  bool takes_numbers;  // Whether a number in this leaf's place would be a leaf too.
  uint32_t count;
  const Layout* layout;  // Null unless its attributes are read one by one.
};

struct Form {
  bool operator==(const Form& other) const {
    return parts == other.parts && hashes == other.hashes &&
           std::ranges::equal(values, other.values, is_same);
  }

  std::vector<Item> parts;
  std::vector<nb::object> values;
  // Those of the static arguments. One that is changed in place equals itself, but for its hash.
  std::vector<Py_hash_t> hashes;
  size_t object_count = 0;
};

// Numbers objects in the order in which they are first seen. Once grown, it allocates nothing.
class Numbering {
 public:
  // Returns the object's index if it has one, and otherwise gives it the next and returns -1.
  int find_or_add(nb::handle object) {
    if (2 * objects_.size() >= slots_.size()) reserve(2 * objects_.size());
    int& index = slot_of(object);
    if (index >= 0) return index;
    index = static_cast<int>(objects_.size());
    objects_.push_back(nb::borrow(object));
    return -1;
  }
  void reserve(size_t count) {
    slots_.assign(std::bit_ceil(4 * count + 16), -1);
    for (size_t i = 0; i < objects_.size(); ++i) slot_of(objects_[i]) = static_cast<int>(i);
  }
  std::vector<nb::object>& objects() { return objects_; }
  void clear() {
    slots_.clear();
    objects_.clear();
  }

 private:
  int& slot_of(nb::handle object) {
    const uint64_t hash = reinterpret_cast<uintptr_t>(object.ptr()) * 0x9e3779b97f4a7c15U >> 32;
    for (uint64_t probe = hash;; ++probe) {
      int& index = slots_[probe & (slots_.size() - 1)];
      if (index < 0 || objects_[index].is(object)) return index;
    }
  }

  std::vector<int> slots_;  // Its size is a power of two.
  std::vector<nb::object> objects_;
};

bool is_array(nb::handle object) {
  return Py_TYPE(object.ptr()) == Array::type || has_type(object, jax().true_array) ||
         has_type(object, jax().key_array) || has_type(object, jax().ndarray);
}

bool is_number(nb::handle object) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  return type == &PyFloat_Type || type == &PyLong_Type || type == &PyBool_Type ||
         type == &PyComplex_Type ||
         PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(jax().numpy_scalar.ptr())) != 0;
}

nb::object take_tuple(std::vector<nb::object>& items) {
  nb::object tuple = checked(PyTuple_New(std::ssize(items)));
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, items[i].release().ptr());
  }
  return tuple;
}

// What a call's arguments hold besides their form.
struct Contents {
  void add_leaf(nb::handle leaf, bool is_donated) {
    (is_donated ? donated : kept).push_back(nb::borrow(leaf));
  }
  void clear() {
    numbering.clear();
    kept.clear();
    donated.clear();
  }

  Numbering numbering;
  std::vector<nb::object> kept, donated;
};

// One pass over the arguments of one call, which writes down their form.
class Reading {
 public:
  Reading(Contents& contents, Layouts& layouts, nb::handle describe, Role role_in_containers)
      : contents_(contents),
        layouts_(layouts),
        describe_(describe),
        role_in_containers_(role_in_containers) {}

  void add(Part part, Py_ssize_t count = 0, const Layout* layout = nullptr) {
    form.parts.push_back({part, false, static_cast<uint32_t>(count), layout});
  }
  void add_value(nb::handle value) { form.values.push_back(nb::borrow(value)); }

  // The caller keeps `object` alive: a pytree rule may run, and let other threads change anything.
  void add_tree(nb::handle object, Role role, int depth) {
    const PyTypeObject* type = Py_TYPE(object.ptr());
    const Role inner = role == Role::kData ? role_in_containers_ : role;
    if (depth > kMaxDepth || !is_known) {
      is_known = false;
    } else if (type == &PyTuple_Type || type == &PyList_Type) {
      const nb::object items = checked(PySequence_Tuple(object.ptr()));
      add(type == &PyTuple_Type ? Part::kTuple : Part::kList, PyTuple_Size(items.ptr()));
      add_children(items, inner, depth);
    } else if (type == &PyDict_Type) {
      add_items(Part::kDict, object, depth, [&](nb::handle /*key*/) { return inner; });
    } else if (role == Role::kStatic || object.is_none()) {
      add_static(object);
    } else if (is_array(object)) {
      add_leaf(object, role);
    } else {
      add_uncommon(object, role, depth);
    }
  }

  Form form;
  bool is_donating = false;
  bool is_known = true;  // Whether all that has been met can be checked.

 private:
  void add_static(nb::handle value) {
    add(Part::kStatic);
    add_value(value);
  }

  void add_leaf(nb::handle leaf, Role role) {
    add(Part::kLeaf, is_donating ? 1 : 0);
    form.parts.back().takes_numbers = role != Role::kEither;
    contents_.add_leaf(leaf, is_donating);
  }

  void add_children(nb::handle tuple, Role role, int depth) {
    const Py_ssize_t count = PyTuple_Size(tuple.ptr());
    for (Py_ssize_t i = 0; i < count; ++i) {
      add_tree(PyTuple_GetItem(tuple.ptr(), i), role, depth + 1);
    }
  }

  template <typename RoleOf>
  void add_items(Part part, nb::handle dictionary, int depth, RoleOf role_of,
                 nb::handle record_name = {}) {
    Py_ssize_t left = PyDict_Size(dictionary.ptr());
    add(part, left);
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dictionary.ptr(), &at, &key, &item) != 0; --left) {
      const nb::object name = nb::borrow(key);
      const nb::object value = nb::borrow(item);
      add_value(name);
      add_tree(value, key == record_name.ptr() ? Role::kData : role_of(key), depth + 1);
    }
    is_known &= left == 0;
  }

  const Layout& layout_of(nb::handle object) const {
    const Layout* layout = layouts_.find(object.type());
    return layout != nullptr ? *layout : layouts_.learn(object.type(), describe_);
  }

  nb::object required(nb::handle object, const Attribute& attribute) {
    nb::object value = attribute.of(object);
    is_known &= value.is_valid();
    return value.is_valid() ? std::move(value) : nb::none();
  }

  void add_uncommon(nb::handle object, Role role, int depth) {
    const Layout& layout = layout_of(object);
    const Role inner = role == Role::kData ? role_in_containers_ : role;
    if (layout.kind == Layout::Kind::kObject || layout.kind == Layout::Kind::kVariable) {
      add_mutable(object, layout, depth);
    } else if (layout.kind == Layout::Kind::kRecord) {
      add(Part::kRecord, std::ssize(layout.statics), &layout);
      add_value(object.type());
      for (const Attribute& each : layout.statics) add_value(required(object, each));
    } else if (layout.kind == Layout::Kind::kMapping) {
      add(Part::kMapping, 0, &layout);
      add_value(object.type());
      add_tree(required(object, layout.children[0]), inner, depth + 1);
    } else if (layout.kind == Layout::Kind::kUnknown) {
      is_known = false;
    } else if (const nb::object node = call(jax().flatten_one_level, object); !node.is_none()) {
      const nb::object children = checked(PySequence_Tuple(PyTuple_GetItem(node.ptr(), 0)));
      add(Part::kNode, PyTuple_Size(children.ptr()));
      add_value(object.type());
      add_value(PyTuple_GetItem(node.ptr(), 1));
      add_children(children, inner, depth);
    } else if (role == Role::kEither) {
      add_static(object);
    } else {
      is_known &= is_number(object);
      add_leaf(object, role);
    }
  }

  void add_mutable(nb::handle object, const Layout& layout, int depth) {
    if (const int index = contents_.numbering.find_or_add(object); index >= 0) {
      add(Part::kSeen, index);
      return;
    }
    add_value(object.type());
    if (layout.kind == Layout::Kind::kObject) {
      add_attributes(object, layout, depth);
      return;
    }
    add(Part::kVariable, 0, &layout);
    add_tree(required(object, layout.statics[0]), Role::kStatic, depth + 1);
    add_tree(required(object, layout.children[0]), Role::kLeaf, depth + 1);
  }

  void add_attributes(nb::handle object, const Layout& layout, int depth) {
    const nb::object attributes = checked(PyObject_GenericGetDict(object.ptr(), nullptr));
    if (layout.statics.empty()) {
      add_items(Part::kObject, attributes, depth, [](nb::handle) { return Role::kEither; });
      return;
    }
    const nb::object record = required(object, layout.statics[0]);
    const Layout& of_record = layout_of(record);
    const nb::object is_data = of_record.kind == Layout::Kind::kRecord
                                   ? required(record, of_record.statics[0])
                                   : nb::none();
    is_known &= Py_TYPE(is_data.ptr()) == &PyDict_Type;
    if (!is_known) return;
    const auto role_of = [&](nb::handle name) {
      return PyDict_GetItem(is_data.ptr(), name.ptr()) == Py_True ? Role::kData : Role::kStatic;
    };
    add_items(Part::kObject, attributes, depth, role_of, layout.statics[0].name());
  }

  Contents& contents_;
  Layouts& layouts_;
  nb::handle describe_;
  Role role_in_containers_;
};

// One pass over the arguments of one call, which compares all of them with a form. That is several
// times faster than to write theirs down. It may refuse arguments that a `Reading` finds alike.
//
// A comparison or a pytree rule may run Python, and so let other threads change anything. Each
// method therefore holds what it uses across one, and takes what nobody holds for it.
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

// Some of a function's parameters.
struct Selection {
  bool has(Py_ssize_t position, Py_ssize_t count) const {
    return std::ranges::any_of(
        positions, [&](Py_ssize_t each) { return each == position || each == position - count; });
  }
  bool has(nb::handle name) const { return PySet_Contains(names.ptr(), name.ptr()) == 1; }

  std::vector<Py_ssize_t> positions;  // May count from the end.
  nb::object names;                   // A frozenset.
};

// Reads the arguments of one function, and remembers their latest forms. Guarded by the GIL.
class ObjectReader {
 public:
  ObjectReader(nb::object describe, nb::object make_form, bool containers_hold_statics,
               Selection statics, Selection donated)
      : describe_(std::move(describe)),
        make_form_(std::move(make_form)),
        role_in_containers_(containers_hold_statics ? Role::kEither : Role::kLeaf),
        statics_(std::move(statics)),
        donated_(std::move(donated)) {}

  nb::object read(const nb::tuple& args, const nb::dict& kwargs) {
    const ExitGuard guard;
    static auto* const kContents = new Recycler<Contents>();
    const auto contents = kContents->borrow();
    std::shared_ptr<Entry> entry = entries_.empty() ? nullptr : entries_.front();
    std::optional<Form> form;
    try {
      if (!entry || !matches(*contents, entry->form, args, kwargs)) {
        contents->clear();
        form = form_of(*contents, args, kwargs);
        if (!form) return nb::none();
        entry = find(*form);
      }
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return nb::none();
    }
    const nb::object kept = take_tuple(contents->kept);
    const nb::object donated = take_tuple(contents->donated);
    if (form && !entry) entry = add(*form, nb::make_tuple(args, kwargs, kept, donated));
    return nb::make_tuple(entry->object, kept, donated, take_tuple(contents->numbering.objects()));
  }

  void write(const nb::tuple& objects, const nb::tuple& indices, const nb::tuple& values) {
    const Py_ssize_t count = PyTuple_Size(indices.ptr());
    if (count != PyTuple_Size(values.ptr()))
      throw std::invalid_argument("each index needs a value");
    for (Py_ssize_t i = 0; i < count; ++i) {
      const nb::handle object =
          PyTuple_GetItem(objects.ptr(), PyLong_AsSsize_t(PyTuple_GetItem(indices.ptr(), i)));
      if (!object.is_valid()) throw nb::python_error();
      const Layout* layout = layouts_.find(object.type());
      if (layout == nullptr || layout->kind != Layout::Kind::kVariable) {
        throw std::invalid_argument("only a variable that has been read takes a value");
      }
      layout->children[0].set(object, PyTuple_GetItem(values.ptr(), i));
    }
  }

  // Forgets all but the `count` forms that were used last.
  void keep_latest(size_t count) {
    while (entries_.size() > count) {
      const std::shared_ptr<Entry> oldest = std::move(entries_.back());
      entries_.pop_back();
    }
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(make_form_.ptr());
    for (const std::shared_ptr<Entry>& entry : entries_) {
      Py_VISIT(entry->object.ptr());
      for (const nb::object& value : entry->form.values) Py_VISIT(value.ptr());
    }
    return 0;
  }
  void clear() { keep_latest(0); }

 private:
  struct Entry {
    Form form;
    nb::object object;  // What Python has made of it.
  };

  bool matches(Contents& contents, const Form& form, const nb::tuple& args,
               const nb::dict& kwargs) const {
    Matching matching(contents, form);
    return matching.matches(args) && matching.matches(kwargs) &&
           (form.hashes.empty() || form.hashes == hashes_of(args, kwargs));
  }

  // Returns nothing if they cannot be checked.
  std::optional<Form> form_of(Contents& contents, const nb::tuple& args, const nb::dict& kwargs) {
    Reading reading(contents, layouts_, describe_, role_in_containers_);
    const auto role = [](bool is_static) { return is_static ? Role::kStatic : Role::kLeaf; };
    const Py_ssize_t count = PyTuple_Size(args.ptr());
    reading.add(Part::kTuple, count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      reading.is_donating = donated_.has(i, count);
      reading.add_tree(PyTuple_GetItem(args.ptr(), i), role(statics_.has(i, count)), 0);
    }
    reading.add(Part::kDict, PyDict_Size(kwargs.ptr()));
    for (const auto [name, value] : kwargs) {
      reading.is_donating = donated_.has(name);
      reading.add_value(name);
      reading.add_tree(value, role(statics_.has(name)), 0);
    }
    if (!reading.is_known) return {};
    reading.form.hashes = hashes_of(args, kwargs);
    reading.form.object_count = contents.numbering.objects().size();
    return std::move(reading.form);
  }

  std::vector<Py_hash_t> hashes_of(const nb::tuple& args, const nb::dict& kwargs) const {
    std::vector<Py_hash_t> hashes;
    const auto add = [&](nb::handle argument) {
      // For one without a hash, Python gives the reason.
      if (hashes.emplace_back(PyObject_Hash(argument.ptr())) == -1) PyErr_Clear();
    };
    const Py_ssize_t count = PyTuple_Size(args.ptr());
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (statics_.has(i, count)) add(PyTuple_GetItem(args.ptr(), i));
    }
    for (const auto [name, value] : kwargs) {
      if (statics_.has(name)) add(value);
    }
    return hashes;
  }

  // Comparing may run Python, and so let another thread change the entries.
  std::shared_ptr<Entry> find(const Form& form) {
    for (size_t i = 0; i < entries_.size(); ++i) {  // NOLINT(modernize-loop-convert)
      std::shared_ptr<Entry> entry = entries_[i];
      if (entry->form != form) continue;
      const auto at = std::ranges::find(entries_, entry);
      if (at != entries_.end()) std::rotate(entries_.begin(), at, at + 1);
      return entry;
    }
    return nullptr;
  }

  std::shared_ptr<Entry> add(const Form& form, nb::handle example) {
    nb::list parts;
    for (const Item& item : form.parts) parts.append(nb::make_tuple(item.part, item.count));
    auto entry = std::make_shared<Entry>(Entry{form, make_form_(parts, form.values, *example)});
    entries_.insert(entries_.begin(), entry);
    return entry;
  }

  nb::object describe_, make_form_;
  Role role_in_containers_;
  Selection statics_, donated_;
  Layouts layouts_;
  std::vector<std::shared_ptr<Entry>> entries_;  // The one used last comes first.
};

}  // namespace

void bind_objects(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  nb::enum_<Part>(module, "Part")
      .value("LEAF", Part::kLeaf)
      .value("STATIC", Part::kStatic)
      .value("TUPLE", Part::kTuple)
      .value("LIST", Part::kList)
      .value("DICT", Part::kDict)
      .value("MAPPING", Part::kMapping)
      .value("NODE", Part::kNode)
      .value("OBJECT", Part::kObject)
      .value("VARIABLE", Part::kVariable)
      .value("RECORD", Part::kRecord)
      .value("SEEN", Part::kSeen);
  nb::class_<ObjectReader>(module, "ObjectReader", collected<ObjectReader>())
      .def(
          "__init__",
          [](ObjectReader* self, nb::object describe, nb::object make_form,
             bool containers_hold_statics, std::vector<Py_ssize_t> static_positions,
             nb::object static_names, std::vector<Py_ssize_t> donated_positions,
             nb::object donated_names) {
            new (self)
                ObjectReader(std::move(describe), std::move(make_form), containers_hold_statics,
                             {std::move(static_positions), std::move(static_names)},
                             {std::move(donated_positions), std::move(donated_names)});
          },
          "describe"_a, "make_form"_a, "containers_hold_statics"_a, "static_positions"_a,
          "static_names"_a, "donated_positions"_a, "donated_names"_a,
          "`describe` gives a class's layout. `make_form` takes a new form's parts and values, "
          "the args and kwargs that have it, and their kept and donated leaves.")
      .def("read", &ObjectReader::read, "args"_a, "kwargs"_a,
           "Returns the form, the kept leaves, the donated leaves and the objects, or None if "
           "something cannot be checked.")
      .def("write", &ObjectReader::write, "objects"_a, "indices"_a, "values"_a,
           "Stores each value in the variable with that index among the objects.")
      .def("keep_latest", &ObjectReader::keep_latest, "count"_a);
}

}  // namespace gtrees::python
