#include "python/call/layouts.h"

#include <structmember.h>

#include <cstring>
#include <utility>

namespace gtrees::python {
namespace {

// Returns zero unless the class has the name in `__slots__`, or inherits it from one that has.
Py_ssize_t offset_of(nb::handle type, nb::handle name) {
  const nb::object descriptor = nb::getattr(type, name, nb::none());
  if (Py_TYPE(descriptor.ptr()) != &PyMemberDescr_Type) return 0;
  const nb::object owner = descriptor.attr("__objclass__");
  const nb::str own_name(descriptor.attr("__name__"));
  auto* base = reinterpret_cast<PyTypeObject*>(owner.ptr());
  if (PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type.ptr()), base) == 0) return 0;
  const auto* member = static_cast<const PyMemberDef*>(PyType_GetSlot(base, Py_tp_members));
  for (; member != nullptr && member->name != nullptr; ++member) {
    if (std::strcmp(member->name, own_name.c_str()) != 0) continue;
    return member->type == T_OBJECT_EX && member->flags == 0 ? member->offset : 0;
  }
  return 0;
}

std::vector<Attribute> attributes(nb::handle type, nb::handle names) {
  std::vector<Attribute> result;
  for (const nb::handle name : names) result.emplace_back(type, name);
  return result;
}

}  // namespace

// Dictionaries find an interned name by its address.
Attribute::Attribute(nb::handle type, nb::handle name)
    : name_(checked(PyUnicode_InternFromString(nb::str(name).c_str()))),
      offset_(offset_of(type, name_)) {}

void Attribute::set(nb::handle object, nb::handle value) const {
  if (offset_ != 0) {
    Py_XDECREF(std::exchange(*slot_in(object), value.inc_ref().ptr()));
  } else if (PyObject_GenericSetAttr(object.ptr(), name_.ptr(), value.ptr()) != 0) {
    throw nb::python_error();
  }
}

nb::object Attribute::look_up(nb::handle object) const {
  PyObject* value = PyObject_GenericGetAttr(object.ptr(), name_.ptr());
  if (value == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(value);
}

const Layout& Layouts::learn(nb::handle type, nb::handle describe) {
  const nb::object given = describe(type);
  Layout layout{nb::cast<Layout::Kind>(given[0]), attributes(type, given[1]),
                attributes(type, given[2])};
  types_.push_back(nb::borrow(type));
  return by_type_.try_emplace(type.ptr(), std::move(layout)).first->second;
}

void bind_layouts(nb::module_& module) {
  nb::enum_<Layout::Kind>(module, "LayoutKind")
      .value("RULE", Layout::Kind::kRule)
      .value("FIELDS", Layout::Kind::kFields)
      .value("MAPPING", Layout::Kind::kMapping)
      .value("VARIABLE", Layout::Kind::kVariable)
      .value("FILTERED", Layout::Kind::kFiltered)
      .value("OBJECT", Layout::Kind::kObject)
      .value("RECORD", Layout::Kind::kRecord)
      .value("UNKNOWN", Layout::Kind::kUnknown);
}

}  // namespace gtrees::python
