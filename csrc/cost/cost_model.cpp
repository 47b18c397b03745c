#include "cost/cost_model.h"

#include <numeric>

#include "cost/fused_model.h"
#include "schedules/slices.h"

namespace fusedtp {
namespace {

// The elements that a rank sends in the gather of a 3D scatter's input.
double fed_elements(const Problem& problem) {
  return problem.tokens * (1 - 1.0 / problem.feeders) * problem.staying;
}

class Simulation {
 public:
  Simulation(const Workload& work, const Machine& machine, const Pipelining& how, Joins joins,
             double afterwards)
      : work_(work),
        problem_(work.problem),
        how_(how),
        joins_(joins),
        afterwards_(afterwards),
        clock_(machine, problem_.element_size),
        p_(problem_.ranks),
        gathers_(problem_.schedule == Schedule::kGather || problem_.schedule == Schedule::kSumma),
        staying_(std::accumulate(work.widths.begin(), work.widths.end(), 0.0)),
        fed_(fed_elements(problem_) / std::max<int64_t>(problem_.tokens, 1)) {
    clock_.wait_kernel();  // waits for the peers to release their buffers
    clock_.hand_over();
    // A piece may lie in the shards of only some feeders. NCCL runs windows one after the other, so the other
    // feeders' links then stand idle, and the gather takes that much longer.
    if (machine.pair_bandwidth) fed_ *= std::clamp<int64_t>(how.pieces, 1, problem_.feeders);
  }

  double run() {
    if (p_ == 1 || problem_.tokens == 0) {
      multiply(1, problem_.tokens);
      other_work();
    } else if (problem_.schedule == Schedule::kSumma) {
      summa();
    } else if (how_.nccl_sums) {
      nccl_sum();
    } else if (problem_.schedule == Schedule::kAllReduce && how_.form != Form::kRing && !work_.two_level) {
      all_reduce();
    } else if (gathers_) {
      how_.form == Form::kRing ? ring_gather() : sliced_gather();
    } else {
      how_.form == Form::kRing ? ring_scatter() : sliced_scatter();
      if (problem_.schedule == Schedule::kAllReduce) gather_the_sums();
    }
    return clock_.seconds();
  }

  double run_fused(int64_t tile_columns) {
    if (gathers_) waiting_work();
    play_fused_gemm(clock_, work_, how_.pieces, tile_columns);
    other_work();
    if (!gathers_) {
      clock_.wait(clock_.link);
      clock_.wait_kernel();
      sum(problem_.tokens);
    }
    return clock_.seconds();
  }

 private:
  double elements(double tokens) const { return tokens * problem_.travelling; }
  double others_part(double tokens) const { return elements(tokens) * (p_ - 1.0) / p_; }
  bool copy_engines() const { return clock_.machine().copy_engines; }
  int64_t shard() const { return (problem_.tokens + p_ - 1) / p_; }
  // The tokens in this slice of all the ranks' shards together.
  double tokens_of(const Box& slice) const {
    return 1.0 * problem_.tokens * slice.tokens() / (work_.samples * work_.rows);
  }
  std::vector<Box> slices() const { return cut(Box{{}, {work_.samples, work_.rows, 1}}, how_); }

  // Sends data that has just been computed, so the transfer cannot start before the compute so far has ended.
  double send(double count, int64_t peers) {
    clock_.hand_over();
    clock_.handle(count);
    return clock_.send(count, peers);
  }

  double send(Collective kind, double count) {
    clock_.hand_over();
    clock_.handle(count);
    return clock_.send(kind, count, p_);
  }

  // Adds the host's extra time for a slice of several samples. The ranks' parts then interleave, so the
  // all-to-all is issued as separate sends and receives.
  void spell_out(const Box& slice) {
    if (slice.extent(0) > 1 && !copy_engines()) clock_.host += (p_ - 1) * clock_.machine().host / 2;
  }

  void multiply(double batch, double rows) {
    const auto gemm = [&](double width, bool adds) {
      gathers_ ? clock_.gemm(batch, rows, width, problem_.travelling)
               : clock_.gemm(batch, rows, problem_.travelling, width, adds);
    };
    if (joins_ == Joins::kNone) {
      for (size_t i = 0; i < work_.widths.size(); ++i) gemm(work_.widths[i], i > 0);
      return;
    }
    gemm(staying_, false);
    if (gathers_) clock_.pass(2 * batch * rows * staying_);  // splits the result among the weights
  }

  void multiply(const Box& slice) {
    const double tokens = tokens_of(slice);
    const int64_t blocks = work_.splits_tokens && slice.extent(1) < work_.rows ? p_ : 1;
    if (problem_.feeders == 1) return multiply(blocks, tokens / blocks);
    for (int64_t block = 0; block < blocks; ++block) multiply(1, tokens / blocks);
  }

