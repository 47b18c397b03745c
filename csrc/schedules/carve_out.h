// While a CarveOut lives, cuBLAS plans its GEMMs for fewer multiprocessors than the GPU has. While NCCL
// occupies some of them, a GEMM that was planned for all may need a second wave.
#pragma once

#include <ATen/Context.h>

#include <mutex>

namespace fusedtp {

// torch's setting is global to the process and affects only cuBLASLt, so this class also makes cuBLASLt the
// preferred library. Both settings are restored when the last CarveOut of any thread ends.
class CarveOut {
 public:
  // `multiprocessors` is the number that cuBLAS leaves free. With 0, this does nothing.
  explicit CarveOut(int64_t multiprocessors) : active_(multiprocessors > 0) {
    if (!active_) return;
    const std::lock_guard lock(mutex_);
    if (users_++ == 0)
      before_ = {at::globalContext()._SMCarveout_EXPERIMENTAL(), at::globalContext().blasPreferredBackend()};
    apply({multiprocessors, at::BlasBackend::Cublaslt});
  }
  CarveOut(const CarveOut&) = delete;
  ~CarveOut() {
    if (!active_) return;
    const std::lock_guard lock(mutex_);
    if (--users_ == 0) apply(before_);
  }

 private:
  using Settings = std::pair<std::optional<int32_t>, at::BlasBackend>;

  // Both setters warn that they are experimental. The warnings are silenced, since a program may have turned
  // warnings into errors.
  static void apply(const Settings& settings) {
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    at::globalContext()._setSMCarveout_EXPERIMENTAL(settings.first);
    at::globalContext().setBlasPreferredBackend(settings.second);
  }

  bool active_;
  static inline std::mutex mutex_;
  static inline int users_ = 0;
  static inline Settings before_;
};

}  // namespace fusedtp
