// Gives one of torch's random generators another seed for a while. Each attention and MLP module does so in
// every training step. See fusedtp/_core/random.py.
#pragma once

#include <ATen/ATen.h>
#include <pybind11/pybind11.h>

namespace fusedtp {

class GeneratorFork {
 public:
  // Saves the state of `generator`, which is a torch.Generator.
  explicit GeneratorFork(pybind11::handle generator);

  // A hash of the saved state.
  uint64_t digest() const;
  void reseed(uint64_t seed);
  // Returns to the saved state, and says whether anything was drawn since `reseed`.
  bool restore();

 private:
  at::Generator generator_;
  at::Tensor saved_, reseeded_;
};

}  // namespace fusedtp