  // The copies that concatenate the weights, and before a sum the output gradients too.
  void join_operands() {
    if (joins_ != Joins::kNone)
      clock_.pass(2 * staying_ * (problem_.travelling + (gathers_ ? 0 : problem_.tokens)));
  }
  void sum(double tokens) { clock_.pass(elements(tokens) * (p_ + 1.0) / p_); }

  // Other layers' deferred weight gradients, which run before a gather's first GEMM or after a sum's last.
  void waiting_work() { clock_.work(work_.waiting_flops / clock_.machine().flops); }

  void other_work() {
    clock_.compute += afterwards_;
    if (!gathers_) waiting_work();
    if (!work_.weight_gradient) return;
    if (joins_ == Joins::kWeightGradientsToo) {
      clock_.gemm(1, staying_, problem_.travelling, problem_.tokens);
      return clock_.pass(2 * staying_ * problem_.travelling);
    }
    for (int64_t width : work_.widths) clock_.gemm(1, width, problem_.travelling, problem_.tokens);
  }

  void sliced_gather() {
    const std::vector<Box> boxes = slices();
    if (work_.two_level && boxes.size() > 1)
      clock_.send(others_part(tokens_of(boxes[0])) / 2, p_ - 1);  // the first slice's first hop
    std::vector<double> lands;
    for (const Box& box : boxes) {
      const bool one_block = work_.even && !how_.all_to_all && box.extent(1) == work_.rows;
      lands.push_back(clock_.send(one_block ? kAllGather : kAllToAll, others_part(tokens_of(box)), p_));
      if (!one_block) spell_out(box);
    }
    waiting_work();
    join_operands();
    for (size_t i = 0; i < boxes.size(); ++i) {
      clock_.handle(others_part(tokens_of(boxes[i])));
      clock_.wait(lands[i]);
      clock_.wait_kernel();
      keep(tokens_of(boxes[i]) * (p_ - 1.0) / p_);
      multiply(boxes[i]);
    }
    other_work();
  }

  void sliced_scatter() {
    const std::vector<Box> boxes = slices();
    std::vector<double> inputs, lands;
    for (const Box& box : boxes)
      inputs.push_back(fed_ > 0 ? clock_.send(fed_ * tokens_of(box), problem_.feeders - 1) : 0);
    join_operands();
    for (size_t i = 0; i < boxes.size(); ++i) {
      clock_.handle(fed_ * tokens_of(boxes[i]));
      clock_.wait(inputs[i]);
      multiply(boxes[i]);
      // The ranks' parts of several samples interleave, so they are packed: a copy engine needs contiguous
      // memory.
      if (copy_engines() && boxes[i].extent(0) > 1) clock_.pass(2 * elements(tokens_of(boxes[i])));
      lands.push_back(send(kAllToAll, others_part(tokens_of(boxes[i]))));
      spell_out(boxes[i]);
    }
    // Between hosts, the last slice still needs its second hop.
    if (work_.two_level) lands.back() = clock_.send(others_part(tokens_of(boxes.back())) / 2, p_ - 1);
    other_work();
    for (size_t i = 0; i < boxes.size(); ++i) {
      clock_.wait(lands[i]);
      clock_.wait_kernel();
      sum(tokens_of(boxes[i]));
    }
  }

  void nccl_sum() {
    const bool scatters = problem_.schedule == Schedule::kScatter;
    if (fed_ > 0) clock_.wait(clock_.send(fed_ * problem_.tokens, problem_.feeders - 1));
    join_operands();
    for (const Box& box : slices()) {
      multiply(box);
      send(scatters ? kReduceScatter : kAllReduce, (scatters ? 1 : 2) * others_part(tokens_of(box)));
    }
    other_work();
  }

  // Training keeps the gathered tensor for the weight gradient, so that tensor is copied out of peer memory.
  void keep(double tokens) {
    if (gathers_ && copy_engines()) clock_.pass(2 * elements(tokens));
  }

  // Simulates a ring gather: it multiplies this rank's own shard, and then each piece as it arrives.
  void ring(const std::vector<int64_t>& lengths) {
    if (fed_ > 0) clock_.send(fed_ * shard(), 1);
    clock_.handle(fed_ * shard());
    std::vector<double> lands;
    for (int64_t step = 1; step < p_; ++step) {
      for (int64_t rows : lengths) {
        clock_.send(elements(rows), 1);
        lands.push_back(fed_ > 0 ? clock_.send(fed_ * rows, 1) : clock_.link);
      }
    }
    if (gathers_) waiting_work();
    if (gathers_) join_operands();
    keep(shard());
    multiply(1, shard());
    for (size_t i = 0; i < lands.size(); ++i) {
      const double rows = lengths[i % lengths.size()];
      clock_.handle(elements(rows) + fed_ * rows);
      clock_.wait(lands[i]);
      if (gathers_ || i == 0) clock_.wait_kernel();  // a scatter waits once
      keep(rows);
      // In 3D, a piece is multiplied in one part for each feeder: this rank's own, and those that it gathers.
      for (int64_t feeder = 0; feeder < problem_.feeders; ++feeder) multiply(1, rows / problem_.feeders);
    }
  }

