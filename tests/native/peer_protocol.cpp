// The peer protocol's own source with threads for ranks, for ThreadSanitizer: random sizes, partners and
// delays, and exchanges that overlap. Usage: RANKS EXCHANGES
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "transport/shared_flag.h"

using namespace fusedtp::peer;

namespace {

using Segments = std::vector<std::vector<uint64_t>>;

struct Memory final : Flags {
  Memory(int64_t rank, std::shared_ptr<Segments> segments) : rank(rank), segments(std::move(segments)) {}

  uint64_t* at(int64_t owner, int64_t offset) { return (*segments)[owner].data() + offset / 8; }
  SharedFlag& flag(int64_t owner, Flag kind, int64_t writer) {
    return *reinterpret_cast<SharedFlag*>(at(owner, flag_offset(kind, writer)));
  }
  void raise(Flag kind, const std::vector<Signal>& signals) override {
    for (const auto& [peer, value] : signals) flag(peer, kind, rank).raise(value);
  }
  void await(Flag kind, const std::vector<Signal>& signals) override {
    for (const auto& [peer, value] : signals) {
      flag(rank, kind, peer).await(value, [](auto waited) {
        if (waited > std::chrono::seconds(60)) throw std::runtime_error("deadlock");
      });
    }
  }

  int64_t rank;
  std::shared_ptr<Segments> segments;
};

uint64_t word(int exchange, int64_t from, int64_t to, int64_t index) {
  return ((exchange * 64ull + from) * 64 + to) << 24 | index;
}

struct Open {
  Lane<Memory>* lane;
  int number;
  std::vector<std::tuple<int64_t, int64_t, int64_t, Signal>> arrivals;  // peer, offset, words, signal
};

}  // namespace

int main(int, char** arguments) {
  const int ranks = std::atoi(arguments[1]), exchanges = std::atoi(arguments[2]);
  std::barrier everyone(ranks);
  std::shared_ptr<Segments> newest;
  std::atomic<int64_t> wrong = 0, checked = 0;

  const auto run = [&](int rank) {
    Lanes<Memory> lanes(rank, ranks, [&](int64_t bytes) {
      everyone.arrive_and_wait();
      if (rank == 0) newest = std::make_shared<Segments>(ranks, std::vector<uint64_t>(bytes / 8 + 1));
      everyone.arrive_and_wait();
      return std::make_unique<Memory>(rank, newest);
    });
    std::mt19937 shared(1), own(rank + 2);
    std::vector<Open> open;
    const auto close = [&](size_t index) {
      for (const auto& [peer, offset, words, signal] : open[index].arrivals) {
        open[index].lane->await_signals({signal});
        if (own() % 50 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 400));
        const uint64_t* data = open[index].lane->memory().at(rank, offset);
        for (int64_t i = 0; i < words; ++i) wrong += data[i] != word(open[index].number, peer, rank, i);
        ++checked;
      }
      open[index].lane->release();
      open.erase(open.begin() + index);
    };

    for (int number = 0; number < exchanges; ++number) {
      const int64_t most = 1 + shared() % (shared() % 100 ? 64 : 10 * number + 1) % 50000;
      Lane<Memory>& lane = *open.emplace_back(Open{&lanes.begin(2 * 8 * most), number, {}}).lane;
      for (int message = 0; message < 2 * ranks * ranks; ++message) {
        const int64_t from = message / ranks % ranks, to = message % ranks, words = 1 + shared() % most;
        if (shared() % 3 || from == to) continue;  // a rank that is sent nothing runs ahead
        if (to == rank)
          open.back().arrivals.emplace_back(from, lane.expect(from, 8 * words), words,
                                            lane.expect_signal(from));
        if (from != rank) continue;
        uint64_t* data = lane.memory().at(to, lane.claim(to, 8 * words));
        for (int64_t i = 0; i < words; ++i) data[i] = word(number, from, to, i);
        lane.signal(to);
      }
      while (!open.empty() && (open.size() > 2 || shared() % 4)) close(shared() % open.size());
    }
    while (!open.empty()) close(0);
  };

  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run, rank);
  for (std::thread& thread : threads) thread.join();
  std::printf("%ld messages, %ld wrong words\n", checked.load(), wrong.load());
  return wrong > 0 || checked == 0;
}
