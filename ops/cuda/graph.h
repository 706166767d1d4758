// What a capture showed, as a list of operations from which a CUDA graph is built for any memory.
#pragma once

#include <array>
#include <vector>

#include "core/backend.h"
#include "cuda/capture.h"
#include "cuda/stream.h"

namespace gtrees::cuda {

// The XLA executable that it came from must outlive it: that owns the kernels and the constants.
class CapturedGraph final : public Executable {
 public:
  using Edges = std::vector<std::pair<size_t, size_t>>;

  // Takes the first capture's graph. The memory of both runs must have been freed, so that none of
  // it can pass for a constant. See find_relocations for the rest. Throws Refused.
  CapturedGraph(Stream& stream, Capture& first, const Capture& second, size_t scratch_size,
                bool has_workspaces);

  size_t scratch_size() const { return scratch_size_; }

  // One for each entry, in an order in which they may run.
  std::vector<Footprint> footprints() const;
  // Before the first recording. See Rearrangement in gtrees/_compile/cuda/overlap.py.
  void rearrange(Edges edges, const std::vector<std::array<size_t, 3>>& moved, size_t scratch_size);

  std::unique_ptr<Recording> record(std::span<const Address> addresses) override;

 private:
  class Instance;
  struct Built;

  void fold(std::vector<Operation> captured, CUfunction decision_kernel);
  void append_late_copies(const Observation& observation, const std::vector<Relocation>& operands);
  Operation* operation_at(size_t entry, const Built* built = nullptr);
  std::shared_ptr<Built> build(std::span<const Address> addresses);
  void add_nodes(Built& built, std::span<const Address> addresses);
  void add_edges(const Built& built);
  bool patch(CUgraphExec executable, const Built& built, std::span<const Address> before,
             std::span<const Address> after, std::span<const size_t> slots);

  Stream& stream_;
  Graph captured_;  // It is never launched, but it holds the kernels' attributes.
  std::vector<Operation> operations_;
  std::vector<Entry> entries_;  // XLA's work, then the late copies.
  Edges edges_;                 // Between entries.
  size_t region_count_ = 0;
  size_t scratch_slot_;
  size_t scratch_size_ = 0;
  // These wait for the first recording.
  std::vector<std::vector<size_t>> entries_of_slot_;
  std::vector<size_t> all_slots_;
  // CUDA makes only one executable from a graph with regions. Any other graph serves them all.
  std::shared_ptr<Built> reusable_;
};

}  // namespace gtrees::cuda
