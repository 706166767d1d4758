#include "python/call/operation.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/hash.h"
#include "python/array/array.h"
#include "python/base/exit.h"
#include "python/base/hooks.h"
#include "python/base/observers.h"
#include "python/base/recycler.h"
#include "python/base/slots.h"
#include "python/call/operands.h"

namespace gtrees::python {
namespace {

constexpr size_t kMaxContexts = 32;

// What is known of the calls that have one key.
struct Kind {
  std::vector<nb::object> named;
  uint64_t calls = 0;
  double seconds = 0;  // What JAX has spent on them.
  uint64_t last_call = 0;
  bool is_decided = false;
  // Once it is decided, one of these three is set.
  nb::object function;
  uint64_t fixed = 0;  // The numbers whose values tell the next, narrower kinds apart.
  nb::object refusal;  // Why its calls stay with JAX.
  nb::dict notes;      // These two belong to the hooks.
  nb::list begun;
};

// A kind has passed a mark once it has had as many calls, and JAX has spent as long on them.
struct Mark {
  bool is_passed_by(const Kind& kind) const {
    return kind.calls >= calls && kind.seconds >= seconds;
  }

  uint64_t calls = 1;
  double seconds = 0;
};

// Why a call goes to JAX. The hook `left_to_jax` lists the words.
struct Miss {
  const char* word = nullptr;  // Null for a call that is traced, or that JAX itself makes.
  std::shared_ptr<Kind> kind;
};

// The kinds of all operations. Guarded by the GIL, which freeing a kind may release.
class Table {
 public:
  std::shared_ptr<Kind> find_or_add(const Operands& operands) {
    if (kinds_.size() >= limit) drop_older_half();
    std::shared_ptr<Kind>& kind = kinds_[operands.key];
    if (!kind) kind = std::make_shared<Kind>(Kind{.named = operands.named});
    kind->last_call = ++clock_;
    return kind;
  }

  // Returns a number that has never stood for other settings.
  uint64_t number_of(const Context& context) {
    for (size_t i = contexts_.size(); i > 0; i = std::min(i - 1, contexts_.size())) {
      const auto known = contexts_[i - 1];
      if (known->first == context) return known->second;
    }
    const uint64_t number = ++clock_;
    contexts_.push_back(std::make_shared<Numbered>(context, number));
    if (contexts_.size() <= kMaxContexts) return number;
    const auto oldest = contexts_.front();
    contexts_.erase(contexts_.begin());
    return number;
  }

  void clear() { const auto dropped = std::exchange(kinds_, {}); }
  size_t size() const { return kinds_.size(); }

  Mark few_calls;  // A kind is hot once it has passed either of these two.
  Mark many_calls;
  uint64_t misses_to_skip = 0;  // Before the hook `left_to_jax` hears of the next.
  size_t limit = 0;
  bool is_stopped = false;
  nb::object serves_module;
  std::vector<nb::object> settings;  // Those that eager code reads, and a Context lacks.

 private:
  using Words = std::vector<uintptr_t>;
  using Numbered = std::pair<Context, uint64_t>;
  struct Hash {
    size_t operator()(const Words& words) const {
      return std::accumulate(words.begin(), words.end(), uint64_t{0}, hash_combine);
    }
  };

  void drop_older_half() {
    std::vector<std::shared_ptr<Kind>> all;
    all.reserve(kinds_.size());
    for (const auto& [key, kind] : kinds_) all.push_back(kind);
    if (all.empty()) return;
    const auto middle = all.begin() + ((std::ssize(all) - 1) / 2);
    std::ranges::nth_element(all, middle, {}, &Kind::last_call);
    const uint64_t newest = (*middle)->last_call;
    std::erase_if(kinds_, [&](const auto& entry) { return entry.second->last_call <= newest; });
  }

  std::unordered_map<Words, std::shared_ptr<Kind>, Hash> kinds_;
  std::vector<std::shared_ptr<Numbered>> contexts_;
  uint64_t clock_ = 0;
};

Table& table() {
  static auto* const kTable = new Table();
  return *kTable;
}

// Whether the innermost Python frame belongs to code that may be given arrays in the pool.
bool serves_caller() {
  static const nb::handle kName = PyUnicode_InternFromString("__name__");
  PyObject* globals = PyEval_GetGlobals();
  PyObject* name = globals == nullptr ? nullptr : PyDict_GetItem(globals, kName.ptr());
  return name == nullptr || ask(table().serves_module, name);
}

struct Lookup {
  void clear() {
    operands.clear();
    context.clear();
  }

