#include "python/array/inputs.h"

#include <complex>
#include <cstring>
#include <unordered_map>

#include "python/array/array.h"

namespace gtrees::python {
namespace {

constexpr const char* kDeleted = "has been deleted";
constexpr const char* kGuarded = "is on the host, and a transfer guard is set";
constexpr const char* kElsewhere = "is on another device";

// Stores a Python number in the narrow or the wide one of its two types.
template <typename Narrow, typename Wide>
void store(void* to, size_t nbytes, Wide value) {
  const auto narrow = static_cast<Narrow>(value);
  std::memcpy(to, nbytes == sizeof(Wide) ? static_cast<const void*>(&value) : &narrow, nbytes);
}

}  // namespace

std::optional<Declined> Inputs::gather(Device& device, std::span<const InputSpec> specs,
                                       std::span<Leaf> leaves, std::vector<Input>& inputs) {
  device_ = &device;
  specs_ = specs;
  leaves_ = leaves;
  inputs_ = &inputs;
  has_foreign_ = has_donation_ = false;
  new_foreign_count_ = 0;
  inputs.resize(specs.size());
  scalars_.clear();
  scalars_.reserve(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    has_donation_ |= specs[i].donated;
    if (const char* reason = gather_one(specs[i], leaves[specs[i].leaf], inputs[i])) {
      const Leaf& leaf = leaves[specs[i].leaf];
      return reason == kDeleted ? Declined::as_deleted(leaf) : Declined{reason, leaf.object};
    }
  }
  if (has_donation_) {
    bool all_handed_on = true;
    for (size_t i = 0; i < specs.size(); ++i) {
      if (specs[i].donated) all_handed_on &= hand_on(specs[i], inputs[i]);
    }
    // A value that was passed twice has two holds, and so was not handed on.
    if (auto declined = all_handed_on ? std::nullopt : find_donated_twice()) return declined;
  }
  if (has_foreign_ && device.queue().is_inline()) copy_foreign_arrays();
  return {};
}

const char* Inputs::gather_one(const InputSpec& spec, Leaf& leaf, Input& input) {
  switch (leaf.kind) {
    case Leaf::Kind::kPool: {
      Array* array = Array::from(leaf.object);
      if (array->device != device_) return kElsewhere;
      if (array->is_deleted()) return kDeleted;
      input.address = array->cell->block.address;
      input.cell = hold(array->cell);
      return nullptr;
    }
    case Leaf::Kind::kForeign:
      return gather_foreign(spec, leaf, input);
    case Leaf::Kind::kNumpy:
      if (leaf.is_users && forbids_transfers(jax().guard_to_device)) return kGuarded;
      return gather_numpy(spec, leaf.object, input);
    case Leaf::Kind::kScalar:
      if (forbids_transfers(jax().guard_to_device)) return kGuarded;
      return gather_scalar(spec, leaf.object, input);
    case Leaf::Kind::kOther:
      break;
  }
  return "is of a type that only JAX can read";
}

const char* Inputs::gather_foreign(const InputSpec& spec, Leaf& leaf, Input& input) {
  if (leaf.foreign == nullptr) leaf.foreign = &Foreign::of(leaf.object);
  if (leaf.foreign->device == nullptr) return "is sharded or in another kind of memory";
  if (leaf.foreign->device != device_) return kElsewhere;
  if (ask(jax().is_deleted, leaf.object)) return kDeleted;
  new_foreign_count_ += leaf.foreign->address ? 0 : 1;
  if (const char* reason = leaf.foreign->prepare(leaf.object, spec.layout)) return reason;
  input.address = leaf.foreign->address.value_or(0);
  has_foreign_ = true;
  return nullptr;
}

const char* Inputs::gather_numpy(const InputSpec& spec, nb::handle array, Input& input) {
  Py_buffer buffer;
  const bool as_it_is = has_type(array, jax().ndarray) &&
                        nb::getattr(array, jax().dtype_name).is(spec.dtype) &&
                        PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_C_CONTIGUOUS) == 0;
  if (!as_it_is) {
    PyErr_Clear();
    const nb::object converted = jax().as_contiguous(array, spec.dtype);
    if (PyObject_GetBuffer(converted.ptr(), &buffer, PyBUF_C_CONTIGUOUS) != 0) {
      throw nb::python_error();
    }
  }
  buffers_.push_back(buffer);
  input.address = reinterpret_cast<Address>(buffer.buf);
  input.on_host = true;
  return std::cmp_equal(buffer.len, spec.nbytes) ? nullptr : "changed its size during the call";
}

