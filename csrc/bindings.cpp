// What Python needs besides the operators: build facts, counters, the header exchange, the cost model, and
// the helpers of a steady call.
#include <pybind11/operators.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/headeronly/version.h>

#include "call_key.h"
#include "cost/experts_model.h"
#include "cost/grid_model.h"
#include "cost/search.h"
#include "deferral.h"
#include "deferring_linear.h"
#include "direct_call.h"
#include "dtensors.h"
#include "generator_fork.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/norm.h"
#include "kernels/fused_gemm.h"
#include "kernels/norm.h"
#include "module_digest.h"
#include "schedules/head.h"
#include "schedules/pieces.h"
#include "transport/claim.h"
#include "transport/transport.h"

namespace py = pybind11;

namespace fusedtp {
namespace {

std::map<std::string, std::string> build_facts() {
  std::map<std::string, std::string> facts = {{"torch", TORCH_VERSION}, {"compiler", __VERSION__}};
  facts["cpu kernels"] = cpu_instruction_set();
#ifdef FUSEDTP_CUDA
  facts["nvcc"] = FUSEDTP_CUDA;
  facts["architectures"] = FUSEDTP_ARCHITECTURES;
#endif
#ifdef FUSEDTP_CUTLASS
  facts["cutlass"] = FUSEDTP_CUTLASS;
#endif
  return facts;
}

std::vector<py::bytes> share_headers(const std::string& group, const std::string& header) {
  std::vector<std::string> headers;
  {
    const py::gil_scoped_release release;
    const c10::InferenceMode plain_tensors;
    headers = transport_for(group, at::kCPU)->share(header);
  }
  return {headers.begin(), headers.end()};
}

// For a group on `device` that has yet to be made, of the same ranks as the CPU group `host`.
NcclSettings tuned_nccl_settings(const std::string& host, const std::string& backend,
                                 const std::string& device) {
  const c10::InferenceMode plain_tensors;
  Transport& carrier = transport_for(host, at::kCPU)->for_one_off();
  Transport::Facts facts = carrier.facts();
  facts.name = backend;
  return shared_tuning(facts, c10::Device(device), carrier, at::kCPU).nccl;
}

// The least time with this form and these pieces. Either may be left to the cost model.
double predict_seconds(const Problem& problem, const Machine& machine, std::optional<int64_t> pieces,
                       double afterwards, std::optional<Form> form) {
  const Workload work(problem);
  return predict(work, machine, best_pipelining(work, machine, form, pieces), afterwards).seconds;
}

Choice best_choice(const Problem& problem, const Machine& machine) {
  const Pipelining how = best_pipelining(Workload(problem), machine);
  return {problem, how.pieces, how.form};
}

template <typename Record>
py::class_<Record> record(py::module_& module, const char* name) {
  return {module, name, py::module_local()};
}

// The Python function that reads the tuning file for a group. It is set on import, and never released.
py::handle tuning_reader;

void bind_tuning(py::module_& module) {
  using namespace py::literals;
  py::enum_<Schedule>(module, "Schedule", py::module_local())
      .value("gather", Schedule::kGather)
      .value("scatter", Schedule::kScatter)
      .value("all_reduce", Schedule::kAllReduce)
      .value("summa", Schedule::kSumma);
  py::enum_<Form>(module, "Form", py::module_local())
      .value("whole", Form::kWhole)
      .value("sliced", Form::kSliced)
      .value("ring", Form::kRing)
      .value("fused", Form::kFused);
  record<Problem>(module, "Problem")
      .def(py::init<Schedule, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>(), "schedule"_a,
           "ranks"_a, "tokens"_a, "travelling"_a, "staying"_a, "element_size"_a, "feeders"_a)
      .def_readonly("schedule", &Problem::schedule)
      .def_readonly("ranks", &Problem::ranks)
      .def_readonly("tokens", &Problem::tokens)
      .def_readonly("travelling", &Problem::travelling)
      .def_readonly("staying", &Problem::staying)
      .def_readonly("element_size", &Problem::element_size)
      .def_readonly("feeders", &Problem::feeders);
  record<Fit>(module, "Fit").def(py::init<double, double, double>());
  record<NcclSettings>(module, "NcclSettings")
      .def(py::init<int64_t, int64_t, int64_t>())
      .def_readonly("max_ctas", &NcclSettings::max_ctas)
      .def_readonly("window_bytes", &NcclSettings::window_bytes);
  record<Machine>(module, "Machine")
      .def(py::init<double, double, double, double, double, double, double, double, double, int64_t, int64_t,
                    double>(),
           "flops"_a, "bandwidth"_a, "latency"_a, "launch"_a, "idle_rows"_a, "handling"_a, "streaming"_a,
           "pair_bandwidth"_a, "memory"_a, "multiprocessors"_a, "nccl_multiprocessors"_a, "host"_a)
      .def_readonly("flops", &Machine::flops)
      .def_readonly("bandwidth", &Machine::bandwidth)
      .def_readonly("latency", &Machine::latency)
      .def_readonly("launch", &Machine::launch)
      .def_readonly("idle_rows", &Machine::idle_rows)
      .def_readonly("handling", &Machine::handling)
      .def_readonly("streaming", &Machine::streaming)
      .def_readonly("pair_bandwidth", &Machine::pair_bandwidth)
      .def_readonly("memory", &Machine::memory)
      .def_readonly("multiprocessors", &Machine::multiprocessors)
      .def_readonly("nccl_multiprocessors", &Machine::nccl_multiprocessors)
      .def_readonly("host", &Machine::host)
      .def_readwrite("collectives", &Machine::collectives);
  record<Choice>(module, "Choice")
      .def(py::init<Problem, int64_t, Form, int64_t>())
      .def_readonly("problem", &Choice::problem)
      .def_readonly("pieces", &Choice::pieces)
      .def_readonly("form", &Choice::form)
      .def_readonly("streams", &Choice::streams);
  record<Rates>(module, "Rates").def(py::init<int64_t, Machine>());
  record<Tuning>(module, "Tuning")
      .def(py::init<std::vector<Rates>, std::vector<Choice>>())
      .def_readwrite("nccl", &Tuning::nccl)
      .def_readwrite("peer_forward", &Tuning::peer_forward)
      .def_readwrite("peer_backward", &Tuning::peer_backward);

  module.def("set_tuning_reader", [](py::function reader) { tuning_reader = reader.release(); });
  module.attr("CANDIDATES") = kCandidates;
  module.attr("TOKEN_REACH") = kTokenReach;
  module.def("predict_seconds", &predict_seconds, "problem"_a, "machine"_a, "pieces"_a = py::none(),
             "afterwards"_a = 0.0, "form"_a = py::none());
  module.def("best_choice", &best_choice);
  module.def("tuned_nccl_settings", &tuned_nccl_settings, py::call_guard<py::gil_scoped_release>());
  module.def("last_choice", [] { return last_choice(); });
  module.def("last_transport", [] { return last_transport(); });
  module.def(
      "use_tuning",
      [](const std::string& group, const std::string& device, Tuning tuning) {
        use_tuning(transport_for(group, c10::Device(device)), c10::Device(device), std::move(tuning));
      },
      py::call_guard<py::gil_scoped_release>());
}

void bind_planning(py::module_& module) {
  record<Links>(module, "Links")
      .def(py::init<double, double>())
      .def_readonly("inside", &Links::inside)
      .def_readonly("between", &Links::between);
  record<Line>(module, "Line").def(py::init<int64_t, int64_t>());
  record<LinearSizes>(module, "LinearSizes").def(py::init<int64_t, int64_t, int64_t, int64_t>());
  record<ExpertSizes>(module, "ExpertSizes")
      .def(py::init<int64_t, int64_t, double, int64_t, int64_t, bool>());
  record<Cost>(module, "Cost")
      .def(py::init<double>())
      .def_readonly("seconds", &Cost::seconds)
      .def_readonly("sent_bytes", &Cost::sent_bytes)
      .def(py::self + py::self)
      .def(py::self * double());
  record<Passes>(module, "Passes")
      .def_readonly("forward", &Passes::forward)
      .def_readonly("backward", &Passes::backward);
  record<Cluster>(module, "Cluster")
      .def(py::init<Machine, Links, int64_t, int64_t, int64_t>())
      .def("hosts", &Cluster::hosts)
      .def("gather", &Cluster::gather)
      .def("scatter", &Cluster::scatter)
      .def("gemm", &Cluster::gemm)
      .def("overlap", &Cluster::overlap)
      .def("linear", &predict_linear)
      .def("summa", &predict_summa)
      .def("experts", &predict_experts)
      .def("head", &predict_head);
  module.def("whole_experts_are_faster", &whole_experts_are_faster);

  module.attr("MOST_NORM_RANKS") = cuda::kMaxNormRanks;
  module.attr("MOST_TERMS") = cuda::kMaxTerms;
  module.attr("H100_LINKS") = Links(kLinksOfAnH100);
  module.def("published_rates", [](const std::string& name, int64_t multiprocessors, int64_t element_size,
                                   int64_t ranks) {
    return published_rates(gpu_named(name, multiprocessors), element_size, /*nccl=*/true, ranks, /*hosts=*/1);
  });
  module.def("tokens_in_a_chunk", &tokens_in_a_chunk);
}

Transport::Facts transport_facts(const std::string& group, const std::string& device) {
  return transport_for(group, c10::Device(device))->facts();
}

}  // namespace

Tuning stored_tuning(const Transport::Facts& facts, c10::Device device) {
  const py::gil_scoped_acquire acquire;
  return tuning_reader(facts, device.str()).cast<Tuning>();
}

PYBIND11_MODULE(_C, module) {
  module.attr("MOST_PIECES") = Pieces::kMost;
  module.def("build_facts", &build_facts);
  module.def("bytes_sent", [] { return bytes_sent().load(); });
  module.def("fused_flops", [] { return fused_flops().load(); });
  module.def("has_fused_gemm", [](const std::string& device) { return has_fused_gemm(c10::Device(device)); });
  module.def("share_headers", &share_headers);
  module.def("digest_attributes", &digest_attributes);
  module.def("call_key", &call_key);
  module.def("detach_dtensor", &detach_dtensor);
  module.def("deferring_passes", &deferring_passes);
  module.def("waiting_gradients", &waiting_gradients);
  module.def("skip_sequence_numbers", &skip_sequence_numbers);
  module.def("ticket_forward", with_torch_errors(&ticket_forward));
  module.def("ticket_backward", with_torch_errors(&ticket_backward));
  module.def("norm", with_torch_errors(&DirectNorm::call));
  module.def("norm_backward", with_torch_errors(&DirectNormBackward::call));
  using List = std::vector<int64_t>;
  record<DeferringLinear>(module, "DeferringLinear")
      .def(py::init<std::vector<std::string>, List, List, List, List, int64_t, List>())
      .def("forward", with_torch_errors(&DeferringLinear::forward))
      .def("backward", with_torch_errors(&DeferringLinear::backward));
  record<GeneratorFork>(module, "GeneratorFork")
      .def(py::init<py::handle>())
      .def("digest", &GeneratorFork::digest)
      .def("reseed", &GeneratorFork::reseed)
      .def("restore", &GeneratorFork::restore);
  record<Claim>(module, "Claim")
      .def(py::init<const std::vector<std::string>&>())
      .def("__enter__", [](const Claim&) {})
      .def("__exit__", [](Claim& claim, const py::args&) { claim.finish(); });
  record<Transport::Facts>(module, "TransportFacts")
      .def_readonly("name", &Transport::Facts::name)
      .def_readonly("size", &Transport::Facts::size)
      .def_readonly("collectives", &Transport::Facts::collectives)
      .def_property_readonly("hosts", [](const Transport::Facts& facts) { return facts.hosts.members(); })
      .def_property_readonly("one_host",
                             [](const Transport::Facts& facts) { return facts.hosts.count() == 1; });
  module.def("transport_facts", &transport_facts, py::call_guard<py::gil_scoped_release>());
  bind_tuning(module);
  bind_planning(module);
}

}  // namespace fusedtp
