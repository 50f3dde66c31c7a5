// What a thread knows while it runs: its block's row of slots, and its launch's flag.
// The generated source defines the constants in capitals. See kernels/table.py and kernels/arguments.py for the host's side.
#pragma once
#include "calls.cuh"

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
  Check check;
  u64* stamps;  // only a traced kernel uses these
  u64 stamps_per_block;
  const u64* counters;  // the address of each that this agent uses, and then 0
  u32* places;          // host memory: where each block gave up
  const Entry* table;
  u64 units;  // 16-byte units in one slice of a chunk
  u64 part_bytes;
  u32* launches;  // counted by each warp, so that a replayed graph gets fresh flags
  u32* aborted;
  u64 half_bytes;     // from one half of double scratch to the other
  u32 granule_shift;  // slices take turns in runs of 1 << granule_shift units
  u32 overlap;        // whether the next launch may become resident while this one runs
  u32 first_row;
  u32 checking_block;  // the one that swaps the call's signature with the peers, if any does in this launch
  // The rows, resolved by the host. If they are too many: 0, and then the user buffers, for the table's entries.
  u64 values[ROWS_IN_ARGUMENTS ? ROWS * ROW : BASES];
};

__shared__ u64 page[ROWS_IN_ARGUMENTS ? 1 : PAGE];

INLINE u32 slice() { return blockIdx.x % SPLIT; }
INLINE u32 block_number(const Arguments& args) { return args.first_row * SPLIT + blockIdx.x; }

template <CheckedBy Who>
INLINE bool checks_the_call(const Arguments& args) { return CHECKED_BY == Who && blockIdx.x == args.checking_block; }

// Up to here the block may have run beside the stream's previous kernel, and must have touched none of its data.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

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

INLINE void run_spare_block(const Check& check) {
  u64 outbox = first_outbox(check);
  await_previous_kernel();
  send_signature(check, outbox);
  await_signatures(check);
}

// The launch count is only asked for here. Nothing waits for it before the first data has been asked for too.
INLINE Frame begin(const Arguments& args) {
  Frame frame{args};
  frame.load_page(0);
  u64 outbox = checks_the_call<CheckedBy::last_block>(args) ? first_outbox(args.check) : 0;
  await_previous_kernel();
  if constexpr (COUNTS_LAUNCHES) frame.launches = load_fresh(frame.own_launches()), frame.aborted = load_fresh(args.aborted);
  if (checks_the_call<CheckedBy::last_block>(args)) {
    send_signature(args.check, outbox);
  } else if (args.overlap) {
    // The next kernel starts once every block has said this or ended. The checking block never says it, and is the last
    // to start. So the next kernel takes no multiprocessor until every peer has the room that this call needs.
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }
  return frame;
}

INLINE void finish(const Frame& frame) {
  if constexpr (COUNTS_LAUNCHES) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) *frame.own_launches() = frame.flag() == 0xfffffffe ? 0 : frame.flag();
  }
  if (checks_the_call<CheckedBy::last_block>(frame.args)) await_signatures(frame.args.check);
}

// The block's barrier. A thread that gave up has left, and the others then follow it.
INLINE void synchronise() {
  if (__syncthreads_count(1) != THREADS) quit();
}
