#include "cuda/graph.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <tuple>

namespace gtrees::cuda {
namespace {

bool is_operation(const Entry& entry) {
  return entry.kind == Entry::kWork || entry.kind == Entry::kDecide;
}

bool opens_region(const Entry& entry) {
  return entry.kind == Entry::kLoop || entry.kind == Entry::kBranch;
}

// Returns the node, and the graph that is its body.
std::pair<CUgraphNode, CUgraph> add_region(CUgraph graph, Entry::Kind kind,
                                           CUgraphConditionalHandle handle, CUcontext context) {
  CUgraphNodeParams description{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
  description.conditional = {
      .handle = handle,
      .type = kind == Entry::kLoop ? CU_GRAPH_COND_TYPE_WHILE : CU_GRAPH_COND_TYPE_IF,
      .size = 1,
      .ctx = context};
  CUgraphNode node = nullptr;
  GTREES_CU(cuGraphAddNode_v2, &node, graph, nullptr, nullptr, 0, &description);
  return {node, description.conditional.phGraph_out[0]};
}

}  // namespace

struct CapturedGraph::Built {
  Graph graph;
  // For each entry, its node and the graph or body that holds it. A region's end has its start's.
  std::vector<CUgraphNode> nodes;
  std::vector<CUgraph> homes;
  std::vector<CUgraphConditionalHandle> handles;  // For each region.
};

class CapturedGraph::Instance final : public Recording {
 public:
  Instance(CapturedGraph& source, std::span<const Address> addresses) : source_(source) {
    instantiate(addresses);
  }

  void repoint(std::span<const Address> before, std::span<const Address> after) override {
    repoint_among(before, after, source_.all_slots_);
  }

  void repoint_among(std::span<const Address> before, std::span<const Address> after,
                     std::span<const size_t> slots) override {
    // The driver refuses some changes, such as moving a copy to another kind of allocation.
    if (!source_.patch(executable_.get(), *built_, before, after, slots)) instantiate(after);
  }

  void launch() override {
    const ContextScope scope(source_.stream_.context());
    GTREES_CU(cuGraphLaunch, executable_.get(), source_.stream_.handle());
  }

 private:
  void instantiate(std::span<const Address> addresses) {
    const ContextScope scope(source_.stream_.context());
    std::shared_ptr<Built> built = source_.build(addresses);
    CUgraphExec executable = nullptr;
    GTREES_CU(cuGraphInstantiateWithFlags, &executable, built->graph.get(), 0);
    executable_.reset(executable);
    built_ = std::move(built);
  }