  Operands operands;
  Context context;
};

struct Operation {
  nb::object run(nb::handle self, nb::handle args, nb::handle kwargs) const {
    const ExitGuard guard;
    Miss miss;
    try {
      if (nb::object results = launch(self, args, kwargs, miss); results.is_valid()) return results;
    } catch (const nb::python_error& error) {
      // An operation has no effects, so JAX can run it again and raise the error in its own words.
      if (!error.matches(PyExc_Exception)) throw;
      miss.word = "raised";
    }
    if (miss.word == nullptr) return leave_to_jax(args, kwargs);
    const Stopwatch stopwatch;
    nb::object results = leave_to_jax(args, kwargs);
    const double seconds = stopwatch.seconds();
    // The first call has usually compiled, and any other may have waited for earlier work.
    if (miss.kind && miss.kind->calls > 1) {
      const Mark& few = table().few_calls;
      miss.kind->seconds += std::min(seconds, few.seconds / static_cast<double>(few.calls));
    }
    if (ExitGuard::nesting() > 1) return results;
    if (table().misses_to_skip == 0) {
      tell(self, args, kwargs, miss, seconds);
    } else {
      --table().misses_to_skip;
    }
    return results;
  }

  [[gnu::noinline]] static void tell(nb::handle self, nb::handle args, nb::handle kwargs,
                                     const Miss& miss, double seconds) {
    const Kind kind = miss.kind ? *miss.kind : Kind();
    keep_record([&] {
      const nb::object why = kind.refusal.is_valid() ? kind.refusal : nb::str(miss.word);
      const nb::object keywords = kwargs.is_valid() ? nb::borrow(kwargs) : nb::dict();
      table().misses_to_skip = nb::cast<uint64_t>(
          hooks::kLeftToJax(self, why, args, keywords, seconds, kind.calls, kind.notes));
    });
  }

  // Returns null if the call is for JAX.
  nb::object launch(nb::handle self, nb::handle args, nb::handle kwargs, Miss& miss) const {
    static auto* const kLookups = new Recycler<Lookup>();
    if (!call(jax().setting_value, jax().settings[0]).is(jax().top_level_trace)) return {};
    if (table().is_stopped || !serves_caller()) return {};
    const auto missed = [&](const char* word) {
      miss.word = word;
      return nb::object();
    };
    if (forbids_transfers(jax().guard_to_device)) return missed("setting");
    const auto lookup = kLookups->borrow();
    Operands& operands = lookup->operands;
    lookup->context.read();
    operands.key = {number, table().number_of(lookup->context)};
    for (const nb::object& setting : table().settings) {
      if (!operands.read_setting(setting)) return missed("setting");
    }
    if (!operands.read(args, kwargs)) return missed("arguments");
    std::shared_ptr<Kind> kind = table().find_or_add(operands);
    count_call(self, args, kwargs, *kind, 0);
    if (const uint64_t fixed = kind->fixed; fixed != 0) {
      operands.fix(fixed);
      const std::shared_ptr<Kind> wide = std::exchange(kind, table().find_or_add(operands));
      // Most lines always pass the same numbers, so the first narrow kind takes over the count.
      kind->calls += std::exchange(wide->calls, 0);
      kind->seconds += std::exchange(wide->seconds, 0);
      count_call(self, args, kwargs, *kind, fixed);
    }
    if (!kind->function.is_valid()) {
      miss.kind = std::move(kind);
      return missed("cold");
    }
    const nb::object passed = checked(PyTuple_New(std::ssize(operands.values)));
    for (Py_ssize_t i = 0; nb::object& value : operands.values) {
      PyTuple_SetItem(passed.ptr(), i++, value.release().ptr());
    }
    return checked(PyObject_Call(kind->function.ptr(), passed.ptr(), nullptr));
  }

