#include "backward_graph.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace fusedtp {

std::vector<std::vector<uint64_t>> sequence_numbers(const std::vector<std::string>& names) {
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  const auto* selected = torch::autograd::get_current_graph_task_exec_info();  // empty if all nodes run
  TORCH_CHECK(nodes && selected, "fusedtp: expected a running backward pass");
  std::vector<std::vector<uint64_t>> numbers(names.size());
  for (torch::autograd::Node* node : *nodes) {
    const auto found = selected->find(node);
    if (!selected->empty() && (found == selected->end() || !found->second.needed_)) continue;
    const auto name = std::ranges::find(names, node->name());
    if (name != names.end()) numbers[name - names.begin()].push_back(node->sequence_nr());
  }
  for (std::vector<uint64_t>& each : numbers) std::ranges::sort(each);
  return numbers;
}

void skip_sequence_numbers(int count) {
  for (int i = 0; i < count; ++i) at::sequence_number::get_and_increment();
}

}  // namespace fusedtp
