// An all-gather whose parts can be used as they land.
#pragma once

#include <functional>

#include "schedules/slices.h"
#include "transport/transport.h"

namespace fusedtp {

class Gather {
 public:
  // Called with a block of tokens, all of whose features are at hand.
  using Consumer = std::function<void(const Box& box, const at::Tensor& values)>;

  // Starts the transfers. `regions` lists tokens in the order they will be needed, and is equal on all ranks;
  // each then travels in one piece. Without `keep`, finish() may return an undefined tensor.
  Gather(Transport& transport, const at::Tensor& shard, const Split& split, const Pipelining& how = {},
         bool keep = true, const std::vector<Box>& regions = {});

  // Hands over one region piece by piece, having waited for that piece alone. A ring starts with the own
  // part.
  void consume(size_t region, const Consumer& consumer);
  // Waits for everything, and keeps the exchange open.
  void wait();
  // Waits for everything, and returns the whole tensor.
  at::Tensor finish();
  // Whether some of the blocks that consume() hands over repeat.
  bool batches() const;
  Exchange& exchange() { return *exchange_; }

 private:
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
  bool all_to_all_;  // see Pipelining
  bool in_place_;    // pieces are used where they land, and copied to `whole_` only if there is one
  std::unique_ptr<Exchange> exchange_;
  std::vector<std::vector<Stage>> stages_;  // by region
  // Windows that pass on what the one before them brought, and so have yet to start.
  size_t next_relay_ = 0, end_of_relays_ = 0;
};

}  // namespace fusedtp
