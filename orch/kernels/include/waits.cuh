// Signals, semaphores and barriers. A counter is two 64-bit words that only grow, so nothing is reset
// between launches: how many posts have arrived, and how many tickets waiters have drawn.
#pragma once
#include "frame.cuh"

// The deadline of one wait. When it passes, or another wait has given up, the thread records the slot
// that it waited on and exits. The rest of its block stops at its next barrier.
struct Patience {
  u32 polls = 0;
  u32 since = 0;

  INLINE void endure(const Arguments& args, int at) {
    if (++polls % 1024) return;
    u32 now = device_nanoseconds() >> 20;
    if (!since) since = now;
    bool expired = now - since > args.deadline;
    volatile u32* aborted = args.aborted;
    if (!expired && !*aborted) return;
    *aborted = 1;
    if (!atomicExch(&frame.gave_up, 1)) {
      volatile u32* faults = args.faults;
      faults[1 + block_number(args)] = (frame.page_start + at) << 1 | expired;
      faults[0] = 1 + RAGGED;
    }
    asm volatile("exit;");
  }
};

template <int Count, bool Release>
STEP void post(int at) {
  ROLLED for (int j = threadIdx.x; j < Count; j += THREADS)
    Release ? increment_release(slot(at + j)) : increment_relaxed(slot(at + j));
}

// Acquires. The last threads do the waiting, so that a post's fence just before does not hold them up.
template <int Count>
STEP void take(const Arguments& args, int at) {
  ROLLED for (int j = THREADS - 1 - threadIdx.x; j < Count; j += THREADS) {
    u64 counter = slot(at + j);
    u64 ticket = draw_ticket(counter + 8);
    for (Patience patience; load_acquire(counter) <= ticket;) patience.endure(args, at + j);
  }
}

// Releases and acquires among `Blocks` blocks of one rank.
template <u32 Blocks>
STEP void meet(const Arguments& args, int at) {
  if (threadIdx.x) return;
  u64 counter = slot(at);
  u64 ticket = draw_ticket(counter + 8);
  increment_release(counter);
  u64 everyone = (ticket / Blocks + 1) * Blocks;
  for (Patience patience; load_acquire(counter) < everyone;) patience.endure(args, at);
}
