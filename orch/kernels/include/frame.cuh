// What a block knows while it runs: its row of the table, resolved for this launch, and its flag.
// The generated source defines the constants in capitals. See kernels/table.py for the host's side.
#pragma once
#include "memory.cuh"

// Resolves to bases[base] + bias + units * numerator / denominator + part_bytes * parts, plus the shifts.
struct alignas(16) Entry {
  u64 bias;
  i64 numerator;
  u32 denominator;
  short parts;
  u16 base;
  u32 odd_shift;    // in 256 bytes: the other half of double scratch, which even flags use
  u32 slice_shift;  // in bytes: the distance between the counters of a split block's slices
};

struct Arguments {
  const Entry* table;
  u32* launches;  // for each block, so that a replayed graph gets fresh flags
  u32* aborted;
  u32* faults;  // host memory: [0] says in which variant of the kernel a wait gave up, [1 + block] where
  u64* stamps;  // only a traced kernel uses these
  u64 stamps_per_block;
  u64 units;    // 16-byte units in one slice of a chunk
  u64 part_bytes;
  u64 padded_part_bytes;
  u32 first_row;
  u32 granule_shift;  // slices take turns in runs of 1 << granule_shift units
  u32 deadline;       // in 2^20 ns
  u32 overlap;        // whether the next launch may become resident while this one runs
  u64 bases[BASES];   // 0, then the user buffers
};

struct Frame {
  u64 slots[PAGE];
  u32 page_start;
  u32 flag;
  u32 gave_up;
};
__shared__ Frame frame;

// Volatile, so that addresses are read again when needed instead of filling the registers.
INLINE u64 slot(int at) { return static_cast<volatile u64*>(frame.slots)[at]; }
INLINE bool gave_up() { return *static_cast<volatile u32*>(&frame.gave_up); }
INLINE u32 slice() { return blockIdx.x % SPLIT; }
INLINE u32 block_number(const Arguments& args) { return args.first_row * SPLIT + blockIdx.x; }

// Resolves the row from `start` on. Each thread takes its own entries, so the cost is one round trip.
// `meanwhile` runs once the loads are in flight, and must have set the flag when it returns.
template <class Meanwhile>
INLINE void load_page(const Arguments& args, u32 start, Meanwhile meanwhile) {
  constexpr int turns = (PAGE + THREADS - 1) / THREADS;
  const Entry* entries = args.table + u64(args.first_row + blockIdx.x / SPLIT) * ROW + start;
  u32 odd_shifts[turns];
  UNROLL for (int turn = 0; turn < turns; ++turn) {
    int at = turn * THREADS + threadIdx.x;
    odd_shifts[turn] = 0;
    if (at < PAGE && start + at < ROW) {
      Entry entry = entries[at];
      u64 scaled = args.units * entry.numerator;
      if (entry.denominator != 1) scaled /= entry.denominator;
      frame.slots[at] = args.bases[entry.base] + entry.bias + scaled + args.part_bytes * entry.parts +
                        slice() * entry.slice_shift;
      odd_shifts[turn] = entry.odd_shift;
    }
  }
  meanwhile();
  __syncthreads();
  if constexpr (DOUBLE_SCRATCH) {
    UNROLL for (int turn = 0; turn < turns; ++turn)
      if (odd_shifts[turn] && frame.flag % 2 == 0) frame.slots[turn * THREADS + threadIdx.x] += u64(odd_shifts[turn]) << 8;
    __syncthreads();
  }
}

INLINE void turn_page(const Arguments& args, u32 start) {
  __syncthreads();
  load_page(args, start, [&] { frame.page_start = start; });
}

// Returns false if an earlier launch gave up, since its counters are then out of step.
INLINE bool begin(const Arguments& args) {
  load_page(args, 0, [&] {
    if (threadIdx.x != THREADS - 1) return;
    u32 aborted = *static_cast<volatile u32*>(args.aborted);
    // Flags run from 1 to 2^32 - 2 and wrap: never the 0 of fresh scratch, and always odd after even.
    if constexpr (COUNTS_LAUNCHES) frame.flag = atomicInc(args.launches + block_number(args), 0xfffffffd) + 1;
    frame.gave_up = aborted;
    frame.page_start = 0;
  });
#if __CUDA_ARCH__ >= 900
  // Up to here the block may have run beside the stream's previous kernel, and has touched none of its
  // data. The launch count is safe: an earlier launch draws its own before it lets the next one start.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (args.overlap) asm volatile("griddepcontrol.launch_dependents;");
#endif
  return !gave_up();
}