  CapturedGraph& source_;
  std::shared_ptr<Built> built_;  // Its nodes name those of the executable.
  GraphExec executable_;
};

CapturedGraph::CapturedGraph(Stream& stream, Capture& first, const Capture& second,
                             size_t scratch_size, bool has_workspaces)
    : stream_(stream),
      captured_(std::move(first.graph)),
      scratch_slot_(first.observation.slots.size()) {
  const ContextScope scope(stream_.context());
  if (!std::ranges::equal(first.operations, second.operations, &Operation::does_the_same_as)) {
    throw Refused("two captures of it differ");
  }
  Relocations found =
      find_relocations(first.observation, second.observation, scratch_size, has_workspaces);
  scratch_size_ = found.scratch_size;
  for (const Allocation& constant : found.constants) {
    const auto now = allocation_at(constant.extent.base);
    if (!now || now->id != constant.id) throw Refused("it points into memory that has been freed");
  }
  for (size_t i = 0; i < first.operations.size(); ++i) {
    first.operations[i].set_relocations(std::move(found.of_operation[i]));
  }
  fold(std::move(first.operations), first.decision_kernel);
  append_late_copies(first.observation, found.of_operation.back());
}

void CapturedGraph::fold(std::vector<Operation> captured, CUfunction decision_kernel) {
  std::vector<Mark> marks;
  marks.reserve(captured.size());
  for (const Operation& operation : captured) marks.push_back(operation.mark(decision_kernel));
  entries_ =
      fold_regions(marks, [&](size_t a, size_t b) { return captured[a].likeness_to(captured[b]); });
  for (Entry& entry : entries_) {
    region_count_ += opens_region(entry) ? 1 : 0;
    if (!is_operation(entry)) continue;
    operations_.push_back(std::move(captured[entry.operation]));
    entry.operation = operations_.size() - 1;
  }
  if (decision_kernel != nullptr && region_count_ == 0) throw Refused("its marks were not found");
  for (size_t i = 1; i < entries_.size(); ++i) edges_.emplace_back(i - 1, i);
}

// XLA may copy a result into its place after the marker, outside the capture. So each operand of
// the marker that is not where the result ended up is a copy that the graph must make itself.
void CapturedGraph::append_late_copies(const Observation& observation,
                                       const std::vector<Relocation>& operands) {
  const std::vector<Extent>& slots = observation.slots;
  const Arguments& addresses = observation.arguments.back();
  const size_t outputs = addresses.size() / sizeof(Address);
  std::vector<Place> sources(outputs);
  for (size_t i = 0; i < outputs; ++i) {
    std::memcpy(&sources[i].offset, &addresses[i * sizeof(Address)], sizeof(Address));
  }
  std::vector<Move> moves;
  auto operand = operands.begin();
  for (size_t i = 0; i < outputs; ++i) {
    const Extent& result = slots[slots.size() - outputs + i];
    const bool in_place = sources[i].offset == result.base;
    if (operand != operands.end() && operand->position == i * sizeof(Address)) {
      sources[i] = {operand->slot, operand->offset};
      ++operand;
    }
    if (in_place || result.size == 0) continue;
    // Relocations name a donated input rather than the output that replaces it; so must this.
    const auto target = std::ranges::find_if(
        slots, [&](const Extent& slot) { return slot.size != 0 && slot.base == result.base; });
    moves.push_back({sources[i], {target - slots.begin(), 0}, result.size});
  }
  // The copies of a round run side by side. If another round follows, the last waits for the rest.
  size_t round_start = entries_.size();
  for (const auto& round : schedule_moves(std::move(moves), scratch_slot_, scratch_size_)) {
    for (size_t i = round_start; i + 1 < entries_.size(); ++i) {
      edges_.emplace_back(i, entries_.size() - 1);
    }
    round_start = entries_.size();
    for (const Move& move : round) {
      if (round_start != 0) edges_.emplace_back(round_start - 1, entries_.size());
      entries_.push_back({Entry::kWork, operations_.size()});
      operations_.push_back(Operation::copy(move));
    }
  }
}

std::vector<Footprint> CapturedGraph::footprints() const {
  const ContextScope scope(stream_.context());
  std::vector<Footprint> footprints;
  for (const Entry& entry : entries_) {
    if (is_operation(entry)) {
      footprints.push_back(operations_[entry.operation].footprint());
    } else if (opens_region(entry)) {
      footprints.push_back({.name = entry.kind == Entry::kLoop ? "<loop>" : "<branch>"});
    } else {
      footprints.push_back({.name = "<end>"});
    }
  }
  return footprints;
}

void CapturedGraph::rearrange(Edges edges, const std::vector<std::array<size_t, 3>>& moved,
                              size_t scratch_size) {
  for (const auto& [entry, pointer, offset] : moved) {
    operations_.at(entries_.at(entry).operation).redirect(pointer, scratch_slot_, offset);
  }
  edges_ = std::move(edges);
  scratch_size_ = scratch_size;
}

std::unique_ptr<Recording> CapturedGraph::record(std::span<const Address> addresses) {
  if (all_slots_.empty()) {
    entries_of_slot_.assign(addresses.size(), {});
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (!is_operation(entries_[i])) continue;
      for (const Relocation& relocation : operations_[entries_[i].operation].relocations()) {
        std::vector<size_t>& users = entries_of_slot_[relocation.slot];
        if (users.empty() || users.back() != i) users.push_back(i);
      }
    }
    all_slots_.resize(addresses.size());
    std::iota(all_slots_.begin(), all_slots_.end(), 0);
  }
  return std::make_unique<Instance>(*this, addresses);
}

// Returns null for the start or the end of a region. A decision gets its handle in `built`.
Operation* CapturedGraph::operation_at(size_t entry, const Built* built) {
  const auto& [kind, operation, region] = entries_.at(entry);
  if (!is_operation(entries_[entry])) return nullptr;
  if (kind == Entry::kDecide && built != nullptr) {
    operations_[operation].set_handle(built->handles[region]);
  }
  return &operations_[operation];
}

std::shared_ptr<CapturedGraph::Built> CapturedGraph::build(std::span<const Address> addresses) {
  if (reusable_) {
    for (size_t i = 0; i < entries_.size(); ++i) {
      operation_at(i)->patch_graph(reusable_->nodes[i], addresses);
    }
    return reusable_;
  }
  auto built = std::make_shared<Built>();
  CUgraph graph = nullptr;
  GTREES_CU(cuGraphCreate, &graph, 0);
  built->graph.reset(graph);
  add_nodes(*built, addresses);
  add_edges(*built);
  if (region_count_ == 0) reusable_ = built;
  return built;
}

void CapturedGraph::add_nodes(Built& built, std::span<const Address> addresses) {
  CUcontext context = stream_.context();
  built.handles.resize(region_count_);
  std::vector<bool> has_handle(region_count_);
  std::vector<size_t> open_regions;
  CUgraph home = built.graph.get();
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    // A region's first decision is in the same graph as the region.
    if (entry.kind == Entry::kDecide && !has_handle[entry.region]) {
      GTREES_CU(cuGraphConditionalHandleCreate, &built.handles[entry.region], home, context, 0, 0);
      has_handle[entry.region] = true;
    }
    if (entry.kind == Entry::kEnd) home = built.homes[open_regions.back()];
    built.homes.push_back(home);
    CUgraphNode node = nullptr;
    if (Operation* operation = operation_at(i, &built)) {
      node = operation->add_to(home, addresses, context);
    } else if (opens_region(entry)) {
      std::tie(node, home) = add_region(home, entry.kind, built.handles[entry.region], context);
      open_regions.push_back(i);
    } else {
      node = built.nodes[open_regions.back()];
      open_regions.pop_back();
    }
    built.nodes.push_back(node);
  }
}

