// In a chunked exchange, a wait for step s depends on this rank's own send of step s. So it is live
// in every serial order that respects its dependencies: with one hardware queue, with a host that
// blocks to load a kernel, and however a graph orders its branches. It also means that a wait
// seldom spins on an SM that a GEMM wants, since the peer's send ends when ours does.
#include "ring/schedule.h"

#include <stdexcept>

namespace overlap {
namespace {

Lane lane_of(const Exchange& exchange, int turn) {
  return turn % exchange.lanes == 0 ? Lane::kCaller : Lane::kHelper;
}

void fork_chunks(Transport& link, const Exchange& exchange) {
  if (exchange.lanes > 1) link.after(Lane::kHelper, link.mark(Lane::kCaller));
}

void start(Transport& link, const Exchange& exchange, const Pointers& pointers) {
  link.run(Lane::kCaller, exchange.prologue, pointers);
  fork_chunks(link, exchange);
}

void join_chunks(Transport& link, const Exchange& exchange) {
  if (exchange.lanes > 1) link.after(Lane::kCaller, link.mark(Lane::kHelper));
}

}  // namespace

Schedule::Schedule(std::shared_ptr<Transport> transport, std::vector<Exchange> exchanges,
                   std::vector<std::pair<Address, int64_t>> outputs)
    : transport_(std::move(transport)),
      exchanges_(std::move(exchanges)),
      outputs_(std::move(outputs)) {
  size_t size = transport_->size();
  for (const Exchange& exchange : exchanges_) {
    if (exchange.chunks.size() != size || exchange.messages.size() != size ||
        exchange.signature == 0 || exchange.lanes < 1 || exchange.lanes > 2) {
      throw std::invalid_argument("malformed exchange");
    }
  }
}

void Schedule::enqueue(Stream caller, const Pointers& pointers) const {
  Transport& link = *transport_;
  std::lock_guard lock(link.mutex());
  try {
    link.begin(caller, exchanges_.front().kind >= Exchange::Kind::kPushed);
    for (const Exchange& exchange : exchanges_) {
      if (exchange.kind == Exchange::Kind::kDirect) {
        link.run(Lane::kCaller, exchange.chunks[0], pointers);
        continue;
      }
      if (exchange.kind != Exchange::Kind::kPushed) take_credits(exchange);
      if (exchange.fused()) {
        send_beside(exchange, pointers);
      } else if (exchange.kind == Exchange::Kind::kGather) {
        gather(exchange, pointers);
      } else if (exchange.kind == Exchange::Kind::kPushed) {
        consume(exchange, pointers);
      } else {
        scatter(exchange, pointers);
      }
      link.run(Lane::kCaller, exchange.epilogue, pointers);
      if (exchange.fused()) continue;
      if (&exchange == &exchanges_.back()) {
        finish(pointers);
      } else {
        link.finish({}, /*release=*/true);
      }
    }
    link.end();
  } catch (...) {
    link.abandon(fault_word(Cause::kAbandoned, exchanges_.front().signature, link.rank()));
    throw;
  }
}

void Schedule::gather(const Exchange& exchange, const Pointers& pointers) const {
  Transport& link = *transport_;
  auto send = [&](int step) {
    link.send(step, exchange.messages[step], pointers, exchange.signature);
    return link.mark(Lane::kSend);
  };
  link.after(Lane::kSend, link.mark(Lane::kCaller));
  Mark sent = send(1);
  start(link, exchange, pointers);
  link.run(Lane::kCaller, exchange.chunks[0], pointers);
  for (int step = 1; step < link.size(); ++step) {
    Lane lane = lane_of(exchange, step);
    link.after(lane, sent);
    take_arrivals(lane, exchange, step, step + 1);
    if (step + 1 < link.size()) sent = send(step + 1);
    link.run(lane, exchange.chunks[step], pointers);
  }
  join_chunks(link, exchange);
}

void Schedule::consume(const Exchange& exchange, const Pointers& pointers) const {
  Transport& link = *transport_;
  link.run(Lane::kCaller, exchange.prologue, pointers);
  take_arrivals(Lane::kCaller, exchange, 1, link.size());
  fork_chunks(link, exchange);
  for (int step = 0; step < link.size(); ++step) {
    link.run(lane_of(exchange, step), exchange.chunks[step], pointers);
  }
  join_chunks(link, exchange);
}

void Schedule::scatter(const Exchange& exchange, const Pointers& pointers) const {
  Transport& link = *transport_;
  start(link, exchange, pointers);
  for (int step = 1; step < link.size(); ++step) {
    Lane lane = lane_of(exchange, step - 1);
    link.run(lane, exchange.chunks[step], pointers);
    link.after(Lane::kSend, link.mark(lane));
    link.send(step, exchange.messages[step], pointers, exchange.signature);
  }
  // Our own chunk comes last, and hides the last transfer.
  link.run(lane_of(exchange, link.size() - 1), exchange.chunks[0], pointers);
  join_chunks(link, exchange);
  link.after(Lane::kCaller, link.mark(Lane::kSend));
  take_arrivals(Lane::kCaller, exchange, 1, link.size());
}

// Whatever waits is enqueued after what it waits for. A graph does not keep that order, so these
// two kinds are never captured.
void Schedule::send_beside(const Exchange& exchange, const Pointers& pointers) const {
  Transport& link = *transport_;
  const bool counted = exchange.kind == Exchange::Kind::kCounted;
  link.after(Lane::kSend, link.mark(Lane::kCaller));
  if (counted) link.run(Lane::kCaller, exchange.chunks[0], pointers);
  for (int step = 1; step < link.size(); ++step) {
    if (counted) link.await_progress(step, exchange.count);
    link.send(step, exchange.messages[step], pointers, exchange.signature);
  }
  if (!counted) link.run(Lane::kCaller, exchange.chunks[0], pointers);
  link.after(Lane::kCaller, link.mark(Lane::kSend));
}

void Schedule::take_credits(const Exchange& exchange) const {
  Transport& link = *transport_;
  uint32_t late = fault_word(Cause::kNoCredit, exchange.signature, link.rank());
  link.take(Lane::kCaller,
            {link.field(offsetof(Control, credit)), 1, link.size(), kCredit, late, late});
}

void Schedule::take_arrivals(Lane lane, const Exchange& exchange, int first, int last) const {
  Transport& link = *transport_;
  link.take(lane, {link.field(offsetof(Control, arrival)), first, last, exchange.signature,
                   fault_word(Cause::kNoArrival, exchange.signature, link.rank()),
                   fault_word(Cause::kMismatch, exchange.signature, link.rank())});
}

void Schedule::finish(const Pointers& pointers) const {
  if (outputs_.empty()) transport_->finish({}, /*release=*/true);
  for (const auto& output : outputs_) {
    transport_->finish({output.first.in(pointers), output.second}, &output == &outputs_.back());
  }
}

}  // namespace overlap
