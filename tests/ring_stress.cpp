// Runs the schedule over the host transport with a thread for each rank, for the sanitizers to watch.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <thread>

#include "ring/host_transport.h"
#include "ring/schedule.h"

using namespace overlap;

namespace {

constexpr int kRanks = 4, kWords = 64, kCalls = 600;
using Words = std::vector<int>;

struct Step : Work {
  explicit Step(std::function<void()> action) : action(std::move(action)) {}
  void enqueue(Stream, const Pointers&) const override { action(); }
  std::function<void()> action;
};

struct Rank {
  Control control{};
  uint32_t status = 0;
  std::vector<Words> slots{kRanks, Words(kWords)};  // Apart, so that an overrun leaves them.
  std::shared_ptr<HostTransport> transport;
};

Rank ranks[kRanks];

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
int payload(int call, int sender, int step) { return (call * kRanks + sender) * kRanks + step; }

void fail(const char* what) {
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::_Exit(1);
}

Exchange empty(Exchange::Kind kind, uint32_t signature) {
  return {kind, signature, 2, {}, std::vector<Works>(kRanks), std::vector<Message>(kRanks), {}};
}

void run_call(int rank, int call, std::mt19937& own) {
  std::mt19937 shared(call);
  const int words = 1 + shared() % kWords;
  const bool gathers = shared() % 2;
  Rank& me = ranks[rank];
  auto step_of = [&](std::function<void()> action) {
    return std::make_shared<Step>([&own, action] {
      if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 300));
      action();
    });
  };
  std::vector<Words> sources(kRanks, Words(words, -1));
  Exchange exchange = empty(gathers ? Exchange::Kind::kGather : Exchange::Kind::kScatter, 1);
  for (int step = 1; step < kRanks; ++step) {
    auto produce = [&, step] { std::fill_n(sources[step].begin(), words, payload(call, rank, step)); };
    auto consume = step_of([&, step] {
      int expected = payload(call, (rank + step) % kRanks, step);
      if (std::count(me.slots[step].begin(), me.slots[step].begin() + words, expected) != words) {
        fail("a slot holds another call's data");
      }
    });
    if (gathers) {
      produce();
      exchange.chunks[step].push_back(consume);
    } else {
      exchange.chunks[step].push_back(step_of(produce));
      exchange.epilogue.push_back(consume);
    }
    Words& slot = ranks[(rank + kRanks - step) % kRanks].slots[step];
    Address source{0, static_cast<int64_t>(address(sources[step].data()))};
    exchange.messages[step].push_back({address(slot.data()), source, words * int64_t{sizeof(int)}});
  }
  Schedule(me.transport, {exchange}, {}).enqueue(nullptr, {0});
  if (me.transport->fault()) fail("a call has faulted");
}

// The last rank raises half-way, with messages under way.
void run_failing_call(int rank) {
  Exchange exchange = empty(Exchange::Kind::kScatter, 2);
  if (rank == kRanks - 1) exchange.chunks[2].push_back(std::make_shared<Step>([] { throw 0; }));
  std::vector<uint8_t> output(33);
  Address start{0, static_cast<int64_t>(address(output.data()))};
  try {
    Schedule(ranks[rank].transport, {exchange}, {{start, 33}}).enqueue(nullptr, {0});
    if (rank != kRanks - 2 && output != std::vector<uint8_t>(33, 0xFF)) fail("an output looks valid");
  } catch (int) {
  }
}

void on_every_rank(const std::function<void(int)>& action) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kRanks; ++rank) threads.emplace_back(action, rank);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main() {
  on_every_rank([](int rank) {
    std::vector<uintptr_t> controls;
    for (int step = 0; step < kRanks; ++step) {
      controls.push_back(address(&ranks[(rank + step) % kRanks].control));
    }
    Rank& me = ranks[rank];
    me.transport = std::make_shared<HostTransport>(rank, controls, address(&me.status), [] {});
    me.transport->reset();
    me.transport->set_timeout(5000);
  });
  on_every_rank([](int rank) {
    std::mt19937 own(kCalls + rank);
    for (int call = 0; call < kCalls; ++call) run_call(rank, call, own);
  });
  on_every_rank(run_failing_call);
  for (Rank& rank : ranks) rank.transport.reset();
  std::puts("passed");
}
