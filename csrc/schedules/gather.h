// An all-gather whose parts can be used as they arrive.
#pragma once

#include <functional>

#include "schedules/slices.h"
#include "transport/transport.h"

namespace fusedtp {

class Gather {
 public:
  // Called for each block of tokens that has arrived. `values` holds all the features of the tokens in `box`.
  using Consumer = std::function<void(const Box& box, const at::Tensor& values)>;

  // Starts the transfers. `regions`, if given, lists blocks of tokens in the order in which the caller will
  // need them, and each block is sent as one piece. The list must be equal on all ranks. Without it, the
  // whole tensor is region 0, and `how` cuts it. Without `keep`, finish() may return an undefined tensor.
  Gather(Transport& transport, const at::Tensor& shard, const Split& split, const Pipelining& how = {},
         bool keep = true, const std::vector<Box>& regions = {});

  // Calls `consumer` for each piece of one region, after waiting for that piece alone. A ring starts with
  // this rank's own tokens, which need no wait.
  void consume(size_t region, const Consumer& consumer);
  // Waits for everything, and keeps the exchange open.
  void wait();
  // Waits for everything, and returns the whole tensor.
  at::Tensor finish();
  // Whether consume() passes any Box with `repeats` > 1, which takes a batched GEMM.
  bool batches() const;
  Exchange& exchange() { return *exchange_; }

 private:
  // A window to wait for, and the tokens that can be used after that wait.
  struct Stage {
    std::optional<size_t> window;  // none for the own shard
    Piece ready;
  };

  void add_ring(const Box& region, int64_t pieces);
  std::vector<size_t> add_slices(const std::vector<Slice>& slices, bool whole);
  bool is_collective(const Slice& slice) const;
  bool carries_own_part(const Slice& slice) const;
  Window first_hop(const Slice& slice) const;
  void add_second_hop(const Slice& slice, Window& window) const;
  void await(size_t window);

  Transport& transport_;
  Split split_;
  Box own_;
  at::Tensor shard_, whole_;
  bool all_to_all_;  // see Pipelining::all_to_all
  // Whether pieces are read straight from peer memory. They are also copied to `whole_` if that is defined.
  bool in_place_;
  std::unique_ptr<Exchange> exchange_;
  std::vector<std::vector<Stage>> stages_;  // by region
  // The range of windows that have yet to start, because each relays data that the window before it receives.
  size_t next_relay_ = 0, end_of_relays_ = 0;
};

}  // namespace fusedtp
