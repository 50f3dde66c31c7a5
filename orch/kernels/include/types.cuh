// Integer names, and arithmetic on 32-bit words of elements. No CUDA header is needed at run time.
#pragma once

#define INLINE __device__ __forceinline__
#ifndef STEP  // what a plan's ops call
#define STEP INLINE
#endif
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

INLINE u64 device_nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory");
  return now;
}

template <bool First, class A, class B>
struct Choice { using type = A; };
template <class A, class B>
struct Choice<false, A, B> { using type = B; };

enum class Type { float16, bfloat16, float32, int32, uint32, uint8 };  // bytes are only moved
enum class Reduction { sum, min, max };
enum class Fit { even, padded, misaligned };               // see kernels/geometry.py
enum class CheckedBy { nobody, spare_block, last_block };  // likewise

template <Type T>
constexpr bool is_narrow = T == Type::float16 || T == Type::bfloat16;

template <Type T>
INLINE float widen(u16 bits) {
  if constexpr (T == Type::bfloat16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest even.
template <Type T>
INLINE u16 narrow(float value) {
  if constexpr (T == Type::bfloat16) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

template <Type T>
INLINE u32 narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  if constexpr (T == Type::bfloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return u32(narrow<T>(high)) << 16 | narrow<T>(low);
#endif
}

template <Reduction R, class Number>
INLINE Number reduce(Number a, Number b) {
  if constexpr (R == Reduction::sum) return a + b;
  return R == Reduction::min ? min(a, b) : max(a, b);  // as in NCCL, a NaN loses to any number
}

template <Type T, Reduction R>
INLINE u32 reduce_word(u32 a, u32 b) {
  u32 result;
  if constexpr (T == Type::float16 && R == Reduction::sum) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#if __CUDA_ARCH__ >= 800
  } else if constexpr (T == Type::bfloat16 && R == Reduction::sum) {
    constexpr u32 ones = 0x3f803f80;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(ones), "r"(b));
#endif
  } else if constexpr (is_narrow<T>) {
    u32 low = narrow<T>(reduce<R>(widen<T>(a), widen<T>(b)));
    u32 high = narrow<T>(reduce<R>(widen<T>(a >> 16), widen<T>(b >> 16)));
    result = high << 16 | low;
  } else if constexpr (T == Type::float32) {
    result = __float_as_uint(reduce<R>(__uint_as_float(a), __uint_as_float(b)));
  } else if constexpr (T == Type::int32 && R != Reduction::sum) {
    result = reduce<R>(int(a), int(b));
  } else {
    result = reduce<R>(a, b);
  }
  return result;
}