const char* Inputs::gather_scalar(const InputSpec& spec, nb::handle scalar, Input& input) {
  PyObject* number = scalar.ptr();
  void* to = scalars_.emplace_back().data();
  input.address = reinterpret_cast<Address>(to);
  input.on_host = true;
  if (Py_TYPE(number) == &PyFloat_Type) {
    store<float>(to, spec.nbytes, PyFloat_AsDouble(number));
  } else if (Py_TYPE(number) == &PyLong_Type) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow != 0 || (spec.nbytes == sizeof(int32_t) && !std::in_range<int32_t>(value))) {
      return "does not fit its integer type";
    }
    store<int32_t>(to, spec.nbytes, value);
  } else if (Py_TYPE(number) == &PyBool_Type) {
    store<bool>(to, spec.nbytes, number == Py_True);
  } else {
    const std::complex value(PyComplex_RealAsDouble(number), PyComplex_ImagAsDouble(number));
    store<std::complex<float>>(to, spec.nbytes, value);
  }
  return nullptr;
}

bool Inputs::hand_on(const InputSpec& spec, Input& input) {
  if (!input.cell) return input.on_host;
  Array* array = Array::from(leaves_[spec.leaf].object);
  // Its view holds the cell too, until JAX is done with it. One that others hold must stay known:
  // if the call then ran plain, JAX would get a second view, and overwrite the first one's value.
  if (array->true_array != nullptr && Py_REFCNT(array->true_array) == 1) {
    nb::handle(std::exchange(array->true_array, nullptr)).dec_ref();
  }
  if (!spec.replaced || array->cell == nullptr || array->cell->holder_count() != 2) return false;
  array->drop();
  input.handed_on = true;
  return true;
}

std::optional<Declined> Inputs::find_donated_twice() const {
  std::unordered_map<Address, bool> donated_at;
  for (size_t i = 0; i < specs_.size(); ++i) {
    const Input& input = (*inputs_)[i];
    if (input.on_host || specs_[i].nbytes == 0) continue;
    const auto [first, is_first] = donated_at.emplace(input.address, specs_[i].donated);
    if (!is_first && (first->second || specs_[i].donated)) {
      return Declined::as_donated_twice(leaves_[specs_[i].leaf]);
    }
  }
  return {};
}

// The executable runs without the GIL, when another thread could free these arrays.
void Inputs::copy_foreign_arrays() {
  size_t total = 0;
  for (const InputSpec& spec : specs_) {
    if (leaves_[spec.leaf].kind == Leaf::Kind::kForeign) total += spec.nbytes;
  }
  copies_.resize(std::max(copies_.size(), total));
  std::byte* next = copies_.data();
  for (size_t i = 0; i < specs_.size(); ++i) {
    if (leaves_[specs_[i].leaf].kind != Leaf::Kind::kForeign || specs_[i].nbytes == 0) continue;
    Address& address = (*inputs_)[i].address;
    std::memcpy(next, reinterpret_cast<void*>(address), specs_[i].nbytes);
    address = reinterpret_cast<Address>(std::exchange(next, next + specs_[i].nbytes));
  }
}

void Inputs::commit() {
  if (!has_foreign_ && !has_donation_) return;
  for (Input& input : *inputs_) input.handed_on = false;
  const bool is_queued = !device_->queue().is_inline();
  std::vector<std::shared_ptr<nb::object>> needed;
  bool must_wait = false;
  for (const InputSpec& spec : specs_) {
    const Leaf& leaf = leaves_[spec.leaf];
    if (leaf.kind != Leaf::Kind::kForeign || !is_queued) continue;
    if (ask(jax().is_deleted, leaf.object)) {
      throw std::runtime_error("Array has been deleted by another thread during the call.");
    }
    if (leaf.foreign->reuse_is_ordered) continue;
    needed.push_back(leaf.foreign->keep(leaf.object));
    must_wait |= spec.donated;
  }
  if (must_wait) {
    device_->wait();
  } else if (!needed.empty()) {
    device_->keep_until_done(std::move(needed));
  }
  for (const InputSpec& spec : specs_) {
    const Leaf& leaf = leaves_[spec.leaf];
    if (spec.donated && leaf.kind == Leaf::Kind::kPool) Array::from(leaf.object)->drop();
    if (spec.donated && leaf.kind == Leaf::Kind::kForeign) call(jax().delete_array, leaf.object);
  }
}

void Inputs::clear() noexcept {
  if (inputs_ == nullptr) return;
  for (size_t i = 0; i < inputs_->size(); ++i) {
    Input& input = (*inputs_)[i];
    if (input.handed_on) Array::from(leaves_[specs_[i].leaf].object)->cell = input.cell.release();
  }
  std::exchange(inputs_, nullptr)->clear();
  for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
  buffers_.clear();
}

}  // namespace gtrees::python