void CapturedGraph::add_edges(const Built& built) {
  for (const auto& [from, to] : edges_) {
    // A body needs no edge to follow its region's start, or to precede its end.
    if (opens_region(entries_.at(from)) || entries_.at(to).kind == Entry::kEnd) continue;
    const Operation* earlier = operation_at(from);
    const Operation* later = operation_at(to);
    const CUgraphEdgeData kind =
        earlier != nullptr && later != nullptr ? later->edge_from(*earlier) : CUgraphEdgeData{};
    // Each on its own: given several edges, driver 580 makes them all of the first one's kind.
    GTREES_CU(cuGraphAddDependencies_v2, built.homes[to], &built.nodes[from], &built.nodes[to],
              &kind, 1);
  }
}

bool CapturedGraph::patch(CUgraphExec executable, const Built& built,
                          std::span<const Address> before, std::span<const Address> after,
                          std::span<const size_t> slots) {
  std::vector<size_t> stale;
  for (const size_t slot : slots) {
    if (before[slot] == after[slot]) continue;
    stale.insert(stale.end(), entries_of_slot_[slot].begin(), entries_of_slot_[slot].end());
  }
  std::ranges::sort(stale);
  stale.erase(std::ranges::unique(stale).begin(), stale.end());
  const ContextScope scope(stream_.context());
  return std::ranges::all_of(stale, [&](size_t i) {
    return operation_at(i, &built)->patch_executable(executable, built.nodes[i], after,
                                                     stream_.context()) == CUDA_SUCCESS;
  });
}

}  // namespace gtrees::cuda
