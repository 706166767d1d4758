#include "python/call/transformed.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "python/base/exit.h"
#include "python/base/hooks.h"
#include "python/base/slots.h"
#include "python/call/watch.h"

namespace gtrees::python {
namespace {

// A watch, and the function that takes the leaves which it collects.
struct Shortcut {
  nb::object watch;
  nb::object function;
};

// The shortcuts of all functions with one code and one transformation. Guarded by the GIL.
struct Site {
  void add(const Watch& watch, nb::object function) {
    shortcuts.insert(shortcuts.begin(), {nb::find(watch), std::move(function)});
  }

  void remove(nb::handle function) {
    const auto found = std::ranges::find_if(
        shortcuts, [&](const Shortcut& each) { return each.function.is(function); });
    if (found == shortcuts.end()) return;
    // Freeing it may run Python, which must find the list whole.
    const Shortcut removed = std::move(*found);
    shortcuts.erase(found);
  }

  int traverse(visitproc visit, void* arg) const {
    for (const Shortcut& each : shortcuts) {
      Py_VISIT(each.watch.ptr());
      Py_VISIT(each.function.ptr());
    }
    return 0;
  }
  void clear() { const auto dropped = std::exchange(shortcuts, {}); }

  std::vector<Shortcut> shortcuts;  // The one that was used last comes first.
};

struct Transformed {
  nb::object call(nb::handle self, nb::handle given, nb::handle keywords) const {
    const nb::object args = PyTuple_Size(bound.ptr()) == 0
                                ? nb::borrow(given)
                                : checked(PySequence_Concat(bound.ptr(), given.ptr()));
    const nb::object kwargs = keywords.is_valid() ? nb::borrow(keywords) : nb::dict();
    Shortcut shortcut;
    const nb::object leaves = find(args, kwargs, shortcut);
    if (!leaves.is_valid()) return hooks::kMissed(self, args, kwargs);
    nb::object failure;
    try {
      return checked(PyObject_Call(shortcut.function.ptr(), leaves.ptr(), nullptr));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      failure = nb::borrow(error.value());
    }
    return hooks::kFailed(self, shortcut.function, failure, args, kwargs);
  }

  // Returns the leaves and sets `found`, or returns null.
  nb::object find(nb::handle args, nb::handle kwargs, Shortcut& found) const {
    if (!python::call(jax().setting_value, jax().settings[0]).is(jax().top_level_trace)) return {};
    std::vector<Shortcut>& shortcuts = nb::inst_ptr<Site>(site)->shortcuts;
    const std::array<nb::handle, 3> roots{fun, args, kwargs};
    // A watch may run Python, and another thread may change the list meanwhile.
    for (size_t i = 0; i < shortcuts.size(); ++i) {
      found = shortcuts[i];
      nb::object leaves = nb::inst_ptr<Watch>(found.watch)->read(roots);
      if (!leaves.is_valid()) continue;
      if (i > 0 && i < shortcuts.size()) {
        const auto used = shortcuts.begin() + static_cast<Py_ssize_t>(i);
        std::rotate(shortcuts.begin(), used, used + 1);
      }
      return leaves;
    }
    return {};
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(site.ptr());
    Py_VISIT(fun.ptr());
    Py_VISIT(bound.ptr());
    return 0;
  }

  nb::object site;
  nb::object fun;
  nb::tuple bound;  // The leading arguments that `bind` has fixed.
};

PyObject* call_transformed(PyObject* self, PyObject* args, PyObject* kwargs) noexcept {
  const ExitGuard guard;
  try {
    if (!nb::inst_ready(self)) throw std::runtime_error("the function has not been initialized");
    return nb::inst_ptr<Transformed>(self)->call(self, args, kwargs).release().ptr();
  } catch (...) {
    raise_current_exception();
    return nullptr;
  }
}

}  // namespace

void bind_transformed(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  nb::class_<Site>(module, "Site", collected<Site>())
      .def(nb::init<>())
      .def("_add", &Site::add, "watch"_a, "function"_a)
      .def("_remove", &Site::remove, "function"_a);
  nb::class_<Transformed>(
      module, "Transformed",
      collected<Transformed>({{Py_tp_call, reinterpret_cast<void*>(call_transformed)}}))
      .def(
          "__init__",
          [](Transformed* self, const Site& site, nb::object fun, nb::tuple bound) {
            new (self) Transformed{nb::find(site), std::move(fun), std::move(bound)};
          },
          "site"_a, "fun"_a, "bound"_a)
      .def_ro("_site", &Transformed::site)
      .def_ro("_fun", &Transformed::fun)
      .def_ro("_bound", &Transformed::bound);
}

}  // namespace gtrees::python
