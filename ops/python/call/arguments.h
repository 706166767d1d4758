// A call's arguments, flattened in JAX's order, with a key for their structure and types.
#pragma once

#include <vector>

#include "python/array/leaf.h"
#include "python/call/layouts.h"

namespace gtrees::python {

struct StaticArguments {
  std::vector<Py_ssize_t> positions;  // May count from the end.
  nb::object names;                   // A frozenset.
};

struct Key {
  bool operator==(const Key& other) const;

  uint64_t hash = 0;
  // Lengths, and the addresses of types and avals, which `pinned` keeps from being reused.
  std::vector<uintptr_t> words;
  std::vector<nb::object> pinned;
  // Compared with ==: static arguments, dictionary keys and the data of custom nodes.
  std::vector<nb::object> values;
};

class Arguments {
 public:
  // `kwargs` may be null. Stops early at a tracer. Throws if an argument's own code does.
  // `expect_plain` skips looking up what is known of JAX's own arrays, which only a launch needs.
  // It leaves out the first `skipped` of `args`.
  void flatten(nb::handle args, nb::handle kwargs, const StaticArguments& statics,
               bool expect_plain = false, Py_ssize_t skipped = 0);
  void clear();

  bool has_tracer() const { return has_tracer_; }
  std::vector<Leaf>& leaves() { return leaves_; }
  // For looking up; it pins nothing.
  const Key& key() const { return key_; }
  Key key_to_keep() const;

 private:
  void add_word(uintptr_t word);
  void add_identity(nb::handle object);
  void add_hashed_value(nb::handle value);
  void add_static(nb::handle value);
  void add_leaf(nb::handle object, Leaf::Kind kind, Foreign* foreign = nullptr);
  void add_tree(nb::handle object, int depth);
  void add_dictionary(nb::handle dictionary, nb::handle static_names, int depth);
  // These two append the keys to the key's values, and the items to `temporaries_`. The first
  // returns false, having added nothing, unless the keys are in order already.
  bool take_items_in_order(nb::handle dictionary, Py_ssize_t count);
  void take_sorted_items(nb::handle dictionary);
  void add_uncommon(nb::handle object, int depth);
  void add_other(nb::handle object, int depth);
  // These two return false, having added nothing, if the class's rule must run instead.
  bool add_by_layout(nb::handle object, const Layout& layout, int depth);
  bool add_fields(nb::handle object, const Layout& layout, int depth);

  Key key_;
  std::vector<nb::handle> identities_;  // Kept alive by the arguments and by `temporaries_`.
  std::vector<nb::object> temporaries_;
  std::vector<Leaf> leaves_;
  bool has_tracer_ = false;
  bool is_filtered_ = false;  // Whether every leaf that is no array is static.
  bool expect_plain_ = false;
};

}  // namespace gtrees::python
