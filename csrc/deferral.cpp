#include "deferral.h"

#include <ATen/SequenceNumber.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>

#include "schedules/weight_gradients.h"

namespace fusedtp {
namespace {

using torch::autograd::Node;

// Whether the running backward pass runs this node of its graph. autograd.grad(loss, x) skips some.
bool will_run(Node* node) {
  const auto* selected = torch::autograd::get_current_graph_task_exec_info();  // empty if all nodes run
  const auto found = selected->find(node);
  return selected->empty() || (found != selected->end() && found->second.needed_);
}

struct BackwardPass {
  // Each group has a queue of its own, since only the ranks of one group are sure to see the same calls.
  struct Group {
    std::shared_ptr<GradientQueue> queue = GradientQueue::create();
    std::optional<int64_t> latest_barrier;
  };

  BackwardPass(const std::string& call_name, const std::vector<std::string>& barrier_names) {
    for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      if (!will_run(node)) continue;
      const std::string name = node->name();
      if (name == call_name) calls.push_back(node->sequence_nr());
      if (std::ranges::count(barrier_names, name)) barriers.push_back(node->sequence_nr());
    }
    std::ranges::sort(calls);
    std::ranges::sort(barriers);
  }

  std::vector<int64_t> calls, barriers = {-1};  // sequence numbers, in rising order
  std::map<std::string, Group> groups;
  std::map<const Node*, std::pair<int64_t, int64_t>> entries;  // by ticket: the id of a queue, and a key
  int64_t next_key = 0;  // the sequence numbers of two threads' calls may be equal, so they are no keys
};

// By the id of autograd's graph task. That task owns the pass, so an exception that ends it frees the queues.
std::map<int, std::weak_ptr<BackwardPass>> passes;

void forget_ended_passes() {
  std::erase_if(passes, [](const auto& entry) { return entry.second.expired(); });
}

std::shared_ptr<BackwardPass> running_pass(const Node& call, const pybind11::function& barrier_names) {
  const int task = torch::autograd::get_current_graph_task_id();
  if (auto found = passes[task].lock()) return found;
  const auto names = barrier_names().cast<std::vector<std::string>>();
  if (auto found = passes[task].lock()) return found;  // Python may have let another device's thread run
  auto pass = std::make_shared<BackwardPass>(call.name(), names);
  torch::autograd::Engine::get_default_engine().queue_callback([pass] { pass->groups.clear(); });
  forget_ended_passes();
  passes[task] = pass;
  return pass;
}

}  // namespace

void skip_sequence_numbers(int count) {
  for (int i = 0; i < count; ++i) at::sequence_number::get_and_increment();
}

Deferral take_turn(const std::string& group, int64_t lag, bool has_ticket,
                   const pybind11::function& barrier_names) {
  const auto call = torch::autograd::get_current_node();
  TORCH_CHECK(call && torch::autograd::get_current_graph_task_exec_info(),
              "fusedtp: expected a running backward pass");
  const auto pass = running_pass(*call, barrier_names);
  const torch::autograd::Edge& edge = call->next_edges().back();
  Node* ticket = has_ticket ? edge.function.get() : nullptr;
  const bool ticket_runs = ticket && will_run(ticket);

  const int64_t position = call->sequence_nr();
  const int64_t barrier = *std::prev(std::ranges::lower_bound(pass->barriers, position));
  int64_t due = position, waits_for = 0;
  auto next = std::ranges::lower_bound(pass->calls, position);
  while (ticket_runs && waits_for < lag && next != pass->calls.begin() && *--next - lag > barrier) {
    due = *next;
    ++waits_for;
  }
  // Tickets that follow one call get different numbers, so that all ranks run the older one first.
  if (ticket_runs) ticket->set_sequence_nr(due - 1 - lag + waits_for);

  BackwardPass::Group& state = pass->groups[group];
  const int64_t earlier = std::exchange(state.latest_barrier, barrier) == barrier ? lag : 0;
  const int64_t queue = state.queue->id(), key = pass->next_key++;
  Deferral deferral = {{queue, key, position, due, earlier}, ticket_runs, {}};
  if (due != position) {
    pass->entries[ticket] = {queue, key};
    deferral.signal = at::empty({0}, ticket->input_metadata(edge.input_nr).options());
  }
  return deferral;
}

std::pair<int64_t, int64_t> entry_of_running_ticket() {
  const auto pass = passes[torch::autograd::get_current_graph_task_id()].lock();
  const Node* ticket = torch::autograd::get_current_node().get();
  TORCH_CHECK(pass && pass->entries.contains(ticket),
              "fusedtp: expected deferred weight gradients, got none");
  return pass->entries[ticket];
}

int64_t waiting_gradients(const std::string& group) {
  const auto found = passes.find(torch::autograd::get_current_graph_task_id());
  const auto pass = found == passes.end() ? nullptr : found->second.lock();
  return pass && pass->groups.contains(group) ? pass->groups[group].queue->id() : 0;
}

int64_t deferring_passes() {
  forget_ended_passes();
  return std::ssize(passes);
}

}  // namespace fusedtp
