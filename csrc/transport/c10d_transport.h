// The Transport that sends through a c10d backend: NCCL on GPUs, Gloo on CPUs.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "transport/transport.h"

namespace fusedtp {

std::shared_ptr<Transport> make_c10d_transport(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                               c10::Device device);

}  // namespace fusedtp
