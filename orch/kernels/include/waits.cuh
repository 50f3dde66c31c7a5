// Signals, semaphores and barriers. A counter is two 64-bit words that only grow, so nothing is reset
// between launches: how many posts have arrived, and how many tickets waiters have drawn.
#pragma once
#include "frame.cuh"

// Its counters are now out of step. They are made negative, so that no later wait on them ends, here or on a peer.
INLINE void abort_launches(const Arguments& args) {
  if (atomicExch(args.aborted, 1)) return;
  ROLLED for (const u64* counter = args.counters; *counter; ++counter)
    ROLLED for (int j = 0; j < SPLIT; ++j) set_bits(*counter + j * COUNTER_BYTES, 1ull << 63);
  fence();
}

// On a fault, its own or another thread's, a wait records the slot that it waited on and gives up.
// Returns when the wait began, if it is to go on.
__device__ __noinline__ u32 check_deadline(const Arguments& args, u32 slot, u32 since) {
  if (!since) since = ticks();
  Fault fault = look_for_fault(args.check, ticks() - since);
  if (fault == Fault::none) return since;
  abort_launches(args);
  volatile u32* place = args.places + block_number(args);
  bool timed_out = fault == Fault::timed_out;
  if (timed_out || !*place) *place = slot << 3 | u32(FIT) << 1 | timed_out;
  give_up(args.check, fault);
  return 0;
}

struct Patience {
  u32 polls = 0;
  u32 since = 0;

  INLINE void endure(const Frame& frame, int at) {
    if (__builtin_expect(++polls % 1024 == 0, 0)) since = check_deadline(frame.args, frame.page_start + at, since);
  }
};

INLINE u64 counter_at(const Frame& frame, int at) { return frame.slot(at) + slice() * COUNTER_BYTES; }

template <int Count, bool Release>
STEP void post(Frame frame, int at) {
  ROLLED for (int j = threadIdx.x; j < Count; j += THREADS) {
    Release ? increment_release(counter_at(frame, at + j)) : increment_relaxed(counter_at(frame, at + j));
    if constexpr (Count <= THREADS) break;
  }
}

// The last threads do the waiting, so that a post's fence just before does not hold them up.
template <int Count, bool Acquire>
STEP void take(Frame frame, int at) {
  ROLLED for (int j = THREADS - 1 - threadIdx.x; j < Count; j += THREADS) {
    u64 counter = counter_at(frame, at + j);
    i64 ticket = draw_ticket(counter + 8);
    for (Patience patience; load_count<Acquire>(counter) <= ticket;) patience.endure(frame, at + j);
    if constexpr (Count <= THREADS) break;
  }
}

// Releases and acquires among `Blocks` blocks of one rank.
template <u32 Blocks>
STEP void meet(Frame frame, int at) {
  if (threadIdx.x) return;
  u64 counter = counter_at(frame, at);
  u64 ticket = draw_ticket(counter + 8);
  increment_release(counter);
  i64 everyone = (ticket / Blocks + 1) * Blocks;
  for (Patience patience; load_count<true>(counter) < everyone;) patience.endure(frame, at);
}
