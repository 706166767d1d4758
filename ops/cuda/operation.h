// A kernel, a copy or a fill that has been captured. Its arguments can be read and rewritten.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/regions.h"
#include "core/relocation.h"
#include "cuda/driver.h"

namespace gtrees::cuda {

// Enough about an operation to work out which memory it touches.
struct Footprint {
  // A kernel's name; "<copy>", with a source and a destination; "<fill>"; or empty if none applies.
  // A loop's or a branch's operations stand between "<loop>" or "<branch>", and "<end>".
  std::string name;
  // For each parameter, the slot and offset that it points to, if any.
  std::vector<std::optional<std::pair<size_t, size_t>>> pointers;
  size_t nbytes = 0;  // Of a copy or a fill.
};

class Operation {
 public:
  // The operations of a graph and its child graphs, in an order in which they may run. The memory
  // that the graph would allocate goes to `workspaces`. Throws Refused for any other kind of node.
  static std::vector<Operation> read_all(CUgraph graph, std::vector<Workspace>& workspaces);
  // A copy that was not captured.
  static Operation copy(const Move& move);

  const Arguments& arguments() const { return arguments_; }
  const std::vector<Relocation>& relocations() const { return relocations_; }
  void set_relocations(std::vector<Relocation> found) { relocations_ = std::move(found); }
  void redirect(size_t relocation, size_t slot, size_t offset) {
    Relocation& changed = relocations_.at(relocation);
    changed = {changed.position, slot, offset};
  }
  bool does_the_same_as(const Operation& other) const;
  // Of two operations of one capture, whose relocations have been set.
  Likeness likeness_to(const Operation& other) const;
  Footprint footprint() const;
  // What it marks, if it runs that kernel.
  Mark mark(CUfunction decision_kernel) const;
  void set_handle(CUgraphConditionalHandle handle);
  // The kind of edge by which it may follow the other.
  CUgraphEdgeData edge_from(const Operation& earlier) const;

  // Makes a node for it, without edges. The captured graph must still exist.
  CUgraphNode add_to(CUgraph graph, std::span<const Address> addresses, CUcontext context);
  // Points such a node at these slots, in its graph or in one executable made from that.
  void patch_graph(CUgraphNode node, std::span<const Address> addresses);
  CUresult patch_executable(CUgraphExec executable, CUgraphNode node,
                            std::span<const Address> addresses, CUcontext context);

 private:
  Operation(CUgraphNode node, CUgraphNodeType type) : captured_(node), type_(type) {}

  static void read_into(std::vector<Operation>& operations, CUgraph graph,
                        std::vector<Workspace>& workspaces);
  void read_kernel();
  void read_copy(std::span<const Workspace> workspaces);
  void read_fill();
  Footprint with_pointers(Footprint footprint, std::span<const size_t> parameter_offsets) const;
  Arguments without_pointers() const;
  void relocate(std::span<const Address> addresses);
  // Returns `action(&description)`, for the kernel with its present arguments.
  template <typename Action>
  CUresult with_kernel(Action action);

  template <typename Description>
  Description* arguments_as() {
    arguments_.resize(sizeof(Description));
    return reinterpret_cast<Description*>(arguments_.data());
  }

  CUgraphNode captured_;
  CUgraphNodeType type_;
  // If it was captured with a single edge leading to it, that edge.
  CUgraphNode predecessor_ = nullptr;
  CUgraphEdgeData edge_{};
  // A kernel's parameters, or the description of a copy or fill.
  Arguments arguments_;
  std::vector<Relocation> relocations_;
  CUDA_KERNEL_NODE_PARAMS kernel_{};
  // Where each parameter starts. Empty if the kernel takes them as one packed buffer.
  std::vector<size_t> parameter_offsets_;
};

}  // namespace gtrees::cuda
