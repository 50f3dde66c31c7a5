// Signals, semaphores and barriers. A counter is two 64-bit words that only grow, so nothing is reset
// between launches: how many posts have arrived, and how many tickets waiters have drawn.
#pragma once
#include "frame.cuh"

// Its counters are now out of step. They are made negative, so that no later wait on them ends, here or on a peer.
INLINE void abort_launches(const Arguments& args) {
  if (atomicExch(args.aborted, 1)) return;
  ROLLED for (const u64* counter = args.counters; *counter; ++counter)
    ROLLED for (int j = 0; j < SPLIT; ++j) make_negative(*counter + j * COUNTER_BYTES);
  fence();
}

// Once a wait's deadline has passed, or another wait has given up, records the slot that it waited on and exits.
// Returns when the wait began.
__device__ __noinline__ u32 check_deadline(const Arguments& args, u32 slot, u32 since) {
  u32 now = device_nanoseconds() >> 20;
  bool expired = since && now - since > args.deadline;
  if (!expired && !load_fresh(args.aborted)) return since ? since : now;
  abort_launches(args);
  volatile u32* faults = args.faults;
  if (expired || !faults[1 + block_number(args)]) faults[1 + block_number(args)] = slot << 3 | u32(FIT) << 1 | expired;
  faults[0] = 1;
  quit();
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
