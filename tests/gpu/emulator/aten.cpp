// Replaces ATen's CUDA kernels with its CPU kernels, run in place on the emulated device's memory.
#include "aten.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <set>

#include "card.h"
#include "emulator.h"

namespace emulator {
namespace {

const std::set<std::string> kGemms = {"aten::mm",  "aten::addmm",   "aten::addmm_",
                                      "aten::bmm", "aten::baddbmm", "aten::baddbmm_"};

// Under the modelled clock these are timed but not carried out on large tensors, whose pages then stay
// untouched. Otherwise eight ranks of a large model would not fit in memory.
const std::set<std::string> kElementwise = {"aten::add",   "aten::add_",  "aten::mul",
                                            "aten::neg",   "aten::silu",  "aten::silu_backward",
                                            "aten::fill_", "aten::zero_", "aten::cat"};
constexpr int64_t kLargeBytes = 1 << 20;

// These launch no kernel, or only make a copy.
const std::set<std::string> kKept = {"aten::empty",
                                     "aten::empty_strided",
                                     "aten::resize_",
                                     "aten::set_",
                                     "aten::record_stream",
                                     "aten::is_set_to",
                                     "aten::is_pinned",
                                     "aten::_local_scalar_dense",
                                     "aten::_efficientzerotensor",
                                     "aten::_resize_output_",
                                     "aten::_pin_memory"};

constexpr size_t kMostRuns = 256;  // the race check samples this many contiguous runs of a strided tensor

// Returns a CPU tensor over the same memory.
at::Tensor alias(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::DataPtr(const_cast<void*>(tensor.storage().data()), at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  return result;
}

// Reports each contiguous run of the tensor to the race check, so that interleaved slices do not overlap.
void touch(Work& work, const at::Tensor& tensor, bool writes) {
  if (!tensor.defined() || !tensor.is_cuda() || !tensor.numel()) return;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1 && tensor.stride(d))
      dims.emplace_back(tensor.stride(d) * tensor.itemsize(), tensor.size(d));
  }
  std::sort(dims.begin(), dims.end());
  int64_t run = tensor.itemsize();
  std::vector<int64_t> starts = {0};
  for (const auto& [stride, size] : dims) {
    if (starts.size() == 1 && stride == run) {
      run *= size;
      continue;
    }
    const size_t count = starts.size();
    for (int64_t i = 1; i < size && starts.size() < kMostRuns; ++i) {
      for (size_t j = 0; j < count; ++j) starts.push_back(starts[j] + i * stride);
    }
  }
  for (int64_t start : starts)
    work.touches(static_cast<const char*>(tensor.const_data_ptr()) + start, run, writes);
}

// Applies `change` to each tensor in the value.
c10::IValue mapped(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, mapped(list.get(i), change));
  return list;
}

// Draws from the device's generator, and leaves the CPU's as it was.
class Seeded {
 public:
  Seeded(c10::Device device, const std::optional<at::Generator>& given) : saved_(cpu_.get_state()) {
    at::Generator source = given.value_or(at::globalContext().defaultGenerator(device));
    cpu_.set_current_seed(
        (source.current_seed() * 0x9E3779B97F4A7C15 + source.get_offset()) * 0xD1B54A32D192ED03 >> 32);
    source.set_offset(source.get_offset() + 4);
  }
  ~Seeded() { cpu_.set_state(saved_); }

 private:
  at::Generator cpu_ = at::globalContext().defaultGenerator(at::kCPU);
  at::Tensor saved_;
};

// One call of a CUDA operator.
class Call {
 public:
  Call(const c10::OperatorHandle& op, std::vector<c10::IValue> given)
      : op_(op),
        name_(op.schema().name()),
        given_(std::move(given)),
        copies_(name_ == "aten::copy_"),
        indexes_(name_.find("index") != std::string::npos) {
    for (size_t i = 0; i < given_.size(); ++i)
      on_host_.push_back(to_host(given_[i], op.schema().arguments()[i]));
  }

