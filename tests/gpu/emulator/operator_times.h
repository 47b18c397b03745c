// How long the modelled card takes for one of torch's operators. Only aten.cpp includes this.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <string>
#include <vector>

#include "card.h"

namespace emulator {

// A call that has run or was skipped.
struct Operation {
  const c10::FunctionSchema& schema;
  const std::vector<c10::IValue>& arguments;
  std::vector<at::Tensor> read, written;

  const c10::IValue& operator[](const char* name) const {
    return arguments[schema.argumentIndexWithName(name).value()];
  }
  const at::Tensor& tensor(const char* name) const { return (*this)[name].toTensor(); }
};

namespace operator_times {

const std::set<std::string> kGemms = {"aten::mm",  "aten::addmm",   "aten::addmm_",
                                      "aten::bmm", "aten::baddbmm", "aten::baddbmm_"};
// These read only the selected part of their first operand.
const std::set<std::string> kGathers = {"aten::index", "aten::index_select", "aten::gather"};
// These write only the selected part of their first operand, in place.
const std::set<std::string> kScatters = {"aten::index_copy_", "aten::index_add_", "aten::_index_put_impl_",
                                         "aten::scatter_add_"};

// A tensor's bytes in memory. An expanded tensor has fewer than its size says.
inline double bytes_of(const at::Tensor& tensor) {
  double bytes = tensor.numel() ? tensor.itemsize() : 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) bytes *= tensor.stride(d) ? tensor.size(d) : 1;
  return bytes;
}

// The bytes that a call moves, if it touches each byte of its operands and results once.
inline double bytes_of(const Operation& call) {
  double bytes = 0;
  for (const auto* tensors : {&call.read, &call.written}) {
    for (const at::Tensor& tensor : *tensors) bytes += bytes_of(tensor);
  }
  return bytes;
}

// Whether torch has a kernel for this grouped GEMM. Otherwise the host reads the offsets, and launches a GEMM
// for each group.
inline bool has_grouped_kernel(const Operation& call) {
  const int capability = card::chosen().capability;
  return (capability == 9 || capability == 10) && call.read[0].scalar_type() == at::kBFloat16;
}

// The offsets cut a's rows if b has three dimensions, b's columns if a has, and otherwise the summed one.
// What lies beyond the last offset is not touched.
inline double grouped_gemm(const Operation& call) {
  const at::Tensor &a = call.read[0], &b = call.read[1];
  const card::Product all = {a.size(-2), b.size(-1), a.size(-1)};
  std::vector<card::Product> groups(call.read.size() > 2 ? call.read[2].numel() : a.size(0), all);
  if (call.read.size() > 2) {
    const auto cut = b.dim() == 3 ? &card::Product::m : a.dim() == 3 ? &card::Product::n : &card::Product::k;
    const auto* ends = static_cast<const int32_t*>(call.read[2].const_data_ptr());
    for (size_t i = 0; i < groups.size(); ++i) {
      groups[i].*cut = ends[i] - (i ? ends[i - 1] : 0);
      TORCH_CHECK(groups[i].*cut >= 0 && ends[i] <= all.*cut, "grouped_mm: expected rising offsets up to ",
                  all.*cut, ", got ", ends[i], " for group ", i);
    }
  }
  if (has_grouped_kernel(call)) return card::grouped_gemm(groups, a.itemsize());
  double seconds = 0;
  for (const card::Product& each : groups)
    seconds += std::max(card::gemm(1, each.m, each.n, each.k), card::memory_bound(each.bytes(a.itemsize())));
  return seconds;
}

// A convolution counts as a GEMM for each group, and so does each gradient but the bias's. A depthwise one
// has too little arithmetic to count.
inline double convolution(const Operation& call, bool backward) {
  const at::Tensor& weight = call.tensor("weight");
  if (weight.size(1) == 1) return 0;
  const at::Tensor& output = backward ? call.tensor("grad_output") : call.written[0];
  const at::Tensor& rows = call["transposed"].toBool() ? call.tensor("input") : output;
  const int64_t groups = call["groups"].toInt(), m = rows.numel() / weight.size(0);
  const int64_t n = weight.size(0) / groups, k = weight.numel() / weight.size(0);
  if (!backward) return card::gemm(groups, m, n, k);
  const c10::List<bool> wanted = call["output_mask"].toBoolList();
  return wanted.get(0) * card::gemm(groups, m, k, n) + wanted.get(1) * card::gemm(groups, n, k, m);
}

inline double scatter(const Operation& call) {
  const std::string& name = call.schema.name();
  const bool puts = name == "aten::_index_put_impl_";
  if (puts && call.read.back().numel() == 1) return card::memory_bound(bytes_of(call));  // it fills
  const double whole = bytes_of(call.written[0]), part = std::min<double>(whole, call.read.back().nbytes());
  const bool adds = puts ? call["accumulate"].toBool() : name != "aten::index_copy_";
  // To add in a fixed order, index_put sorts its indices first.
  const double sorting = puts && adds ? card::sort(call.read[0].numel(), 1, sizeof(int64_t)) : 0;
  return sorting + card::memory_bound(bytes_of(call) - whole + (adds ? 2 : 1) * part);
}

inline double seconds(const Operation& call) {
  const std::string& name = call.schema.name();
  if (name == "aten::_grouped_mm") return grouped_gemm(call);
  if (kScatters.contains(name)) return scatter(call);
  if (name == "aten::sort" && call.read[0].numel() > 1) {
    const at::Tensor& keys = call.read[0];
    const int64_t length = keys.size(call["dim"].toInt());
    return card::sort(length, keys.numel() / length, keys.itemsize());
  }
  double bytes = bytes_of(call), arithmetic = 0;
  if (kGathers.contains(name)) {
    bytes -= std::max(0.0, bytes_of(call.read[0]) - bytes_of(call.written[0]));
  } else if (kGemms.contains(name)) {
    const at::Tensor &a = call.read.end()[-2], &b = call.read.back();
    arithmetic = card::gemm(a.dim() == 3 ? a.size(0) : 1, a.size(-2), b.size(-1), a.size(-1));
  } else if (name == "aten::convolution" || name == "aten::convolution_backward") {
    arithmetic = convolution(call, /*backward=*/name != "aten::convolution");
  }
  return std::max(arithmetic, card::memory_bound(bytes));
}

}  // namespace operator_times
}  // namespace emulator