  void ring_gather() {
    ring(taper(shard(), how_.pieces, gather_taper(p_)));
    other_work();
  }

  // A ring scatter is simulated as a ring gather that runs backwards in time, which takes equally long.
  void ring_scatter() {
    sum(problem_.tokens);
    clock_.hand_over();
    other_work();
    ring(taper(shard(), how_.pieces, 1 / scatter_taper(p_)));
    join_operands();
  }

  void gather_the_sums() {
    const bool ring = how_.form == Form::kRing;
    for (int64_t step = 0; step < (ring ? p_ - 1 : 1); ++step) {
      ring ? send(elements(shard()), 1) : send(others_part(problem_.tokens), p_ - 1);
    }
  }

  void all_reduce() {
    join_operands();
    double lands = 0, tokens = 0;
    for (const Box& box : slices()) {
      multiply(1, tokens = box.tokens());
      if (p_ > 2) send(kAllToAll, others_part(tokens));
      lands = p_ > 2 ? send(kAllGather, others_part(tokens)) : send(kAllToAll, elements(tokens));
      if (box.hi[1] < work_.rows) sum(p_ > 2 ? tokens : 2 * tokens);
    }
    other_work();
    clock_.wait(lands);
    sum(p_ > 2 ? tokens : 2 * tokens);
  }

  // Simulates the slowest rank, which must receive A in the first step, and holds A itself in the last.
  void summa() {
    const int64_t m = problem_.tokens;
    for (int64_t step = 0; step < p_; ++step) {
      const double panels = (step + 1 < p_ ? m : 0) + (step > 0 ? problem_.staying : 0);
      for (int64_t rows : taper(m, std::max<int64_t>(how_.pieces, 1), summa_taper(step))) {
        clock_.handle(elements(panels * rows / m));
        clock_.wait(clock_.send(elements(panels * rows / m), p_ - 1));
        multiply(1, rows);
      }
    }
    other_work();
  }

  const Workload& work_;
  const Problem& problem_;
  const Pipelining& how_;
  Joins joins_;
  double afterwards_;
  Clock clock_;
  int64_t p_;
  bool gathers_;
  double staying_;
  double fed_;  // the elements that the feeders' gather sends for each token
};

}  // namespace

Workload::Workload(const Problem& given)
    : problem(given),
      splits_tokens(given.schedule == Schedule::kGather || given.schedule == Schedule::kScatter),
      widths{given.staying},
      even(!splits_tokens || given.tokens % given.ranks == 0) {
  rows = splits_tokens ? (given.tokens + given.ranks - 1) / given.ranks : given.tokens;
}

Prediction predict(const Workload& work, const Machine& machine, const Pipelining& how, double afterwards) {
  if (how.form == Form::kFused) {
    const auto with = [&](int64_t columns) {
      return Prediction{Simulation(work, machine, how, Joins::kNone, afterwards).run_fused(columns),
                        Joins::kNone, columns};
    };
    // On a tie the wide tile wins, since it loads less data.
    return std::min(with(fused::kWideTile), with(fused::kNarrowTile),
                    [](const Prediction& a, const Prediction& b) { return a.seconds < b.seconds; });
  }
  Prediction best = {Simulation(work, machine, how, Joins::kNone, afterwards).run(), Joins::kNone};
  if (work.widths.size() == 1 || !machine.memory) return best;
  for (Joins joins : {Joins::kActivations, Joins::kWeightGradientsToo}) {
    if (joins == Joins::kWeightGradientsToo && !work.weight_gradient) break;
    const double seconds = Simulation(work, machine, how, joins, afterwards).run();
    if (seconds < best.seconds) best = {seconds, joins};
  }
  return best;
}

double exposed_seconds(Workload work, const Machine& machine, const Pipelining& how) {
  work.weight_gradient = false;
  work.waiting_flops = 0;
  // With more work queued, the host runs ahead of the GPU, so the host's time is left out.
  Machine ahead = machine;
  ahead.host = 0;
  return predict(work, ahead, how).seconds - predict(work, ahead.with_instant_links(), how).seconds;
}

double sent_elements(const Problem& problem) {
  const double others = problem.ranks - 1.0;
  if (problem.schedule == Schedule::kSumma)
    return others * (problem.tokens + problem.staying) * problem.travelling;
  const double rounds = problem.schedule == Schedule::kAllReduce ? 2 : 1;
  return rounds * problem.tokens * problem.travelling * others / problem.ranks + fed_elements(problem);
}

}  // namespace fusedtp