  void run(torch::jit::Stack& results) {
    const c10::cuda::CUDAGuard guard(device_.value());
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
    {
      Work work(stream, name_.c_str(), on_copy_engine() ? Work::kCopy : Work::kKernel);
      compute(work);
      for (const at::Tensor& tensor : read_) {
        touch(work, tensor, /*writes=*/false);
        bytes_ += std::min(tensor.nbytes(), tensor.storage().nbytes());
      }
      for (const auto& [original, used] : written_) {
        if (original.sizes() != used.sizes()) original.resize_(used.sizes());
        fill(work, original, used);
      }
      for (const c10::IValue& result : on_host_) {
        results.push_back(mapped(result, [&](const at::Tensor& tensor) { return to_device(work, tensor); }));
      }
      work.on_link =
          copies_ && (on_peer(destination().const_data_ptr()) || on_peer(source().const_data_ptr()));
      work.seconds =
          work.on_link ? card::copy_to_peer(bytes_ / 2) : std::max(work.seconds, card::memory_bound(bytes_));
    }
    if (host_waits()) c10::cuda::stream_synchronize(stream);
  }

 private:
  // The arguments of the call, if it is a copy_.
  const at::Tensor& destination() const { return given_[0].toTensor(); }
  const at::Tensor& source() const { return given_[1].toTensor(); }
  bool non_blocking() const { return given_[2].toBool(); }

  bool on_copy_engine() const {
    return copies_ && destination().is_contiguous() && source().is_contiguous() &&
           destination().dtype() == source().dtype();
  }

  // Whether the real CUDA operator would make the host wait for the device.
  bool host_waits() const {
    return masks_ || (meets_host_ && !(copies_ && non_blocking())) ||
           (!indexes_ && op_.hasTag(at::Tag::dynamic_output_shape)) ||
           std::ranges::any_of(on_host_, &c10::IValue::isBool);
  }

