// Replaces ATen's CUDA kernels with its CPU kernels, run in place on the emulated device's memory.
#include "aten.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <set>

#include "card.h"
#include "emulator.h"
#include "operator_times.h"

namespace emulator {
namespace {

// These have one implementation for all devices, which would choose CUDA's kernels by itself.
const std::set<std::string> kConvolutions = {"aten::convolution", "aten::convolution_backward"};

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

Content content_of(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kLong || type == at::kInt || type == at::kBool) return Content::kIndices;
  return type == at::kHalf || type == at::kBFloat16 ? Content::kHalf : Content::kOther;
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
    // Only the clock makes this wait. In a test in float32 it would hide races that bfloat16 has.
    if (times_only() && name_ == "aten::_grouped_mm" && !operator_times::has_grouped_kernel(operation()))
      c10::cuda::stream_synchronize(stream);
    {
      Work work(stream, name_.c_str(), on_copy_engine() ? Work::kCopy : Work::kKernel);
      compute();
      for (const at::Tensor& tensor : read_) touch(work, tensor, /*writes=*/false);
      for (const auto& [original, used] : written_) {
        if (original.sizes() != used.sizes()) original.resize_(used.sizes());
        fill(work, original, used);
      }
      for (const c10::IValue& result : on_host_) {
        results.push_back(mapped(result, [&](const at::Tensor& tensor) { return to_device(work, tensor); }));
      }
      work.on_link =
          copies_ && (on_peer(destination().const_data_ptr()) || on_peer(source().const_data_ptr()));
      if (times_only()) {
        work.seconds =
            work.on_link ? card::copy_to_peer(destination().nbytes()) : operator_times::seconds(operation());
      }
    }
    if (host_waits()) c10::cuda::stream_synchronize(stream);
  }

 private:
  // The arguments of the call, if it is a copy_.
  const at::Tensor& destination() const { return given_[0].toTensor(); }
  const at::Tensor& source() const { return given_[1].toTensor(); }
  bool non_blocking() const { return given_[2].toBool(); }

  Operation operation() const { return {op_.schema(), given_, read_, filled_}; }

  bool on_copy_engine() const {
    return copies_ && destination().is_contiguous() && source().is_contiguous() &&
           destination().dtype() == source().dtype();
  }

  // Whether the real CUDA operator would make the host wait for the device.
  bool host_waits() const {
    if (name_ == "aten::repeat_interleave") return operation()["output_size"].isNone();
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

  // Whether the call is worth skipping under the modelled clock.
  bool is_costly() const {
    if (operator_times::kGemms.contains(name_) || kConvolutions.contains(name_) ||
        name_ == "aten::_grouped_mm")
      return true;
    if (copies_ || masks_ || (!indexes_ && op_.hasTag(at::Tag::dynamic_output_shape))) return false;
    const auto is_large = [](const at::Tensor& tensor) {
      return tensor.is_floating_point() && tensor.nbytes() > kLargeBytes;
    };
    return std::ranges::any_of(read_, is_large) ||
           std::ranges::any_of(written_, is_large, &std::pair<at::Tensor, at::Tensor>::first);
  }

  // Replaces the arguments in `on_host_` by unfilled results, whose shapes come from the meta kernel. Returns
  // false if there is no such kernel, or if a result holds integers, which later work may depend on.
  bool skip() {
    std::vector<std::pair<at::Tensor, at::Tensor>> known;  // each written tensor on meta, and on the host
    torch::jit::Stack stack;
    for (const c10::IValue& value : on_host_) {
      stack.push_back(
          value.isDevice() ? c10::Device(at::kMeta) : mapped(value, [&](const at::Tensor& tensor) {
            if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
            const at::Tensor shape =
                at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
            for (const auto& [original, used] : written_) {
              if (used.is_same(tensor)) known.emplace_back(shape, used);
            }
            return shape;
          }));
    }
    try {
      op_.callBoxed(&stack);
    } catch (const c10::NotImplementedError&) {
      return false;
    }
    bool floats = true;
    for (const c10::IValue& result : stack) {
      floats &= result.isTensor() || result.isList() || result.isNone();
      if (name_.starts_with("aten::_embedding_bag")) continue;  // only its own backward reads its integers
      mapped(result, [&](const at::Tensor& shape) { return floats &= shape.is_floating_point(), shape; });
    }
    for (const auto& [shape, used] : known) floats &= shape.sizes() == used.sizes();  // else it is resized
    if (!floats) return false;
    on_host_.clear();
    for (const c10::IValue& result : stack) {
      on_host_.push_back(mapped(result, [&](const at::Tensor& shape) {
        for (const auto& [given, used] : known) {
          if (given.is_same(shape)) return used;
        }
        const at::Tensor unfilled =
            at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(*device_));
        return written_.emplace_back(unfilled, alias(unfilled)).second;
      }));
    }
    return true;
  }

  // Runs the CPU kernel, which replaces the arguments in `on_host_` by the results.
  void compute() {
    if (times_only() && is_costly() && skip()) return;
    if (copies_ && !meets_host_ && hollow(destination().nbytes(), content_of(destination()))) {
      on_host_ = {written_[0].second};
    } else if (name_ == "aten::histc" && written_.empty() && !read_[0].is_floating_point()) {
      on_host_[0] = on_host_[0].toTensor().to(at::kDouble);  // only the CUDA kernel takes integers
      op_.callBoxed(&on_host_);
      on_host_[0] = on_host_[0].toTensor().to(read_[0].scalar_type());
    } else {
      std::optional<Seeded> seeded;
      if (op_.hasTag(at::Tag::nondeterministic_seeded)) seeded.emplace(*device_, generator_);
      op_.callBoxed(&on_host_);
    }
  }

  void fill(Work& work, const at::Tensor& target, const at::Tensor& values) {
    if (target.const_data_ptr() != values.const_data_ptr()) alias(target).copy_(values);
    touch(work, target, /*writes=*/true);
    filled_.push_back(target);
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
  std::vector<at::Tensor> read_, filled_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;  // each written tensor and its CPU alias
  bool meets_host_ = false, masks_ = false;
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
  if (kConvolutions.contains(schema.name())) return true;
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
