#include "generator_fork.h"

#include <torch/csrc/Generator.h>

namespace fusedtp {
namespace {

std::string_view bytes_of(const at::Tensor& state) {
  return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
}

}  // namespace

GeneratorFork::GeneratorFork(pybind11::handle generator)
    : generator_(reinterpret_cast<THPGenerator*>(generator.ptr())->cdata) {
  const std::scoped_lock lock(generator_.mutex());
  saved_ = generator_.get_state();
}

uint64_t GeneratorFork::digest() const {
  const std::string_view bytes = bytes_of(saved_);
  uint64_t digest = 0;
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(sizeof(word), bytes.size() - at));
    digest = (digest ^ word) * 0x9E3779B97F4A7C15;
    digest ^= digest >> 32;
  }
  return digest;
}

void GeneratorFork::reseed(uint64_t seed) {
  const std::scoped_lock lock(generator_.mutex());
  generator_.set_current_seed(seed);
  reseeded_ = generator_.get_state();
}

bool GeneratorFork::restore() {
  const std::scoped_lock lock(generator_.mutex());
  const bool drew = reseeded_.defined() && bytes_of(generator_.get_state()) != bytes_of(reseeded_);
  generator_.set_state(saved_);
  return drew;
}

}  // namespace fusedtp
