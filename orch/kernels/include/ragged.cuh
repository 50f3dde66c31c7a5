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

// For an operand that runs on into later parts.
__device__ __noinline__ u64 locate_in_later_part(int at, u64 offset, u64 part_bytes, u64 padded_part_bytes) {
  i64 beyond = offset - slot(at + 1);
  u64 parts = (beyond + part_bytes) / padded_part_bytes;
  u64 padding = parts * (padded_part_bytes - part_bytes);
  beyond -= parts * padded_part_bytes;
  return beyond < 0 ? slot(at) + offset - padding : slot(at + 2) + padding + beyond;
}

// Where the halves of a word are. Of 16-bit elements, one can be real and the other padding.
struct Halves {
  u64 low, high;

  INLINE Halves(const Arguments& args, int at, u64 offset) {
    i64 beyond = offset - slot(at + 1);
    u64 real = slot(at) + offset, padding = slot(at + 2) + beyond;
    low = beyond < 0 ? real : padding;
    high = (beyond < -2 ? real : padding) + 2;
    if (beyond >= i64(args.padded_part_bytes - args.part_bytes)) {
      low = locate_in_later_part(at, offset, args.part_bytes, args.padded_part_bytes);
      if constexpr (is_narrow<TYPE>) high = locate_in_later_part(at, offset + 2, args.part_bytes, args.padded_part_bytes);
    }
  }
};

// Of 8-bit elements, each is found and moved by itself.
INLINE u8* locate_byte(const Arguments& args, int at, u64 offset) {
  i64 beyond = offset - slot(at + 1);
  if (beyond >= i64(args.padded_part_bytes - args.part_bytes))
    return (u8*)locate_in_later_part(at, offset, args.part_bytes, args.padded_part_bytes);
  return (u8*)(beyond < 0 ? slot(at) + offset : slot(at + 2) + beyond);
}

// The halves stay apart until the word is used, so that the loads of many words are in flight together.
struct RaggedWord {
  u32 low, high;

  INLINE operator Words<1>() const { return {is_narrow<TYPE> ? high << 16 | low : low}; }
};

INLINE RaggedWord load_ragged(const Arguments& args, int at, u64 offset) {
  if constexpr (TYPE == Type::uint8) {
    u32 word = 0, byte;
    UNROLL for (int i = 0; i < 4; ++i) {
      asm volatile("ld.global.u8 %0, [%1];" : "=r"(byte) : "l"(locate_byte(args, at, offset + i)) : "memory");
      word |= byte << 8 * i;
    }
    return {word, 0};
  }
  Halves place(args, at, offset);
  if constexpr (!is_narrow<TYPE>) return {load_plain<1>(place.low).word[0], 0};
  RaggedWord word;
  asm volatile("ld.global.u16 %0, [%2]; ld.global.u16 %1, [%3];"
               : "=r"(word.low), "=r"(word.high) : "l"(place.low), "l"(place.high) : "memory");
  return word;
}

INLINE void store_ragged(const Arguments& args, int at, u64 offset, Words<1> value) {
  if constexpr (TYPE == Type::uint8) {
    UNROLL for (int i = 0; i < 4; ++i)
      asm volatile("st.global.u8 [%0], %1;" :: "l"(locate_byte(args, at, offset + i)), "r"(value.word[0] >> 8 * i) : "memory");
    return;
  }
  Halves place(args, at, offset);
  if constexpr (!is_narrow<TYPE>) return store_plain<1>(place.low, value);
  asm volatile("{ .reg .b16 l, h; mov.b32 {l, h}, %2; st.global.b16 [%0], l; st.global.b16 [%1], h; }"
               :: "l"(place.low), "l"(place.high), "r"(value.word[0]) : "memory");
}