  c10::IValue to_host(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isDevice()) {
      if (!device_) device_ = value.toDevice();
      return c10::Device(at::kCPU);
    }
    if (value.isGenerator()) {
      generator_ = value.toGenerator();
      return {};
    }
    const bool is_index = indexes_ && value.isList();
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    return mapped(value, [&](const at::Tensor& tensor) {
      masks_ |= is_index && tensor.scalar_type() == at::kBool;
      if (!tensor.is_cuda()) {
        TORCH_CHECK(copies_ || is_index || tensor.dim() == 0,
                    "Expected all tensors to be on the same device, but ", name_, " got cuda and ",
                    tensor.device());
        meets_host_ |= copies_ || is_index;
        return tensor;
      }
      TORCH_CHECK(copies_ || !device_ || *device_ == tensor.device(),
                  "Expected all tensors to be on the same device, but ", name_, " got ", *device_, " and ",
                  tensor.device());
      device_ = tensor.device();
      return is_written ? written_.emplace_back(tensor, alias(tensor)).second
                        : alias(read_.emplace_back(tensor));
    });
  }

  // If the modelled clock only times this call and skips its arithmetic, returns its largest operand.
  std::optional<at::Tensor> spared_operand() const {
    if (!times_only() || !kElementwise.contains(name_)) return std::nullopt;
    std::vector<at::Tensor> operands = read_;
    for (const auto& [original, used] : written_) operands.push_back(original);
    const at::Tensor largest = std::ranges::max(operands, {}, &at::Tensor::numel);
    return largest.nbytes() > kLargeBytes ? std::optional(largest) : std::nullopt;
  }

  // An unfilled result for a skipped call, with the shape and the dtype that the real one would have.
  at::Tensor spared_result(const at::Tensor& largest) const {
    std::vector<int64_t> shape = largest.sizes().vec();
    at::ScalarType dtype = largest.scalar_type();
    const bool joins = name_ == "aten::cat";
    const int64_t dim = joins ? c10::maybe_wrap_dim(given_[1].toInt(), largest.dim()) : 0;
    if (joins) shape[dim] = 0;
    for (const at::Tensor& operand : read_) {
      if (operand.dim() > 0) dtype = c10::promoteTypes(dtype, operand.scalar_type());
      if (!joins) shape = at::infer_size(shape, operand.sizes());
      if (joins && operand.dim() == largest.dim()) shape[dim] += operand.size(dim);
    }
    const at::TensorOptions options = largest.options().dtype(dtype);
    return largest.sizes() == shape ? at::empty_like(largest, options) : at::empty(shape, options);
  }

  // Runs the CPU kernel, which replaces the arguments in `on_host_` by the results.
  void compute(Work& work) {
    if (times_only() && kGemms.contains(name_)) {
      const at::Tensor &a = read_.end()[-2], &b = read_.back();
      work.seconds = card::gemm(a.dim() == 3 ? a.size(0) : 1, a.size(-2), b.size(-1), a.size(-1));
      if (written_.empty()) {
        std::vector<int64_t> shape = a.sizes().vec();
        shape.back() = b.size(-1);
        const at::Tensor product = at::empty(shape, a.options());
        written_.emplace_back(product, alias(product));
      }
      on_host_ = {written_[0].second};
    } else if (const std::optional<at::Tensor> largest = spared_operand()) {
      if (written_.empty()) {
        const at::Tensor result = spared_result(*largest);
        written_.emplace_back(result, alias(result));
      }
      on_host_ = {written_[0].second};
    } else if (copies_ && !meets_host_ && hollow(destination().nbytes())) {
      on_host_ = {written_[0].second};
    } else {
      std::optional<Seeded> seeded;
      if (op_.hasTag(at::Tag::nondeterministic_seeded)) seeded.emplace(*device_, generator_);
      op_.callBoxed(&on_host_);
    }
  }

  void fill(Work& work, const at::Tensor& target, const at::Tensor& values) {
    if (target.const_data_ptr() != values.const_data_ptr()) alias(target).copy_(values);
    touch(work, target, /*writes=*/true);
    bytes_ += target.nbytes();
  }

  at::Tensor to_device(Work& work, const at::Tensor& result) {
    if (copies_) return destination();
    for (const auto& [original, used] : written_) {
      if (used.is_same(result)) return original;
    }
    const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    const at::Tensor target =
        at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(*device_));
    fill(work, target, dense);
    return target;
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  const std::vector<c10::IValue> given_;
  const bool copies_, indexes_;
  torch::jit::Stack on_host_;
  std::optional<c10::Device> device_;
  std::optional<at::Generator> generator_;
  std::vector<at::Tensor> read_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;  // each written tensor and its CPU alias
  bool meets_host_ = false, masks_ = false;
  double bytes_ = 0;
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                 c10::autocast_dispatch_keyset | c10::python_ks);
  Call(op, torch::jit::pop(*stack, op.schema().arguments().size())).run(*stack);
}

bool is_replaced(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || kKept.contains(schema.name())) return false;
  if (schema.name() == "aten::copy_" && schema.overload_name().empty()) return true;
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         std::ranges::none_of(schema.returns(), is_view);
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void multiply(const Matrix& out, const std::vector<std::pair<Matrix, Matrix>>& pairs, const Matrix& bias,
              bool float16) {
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset);
  const auto tensor = [&](const Matrix& matrix) {
    return at::from_blob(matrix.start, {matrix.rows, matrix.columns}, {matrix.stride, matrix.column_stride},
                         float16 ? at::kHalf : at::kBFloat16);
  };
  const at::Tensor product = at::empty({out.rows, out.columns}, at::kFloat).zero_();
  for (const auto& [a, b] : pairs) product.addmm_(tensor(a).to(at::kFloat), tensor(b).to(at::kFloat));
  if (bias.start) product.add_(tensor(bias));
  tensor(out).copy_(product);
}

extern "C" void emulate_aten() {
  Silence silence;  // torch would warn of each kernel that is overridden
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;  // never undone
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !is_replaced(*op)) continue;
    registrations.push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunction<&run_on_host>(),
        std::nullopt, nullptr, "emulated-gpu"));
  }
}

}  // namespace emulator
