// Reduces the sources of one item. Sums of 16-bit numbers are kept in float32, and rounded once.
#pragma once
#include "memory.cuh"

template <Reduction R, int Sources, int Divisor, int N>
struct Total {
  // Two numbers round alike either way, since float32 has more than twice their digits.
  static constexpr bool WIDE = is_narrow<TYPE> && R == Reduction::sum && (Sources > 2 || Divisor > 1);
  Words<N> words;
  float low[N], high[N];

  INLINE void add(bool is_first, const Words<N>& value) {
    UNROLL for (int i = 0; i < N; ++i) {
      u32 word = value.word[i];
      if constexpr (WIDE) {
        float a = widen<TYPE>(word), b = widen<TYPE>(word >> 16);
        low[i] = is_first ? a : low[i] + a, high[i] = is_first ? b : high[i] + b;
      } else {
        words.word[i] = is_first ? word : reduce_word<TYPE, R>(words.word[i], word);
      }
    }
  }

  INLINE Words<N> result() const {
    Words<N> result;
    UNROLL for (int i = 0; i < N; ++i) {
      if constexpr (WIDE) result.word[i] = narrow_pair<TYPE>(low[i] / Divisor, high[i] / Divisor);
      else result.word[i] = Divisor > 1 ? divide_word<TYPE, Divisor>(words.word[i]) : words.word[i];
    }
    return result;
  }
};