  static void count_call(nb::handle self, nb::handle args, nb::handle kwargs, Kind& kind,
                         uint64_t fixed) {
    if (kind.is_decided) return;
    const Mark few = table().few_calls;
    if (++kind.calls < few.calls) return;
    const auto keywords = [&] { return kwargs.is_valid() ? nb::borrow(kwargs) : nb::dict(); };
    if (kind.calls == few.calls && hooks::kWasHot(self, args, keywords()).is(Py_True)) {
      kind.seconds = few.seconds;
    }
    if (kind.is_decided) return;  // Another thread has come by while that hook ran.
    if (!few.is_passed_by(kind) && !table().many_calls.is_passed_by(kind)) return;
    kind.is_decided = true;  // Meanwhile other threads' calls go to JAX.
    try {
      const nb::object decision =
          hooks::kDecide(self, args, keywords(), fixed, kind.notes, kind.begun);
      if (decision.is_none()) {
        kind.is_decided = false;
      } else if (PyLong_Check(decision.ptr())) {
        kind.fixed = nb::cast<uint64_t>(decision);
      } else if (PyCallable_Check(decision.ptr()) != 0) {
        kind.function = decision;
      } else {
        kind.refusal = decision;
      }
    } catch (const nb::python_error&) {
      // The fault may lie in this call's values, so the kind gets another chance.
      kind.is_decided = false;
      kind.calls = 0;
      throw;
    }
  }

  nb::object leave_to_jax(nb::handle args, nb::handle kwargs) const {
    nb::object passed = nb::borrow(args);
    if (is_method && PyTuple_Size(args.ptr()) > 0 &&
        Py_TYPE(PyTuple_GetItem(args.ptr(), 0)) == Array::type) {
      const nb::list all(args);
      all[0] = all[0].attr("__jax_array__")();
      passed = nb::tuple(all);
    }
    return checked(PyObject_Call(original.ptr(), passed.ptr(), kwargs.ptr()));
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(original.ptr());
    return 0;
  }

  nb::object original;
  bool is_method;  // Of JAX's own arrays, so its first argument must be one.
  bool binds;      // Whether it becomes a method in a class, as a Python function does.
  uint64_t number;
};

PyObject* call_operation(PyObject* self, PyObject* args, PyObject* kwargs) noexcept {
  try {
    if (!nb::inst_ready(self)) throw std::runtime_error("the operation has not been initialized");
    return nb::inst_ptr<Operation>(self)->run(self, args, kwargs).release().ptr();
  } catch (...) {
    raise_current_exception();
    return nullptr;
  }
}

PyObject* bind_to_instance(PyObject* self, PyObject* instance, PyObject* /*owner*/) noexcept {
  if (instance == nullptr || instance == Py_None) return Py_NewRef(self);
  if (!nb::inst_ready(self) || !nb::inst_ptr<Operation>(self)->binds) return Py_NewRef(self);
  try {
    static const nb::handle kMethodType =
        nb::object(nb::module_::import_("types").attr("MethodType")).release();
    return PyObject_CallFunctionObjArgs(kMethodType.ptr(), self, instance, nullptr);
  } catch (...) {
    raise_current_exception();
    return nullptr;
  }
}

}  // namespace

void bind_operation(nb::module_& module) {
  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  nb::class_<Operation>(
      module, "Operation",
      collected<Operation>({{Py_tp_call, reinterpret_cast<void*>(call_operation)},
                            {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_instance)}}))
      .def(
          "__init__",
          [](Operation* self, nb::object original, bool is_method, bool binds) {
            static uint64_t count = 0;
            new (self) Operation{std::move(original), is_method, binds, ++count};
          },
          "original"_a, "is_method"_a, "binds"_a);
  module.def(
      "configure_operations",
      [](std::pair<uint64_t, double> few_calls, std::pair<uint64_t, double> many_calls,
         size_t limit, nb::object serves_module, std::vector<nb::object> settings) {
        table().few_calls = std::make_from_tuple<Mark>(few_calls);
        table().many_calls = std::make_from_tuple<Mark>(many_calls);
        table().limit = limit;
        table().serves_module = std::move(serves_module);
        table().settings = std::move(settings);
        table().clear();
      },
      "few_calls"_a, "many_calls"_a, "limit"_a, "serves_module"_a, "settings"_a,
      "Takes two marks, each as calls and seconds. It also forgets every kind of call.");
  module.def(
      "stop_operations", [] { table().is_stopped = true; },
      "Leaves every later call to JAX. It frees nothing, so it is safe after a fork.");
  module.def("tell_of_next_miss", [] { table().misses_to_skip = 0; });
  module.def("count_kinds_of_operation", [] { return table().size(); });
}

}  // namespace gtrees::python
