#include "cuda/operation.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>

#include "cuda/decision.h"

namespace gtrees::cuda {
namespace {

struct Node {
  CUgraphNode handle;
  CUgraphNode predecessor = nullptr;  // Unless it has none, or several.
  CUgraphEdgeData edge{};
  size_t waits_for = 0;
  std::vector<size_t> followers;
};

// In an order that respects the edges, and is otherwise the one in which they were added.
std::vector<Node> nodes_in_order(CUgraph graph) {
  size_t count = 0;
  GTREES_CU(cuGraphGetNodes, graph, nullptr, &count);
  std::vector<CUgraphNode> handles(count);
  if (count != 0) GTREES_CU(cuGraphGetNodes, graph, handles.data(), &count);
  std::vector<Node> nodes;
  std::unordered_map<CUgraphNode, size_t> index_of;
  for (CUgraphNode handle : handles) {
    index_of[handle] = nodes.size();
    nodes.push_back({handle});
  }
  GTREES_CU(cuGraphGetEdges_v2, graph, nullptr, nullptr, nullptr, &count);
  std::vector<CUgraphNode> from(count);
  std::vector<CUgraphNode> to(count);
  std::vector<CUgraphEdgeData> kinds(count);
  if (count != 0)
    GTREES_CU(cuGraphGetEdges_v2, graph, from.data(), to.data(), kinds.data(), &count);
  for (size_t i = 0; i < count; ++i) {
    Node& later = nodes[index_of.at(to[i])];
    later.predecessor = later.waits_for++ == 0 ? from[i] : nullptr;
    later.edge = kinds[i];
    nodes[index_of.at(from[i])].followers.push_back(index_of.at(to[i]));
  }
  std::set<size_t> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].waits_for == 0) ready.insert(i);
  }
  std::vector<Node> ordered;
  while (!ready.empty()) {
    ordered.push_back(std::move(nodes[ready.extract(ready.begin()).value()]));
    for (const size_t follower : ordered.back().followers) {
      if (--nodes[follower].waits_for == 0) ready.insert(follower);
    }
  }
  return ordered;
}

}  // namespace

std::vector<Operation> Operation::read_all(CUgraph graph, std::vector<Workspace>& workspaces) {
  std::vector<Operation> operations;
  read_into(operations, graph, workspaces);
  return operations;
}

// NOLINTNEXTLINE(misc-no-recursion)
void Operation::read_into(std::vector<Operation>& operations, CUgraph graph,
                          std::vector<Workspace>& workspaces) {
  for (const Node& node : nodes_in_order(graph)) {
    CUgraphNodeType type{};
    GTREES_CU(cuGraphNodeGetType, node.handle, &type);
    if (type == CU_GRAPH_NODE_TYPE_EMPTY || type == CU_GRAPH_NODE_TYPE_MEM_FREE) continue;
    if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
      CUgraph child = nullptr;
      GTREES_CU(cuGraphChildGraphNodeGetGraph, node.handle, &child);
      read_into(operations, child, workspaces);
      continue;
    }
    if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
      CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
      GTREES_CU(cuGraphMemAllocNodeGetParams, node.handle, &allocation);
      workspaces.push_back({{allocation.dptr, allocation.bytesize}, operations.size()});
      continue;
    }
    Operation operation(node.handle, type);
    operation.predecessor_ = node.predecessor;
    operation.edge_ = node.edge;
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      operation.read_kernel();
    } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
      operation.read_copy(workspaces);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
      operation.read_fill();
    } else {
      throw Refused("its graph holds a node of type " + std::to_string(type) +
                    ", which is no kernel, copy or fill");
    }
    operations.push_back(std::move(operation));
  }
}

Operation Operation::copy(const Move& move) {
  Operation operation(nullptr, CU_GRAPH_NODE_TYPE_MEMCPY);
  auto* copy = operation.arguments_as<CUDA_MEMCPY3D>();
  copy->srcMemoryType = copy->dstMemoryType = CU_MEMORYTYPE_DEVICE;
  copy->srcDevice = move.from.offset;
  copy->dstDevice = move.to.offset;
  copy->WidthInBytes = move.nbytes;
  copy->Height = copy->Depth = 1;
  for (const auto& [position, place] : {std::pair(offsetof(CUDA_MEMCPY3D, srcDevice), move.from),
                                        std::pair(offsetof(CUDA_MEMCPY3D, dstDevice), move.to)}) {
    if (place.slot) operation.relocations_.push_back({position, *place.slot, place.offset});
  }
  return operation;
}

bool Operation::does_the_same_as(const Operation& other) const {
  return type_ == other.type_ && kernel_.func == other.kernel_.func &&
         kernel_.kern == other.kernel_.kern;
}

