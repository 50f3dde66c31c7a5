// Word access to a buffer whose parts end in padding, or do not start on 16 bytes.
// A plain operand then has three slots: its address, the real bytes from there to the end of its part
// (negative if it starts in the padding), and the address of that part's padding.
#pragma once
#include "frame.cuh"

constexpr int PLAIN_SLOTS = RAGGED ? 3 : 1;

// How many of the operand's first bytes are real, contiguous and aligned for vector access.
INLINE u64 direct_bytes(int at) {
  i64 real = slot(at + 1);
  return slot(at) % 16 || real < 0 ? 0 : real;
}

__device__ __noinline__ u64 locate_past_part(int at, u64 offset, u64 part_bytes, u64 padded_part_bytes) {
  i64 beyond = offset - slot(at + 1);
  u64 parts = (beyond + part_bytes) / padded_part_bytes;
  u64 padding = parts * (padded_part_bytes - part_bytes);
  beyond -= parts * padded_part_bytes;
  return beyond < 0 ? slot(at) + offset - padding : slot(at + 2) + padding + beyond;
}

INLINE u64 locate(const Arguments& args, int at, u64 offset) {
  if (i64(offset) < i64(slot(at + 1))) return slot(at) + offset;
  return locate_past_part(at, offset, args.part_bytes, args.padded_part_bytes);
}

INLINE Words<1> load_ragged(const Arguments& args, int at, u64 offset) {
  if constexpr (!is_narrow<TYPE>) return load_plain<1>(locate(args, at, offset));
  u16 halves[2];
  UNROLL for (int i = 0; i < 2; ++i)
    asm volatile("ld.global.b16 %0, [%1];" : "=h"(halves[i]) : "l"(locate(args, at, offset + 2 * i)) : "memory");
  return {u32(halves[1]) << 16 | halves[0]};
}

INLINE void store_ragged(const Arguments& args, int at, u64 offset, Words<1> value) {
  if constexpr (!is_narrow<TYPE>) return store_plain<1>(locate(args, at, offset), value);
  UNROLL for (int i = 0; i < 2; ++i)
    asm volatile("st.global.b16 [%0], %1;"
                 :: "l"(locate(args, at, offset + 2 * i)), "h"(u16(value.word[0] >> 16 * i)) : "memory");
}
