// What a thread knows while it runs: its block's row of slots, and its launch's flag.
// The generated source defines the constants in capitals. See kernels/table.py for the host's side.
#pragma once
#include "memory.cuh"

constexpr u64 COUNTER_BYTES = 128;
constexpr u64 IN_DOUBLE_SCRATCH = 1ull << 63;  // marks a plain operand that alternates between two halves
constexpr bool ROWS_IN_ARGUMENTS = ROWS > 0;

// Resolves to bases[base] + bias + units * numerator / denominator + part_bytes * parts.
struct alignas(16) Entry {
  u64 bias;
  i64 numerator;
  u32 denominator;
  int parts;
  u64 base;
};

// What the first load needs comes last, next to the rows.
struct Arguments {
  u64* stamps;  // only a traced kernel uses these
  u64 stamps_per_block;
  const u64* counters;  // the address of each that this agent uses, and then 0
  u32* faults;          // host memory: [0] says that a wait gave up, and [1 + block] where
  u32 deadline;         // in 2^20 ns
  u32 first_row;
  const Entry* table;
  u64 units;  // 16-byte units in one slice of a chunk
  u64 part_bytes;
  u32* launches;  // counted by each warp, so that a replayed graph gets fresh flags
  u32* aborted;
  u64 half_bytes;     // from one half of double scratch to the other
  u32 granule_shift;  // slices take turns in runs of 1 << granule_shift units
  u32 overlap;        // whether the next launch may become resident while this one runs
  // The rows, resolved by the host. If they are too many: 0, and then the user buffers, for the table's entries.
  u64 values[ROWS_IN_ARGUMENTS ? ROWS * ROW : BASES];
};

__shared__ u64 page[ROWS_IN_ARGUMENTS ? 1 : PAGE];

INLINE u32 slice() { return blockIdx.x % SPLIT; }
INLINE u32 block_number(const Arguments& args) { return args.first_row * SPLIT + blockIdx.x; }
INLINE void quit() { asm volatile("exit;"); }

struct Frame {
  const Arguments& args;
  u32 page_start, launches, aborted;

  // The page is volatile, so that addresses are read again when needed instead of filling the registers.
  INLINE u64 slot(int at) const {
    if constexpr (ROWS_IN_ARGUMENTS) return args.values[blockIdx.x / SPLIT * ROW + page_start + at];
    return static_cast<volatile u64*>(page)[at];
  }

  // Flags run from 1 to 2^32 - 2 and wrap: never the 0 of fresh scratch, and always odd after even.
  INLINE u32 flag() const { return launches + 1; }
  INLINE u64 scratch_half() const { return DOUBLE_SCRATCH && launches % 2 ? args.half_bytes : 0; }

  // After a launch has given up, no later one may send packets that pass for good ones. A branch on that would be
  // moved ahead of the first load, and cost it a round trip.
  INLINE u32 flag_to_send() const { return aborted ? 0 : flag(); }

  INLINE u32* own_launches() const { return args.launches + block_number(args) * 32 + threadIdx.x / 32; }

  // Resolves the row from `start` on. Each thread takes its own entries, so the cost is one round trip.
  INLINE void load_page(u32 start) {
    page_start = start;
    if constexpr (!ROWS_IN_ARGUMENTS) {
      if (start) __syncthreads();
      const Entry* entries = args.table + u64(args.first_row + blockIdx.x / SPLIT) * ROW + start;
      UNROLL for (int turn = 0; turn < PAGE; turn += THREADS) {
        int at = turn + threadIdx.x;
        if (at >= PAGE || start + at >= ROW) break;
        Entry entry = entries[at];
        u64 scaled = args.units * entry.numerator;
        if (entry.denominator != 1) scaled /= entry.denominator;
        page[at] = args.values[entry.base] + entry.bias + scaled + args.part_bytes * entry.parts;
      }
      __syncthreads();
    }
  }
};

// The launch count is only asked for here. Nothing waits for it before the first data has been asked for too.
INLINE Frame begin(const Arguments& args) {
  Frame frame{args};
  frame.load_page(0);
#if __CUDA_ARCH__ >= 900
  // Up to here the block may have run beside the stream's previous kernel, and has touched none of its data.
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if constexpr (COUNTS_LAUNCHES) frame.launches = load_fresh(frame.own_launches()), frame.aborted = load_fresh(args.aborted);
#if __CUDA_ARCH__ >= 900
  if (args.overlap) asm volatile("griddepcontrol.launch_dependents;");
#endif
  return frame;
}

INLINE void finish(const Frame& frame) {
  if constexpr (COUNTS_LAUNCHES) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) *frame.own_launches() = frame.flag() == 0xfffffffe ? 0 : frame.flag();
  }
}

// The block's barrier. A thread that gave up has left, and the others then follow it.
INLINE void synchronise() {
  if (__syncthreads_count(1) != THREADS) quit();
}