Likeness Operation::likeness_to(const Operation& other) const {
  const auto shape = [](const CUDA_KERNEL_NODE_PARAMS& kernel) {
    return std::tie(kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ, kernel.blockDimX,
                    kernel.blockDimY, kernel.blockDimZ, kernel.sharedMemBytes);
  };
  if (!does_the_same_as(other) || shape(kernel_) != shape(other.kernel_) ||
      relocations_ != other.relocations_) {
    return Likeness::kDifferent;
  }
  return without_pointers() == other.without_pointers() ? Likeness::kIdentical : Likeness::kAlike;
}

Arguments Operation::without_pointers() const {
  Arguments rest = arguments_;
  for (const Relocation& each : relocations_) std::memset(&rest[each.position], 0, each.nbytes);
  return rest;
}

Mark Operation::mark(CUfunction decision_kernel) const {
  if (decision_kernel == nullptr || kernel_.func != decision_kernel) return {};
  Decision decision{};
  std::memcpy(&decision, arguments_.data(), std::min(sizeof decision, arguments_.size()));
  return {static_cast<Mark::Role>(decision.handle), decision.link};
}

void Operation::set_handle(CUgraphConditionalHandle handle) {
  arguments_as<Decision>()->handle = handle;
}

// A programmatic edge lets a kernel start before the one ahead has ended. XLA has made sure that
// this is safe only for the neighbours that it chose, so every other edge is an ordinary one.
CUgraphEdgeData Operation::edge_from(const Operation& earlier) const {
  return predecessor_ != nullptr && predecessor_ == earlier.captured_ ? edge_ : CUgraphEdgeData{};
}

Footprint Operation::footprint() const {
  if (type_ == CU_GRAPH_NODE_TYPE_MEMCPY) {
    const auto& copy = *reinterpret_cast<const CUDA_MEMCPY3D*>(arguments_.data());
    if (copy.Height > 1 || copy.Depth > 1 || copy.srcXInBytes + copy.dstXInBytes != 0) return {};
    return with_pointers(
        {.name = "<copy>", .nbytes = copy.WidthInBytes},
        std::array{offsetof(CUDA_MEMCPY3D, srcDevice), offsetof(CUDA_MEMCPY3D, dstDevice)});
  }
  if (type_ == CU_GRAPH_NODE_TYPE_MEMSET) {
    const auto& fill = *reinterpret_cast<const CUDA_MEMSET_NODE_PARAMS*>(arguments_.data());
    if (fill.height > 1) return {};
    return with_pointers({.name = "<fill>", .nbytes = fill.width * fill.elementSize},
                         std::array{offsetof(CUDA_MEMSET_NODE_PARAMS, dst)});
  }
  const char* name = nullptr;
  const CUresult result = kernel_.func != nullptr ? driver().cuFuncGetName(&name, kernel_.func)
                                                  : driver().cuKernelGetName(&name, kernel_.kern);
  return result == CUDA_SUCCESS ? with_pointers({.name = name}, parameter_offsets_) : Footprint{};
}

Footprint Operation::with_pointers(Footprint footprint,
                                   std::span<const size_t> parameter_offsets) const {
  footprint.pointers.resize(parameter_offsets.size());
  for (const Relocation& relocation : relocations_) {
    const auto parameter = std::ranges::find(parameter_offsets, relocation.position);
    if (parameter == parameter_offsets.end() || relocation.nbytes != sizeof(Address)) return {};
    footprint.pointers[parameter - parameter_offsets.begin()] = {relocation.slot,
                                                                 relocation.offset};
  }
  return footprint;
}

void Operation::read_kernel() {
  GTREES_CU(cuGraphKernelNodeGetParams, captured_, &kernel_);
  if (kernel_.extra != nullptr) {
    const std::byte* buffer = nullptr;
    size_t size = 0;
    for (void** option = kernel_.extra; option[0] != CU_LAUNCH_PARAM_END; option += 2) {
      if (option[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<std::byte*>(option[1]);
      if (option[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<size_t*>(option[1]);
    }
    if (buffer != nullptr) arguments_.assign(buffer, buffer + size);
    return;
  }
  if (kernel_.kernelParams == nullptr) return;
  // The driver tells the number of parameters only by refusing the one after the last.
  for (size_t index = 0, offset = 0, size = 0;; ++index) {
    const CUresult result =
        kernel_.func != nullptr
            ? driver().cuFuncGetParamInfo(kernel_.func, index, &offset, &size)
            : driver().cuKernelGetParamInfo(kernel_.kern, index, &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE && index > 0) return;
    if (result != CUDA_SUCCESS) throw Refused("the driver cannot describe a kernel's parameters");
    arguments_.resize(std::max(arguments_.size(), offset + size));
    std::memcpy(&arguments_[offset], kernel_.kernelParams[index], size);
    parameter_offsets_.push_back(offset);
  }
}

void Operation::read_copy(std::span<const Workspace> workspaces) {
  auto* copy = arguments_as<CUDA_MEMCPY3D>();
  GTREES_CU(cuGraphMemcpyNodeGetParams, captured_, copy);
  const auto on_device = [&](CUmemorytype type, CUdeviceptr address) {
    // The driver knows nothing yet of the memory that the graph would allocate.
    const auto holds_it = [&](const Workspace& each) { return each.extent.contains(address); };
    if (type != CU_MEMORYTYPE_HOST && std::ranges::any_of(workspaces, holds_it)) return true;
    CUmemorytype actual = type;
    if (type == CU_MEMORYTYPE_UNIFIED) {
      driver().cuPointerGetAttribute(&actual, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    }
    return actual == CU_MEMORYTYPE_DEVICE;
  };
  if (!on_device(copy->srcMemoryType, copy->srcDevice) ||
      !on_device(copy->dstMemoryType, copy->dstDevice)) {
    throw Refused("it copies to or from host memory");
  }
}

void Operation::read_fill() {
  GTREES_CU(cuGraphMemsetNodeGetParams, captured_, arguments_as<CUDA_MEMSET_NODE_PARAMS>());
}

void Operation::relocate(std::span<const Address> addresses) {
  for (const Relocation& relocation : relocations_) {
    const uint64_t pointer = addresses[relocation.slot] + relocation.offset;
    std::memcpy(&arguments_[relocation.position], &pointer, relocation.nbytes);
  }
}

template <typename Action>
CUresult Operation::with_kernel(Action action) {
  std::vector<void*> parameters;
  parameters.reserve(parameter_offsets_.size());
  for (const size_t offset : parameter_offsets_) parameters.push_back(&arguments_[offset]);
  size_t size = arguments_.size();
  std::array<void*, 5> packed{CU_LAUNCH_PARAM_BUFFER_POINTER, arguments_.data(),
                              CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  CUDA_KERNEL_NODE_PARAMS kernel = kernel_;
  kernel.kernelParams = parameters.empty() ? nullptr : parameters.data();
  kernel.extra = parameters.empty() && size != 0 ? packed.data() : nullptr;
  return action(&kernel);
}

CUgraphNode Operation::add_to(CUgraph graph, std::span<const Address> addresses,
                              CUcontext context) {
  relocate(addresses);
  CUgraphNode node = nullptr;
  if (type_ == CU_GRAPH_NODE_TYPE_KERNEL) {
    check(with_kernel([&](const auto* kernel) {
            return driver().cuGraphAddKernelNode(&node, graph, nullptr, 0, kernel);
          }),
          "cuGraphAddKernelNode");
    GTREES_CU(cuGraphKernelNodeCopyAttributes, node, captured_);
  } else if (type_ == CU_GRAPH_NODE_TYPE_MEMCPY) {
    GTREES_CU(cuGraphAddMemcpyNode, &node, graph, nullptr, 0, arguments_as<CUDA_MEMCPY3D>(),
              context);
  } else {
    GTREES_CU(cuGraphAddMemsetNode, &node, graph, nullptr, 0,
              arguments_as<CUDA_MEMSET_NODE_PARAMS>(), context);
  }
  return node;
}

void Operation::patch_graph(CUgraphNode node, std::span<const Address> addresses) {
  if (relocations_.empty()) return;
  relocate(addresses);
  if (type_ == CU_GRAPH_NODE_TYPE_KERNEL) {
    check(with_kernel([&](const auto* kernel) {
            return driver().cuGraphKernelNodeSetParams(node, kernel);
          }),
          "cuGraphKernelNodeSetParams");
  } else if (type_ == CU_GRAPH_NODE_TYPE_MEMCPY) {
    GTREES_CU(cuGraphMemcpyNodeSetParams, node, arguments_as<CUDA_MEMCPY3D>());
  } else {
    GTREES_CU(cuGraphMemsetNodeSetParams, node, arguments_as<CUDA_MEMSET_NODE_PARAMS>());
  }
}

CUresult Operation::patch_executable(CUgraphExec executable, CUgraphNode node,
                                     std::span<const Address> addresses, CUcontext context) {
  relocate(addresses);
  if (type_ == CU_GRAPH_NODE_TYPE_KERNEL) {
    return with_kernel([&](const auto* kernel) {
      return driver().cuGraphExecKernelNodeSetParams(executable, node, kernel);
    });
  }
  if (type_ == CU_GRAPH_NODE_TYPE_MEMCPY) {
    return driver().cuGraphExecMemcpyNodeSetParams(executable, node, arguments_as<CUDA_MEMCPY3D>(),
                                                   context);
  }
  return driver().cuGraphExecMemsetNodeSetParams(executable, node,
                                                 arguments_as<CUDA_MEMSET_NODE_PARAMS>(), context);
}

}  // namespace gtrees::cuda
