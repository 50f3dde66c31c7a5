// Every data op: reduce some sources, and store the result in some destinations.
#pragma once
#include "ragged.cuh"
#include "waits.cuh"

enum class Packets {
  awaited,   // poll until their flags are ready
  fenced,    // the same, and they order other data: acquire after reading, release before writing
  verbatim,  // copy them as they are
};

// A move's slots are its packet sources, plain sources, plain destinations and packet destinations.
template <int PacketSources, int PlainSources, int PlainDestinations, int PacketDestinations, Reduction R, Packets P,
          int Divisor = 1>
struct Shape {
  static constexpr int packet_sources = PacketSources, plain_sources = PlainSources;
  static constexpr int plain_destinations = PlainDestinations, packet_destinations = PacketDestinations;
  static constexpr Reduction reduction = R;
  static constexpr Packets packets = P;
  static constexpr int divisor = Divisor;
  static constexpr int plain_at = PacketSources;
  static constexpr int destinations_at = plain_at + PlainSources * PLAIN_SLOTS;
  static constexpr int packets_at = destinations_at + PlainDestinations * PLAIN_SLOTS;
  static constexpr int slots = packets_at + PacketDestinations;
  // A thread handles one packet at a time, so that a warp's packets are contiguous.
  static constexpr int words = PacketSources + PacketDestinations ? PACKET_WORDS : 4;
};

// The sources that a thread loads before it uses any. Eight vectors fill half of its 64 registers.
constexpr int BATCH = 8;

// One thread's items: `Unroll` of them, `STRIDE` apart, each N words of data. Those past `left` are skipped.
template <class S, int N, int Unroll, bool Ragged, int Batch = BATCH>
struct Items {
  using Loaded = typename Choice<Ragged, RaggedWord, Words<N>>::type;
  static constexpr u32 STRIDE = THREADS * SPLIT;
  const Arguments& args;
  int at;
  u64 first;
  u32 left;
  Words<N> total[Unroll];

  INLINE bool live(int u) const { return u == 0 || u * STRIDE < left; }
  INLINE u64 plain_offset(int u) const { return (first + u * STRIDE) * (4 * N); }
  INLINE u64 packet_offset(int u) const { return 2 * plain_offset(u); }

  INLINE void fold(bool is_first, int u, const Words<N>& value) {
    UNROLL for (int i = 0; i < N; ++i)
      total[u].word[i] = is_first ? value.word[i] : reduce_word<TYPE, S::reduction>(total[u].word[i], value.word[i]);
  }

  INLINE void load_source(int source, Loaded (&values)[Unroll]) const {
    int operand = at + S::plain_at + source * PLAIN_SLOTS;
    u64 address = Ragged ? 0 : slot(operand);
    UNROLL for (int u = 0; u < Unroll; ++u) {
      if (!live(u)) continue;
      if constexpr (Ragged) values[u] = load_ragged(args, operand, plain_offset(u));
      else values[u] = load_plain<N>(address + plain_offset(u));
    }
  }

  template <int Count>
  INLINE void read_batch(int start, bool is_first) {
    Loaded values[Count][Unroll] = {};
    UNROLL for (int s = 0; s < Count; ++s) load_source(start + s, values[s]);
    UNROLL for (int s = 0; s < Count; ++s)
      UNROLL for (int u = 0; u < Unroll; ++u) fold(is_first && s == 0, u, values[s][u]);
  }

  INLINE void read_plain() {
    if constexpr (S::plain_sources > 0) {
      constexpr int leading = (S::plain_sources - 1) % Batch + 1;
      read_batch<leading>(0, S::packet_sources == 0);
      ROLLED for (int start = leading; start < S::plain_sources; start += Batch) read_batch<Batch>(start, false);
    }
  }

  // A batch is polled as a whole, so the round trips of late packets overlap.
  INLINE void read_packets(u32 flag) {
    UNROLL for (int start = 0; start < S::packet_sources; start += BATCH) {
      for (Patience patience;;) {
        Packet<N> packets[BATCH][Unroll] = {};
        auto for_each = [&](auto action) {
          UNROLL for (int s = 0; s < BATCH; ++s)
            UNROLL for (int u = 0; u < Unroll; ++u)
              if (start + s < S::packet_sources) action(s, u);
        };
        u64 address;
        for_each([&](int s, int u) {
          if (u == 0) address = slot(at + start + s);
          if (live(u)) packets[s][u].load(address + packet_offset(u));
        });
        int late = -1;
        for_each([&](int s, int u) { late = live(u) && !packets[s][u].ready(flag) ? s : late; });
        if (late < 0) {
          for_each([&](int s, int u) { fold(start + s == 0, u, packets[s][u].data()); });
          break;
        }
        patience.endure(args, at + start + late);
      }
    }
  }

  INLINE void write_plain() const {
    UNROLL for (int d = 0; d < S::plain_destinations; ++d) {
      int operand = at + S::destinations_at + d * PLAIN_SLOTS;
      u64 address = Ragged ? 0 : slot(operand);
      UNROLL for (int u = 0; u < Unroll; ++u) {
        if (!live(u)) continue;
        if constexpr (Ragged) store_ragged(args, operand, plain_offset(u), total[u]);
        else store_plain<N>(address + plain_offset(u), total[u]);
      }
    }
  }

  INLINE void write_packets(const Packet<N> (&packets)[Unroll]) const {
    UNROLL for (int d = 0; d < S::packet_destinations; ++d) {
      u64 address = slot(at + S::packets_at + d);
      UNROLL for (int u = 0; u < Unroll; ++u)
        if (live(u)) packets[u].store(address + packet_offset(u));
    }
  }

  INLINE void read(u32 flag) {
    if constexpr (S::packet_sources == 0) {
      read_plain();
    } else if constexpr (S::plain_sources == 1 && S::packets != Packets::fenced) {
      Loaded own[Unroll] = {};
      load_source(0, own);
      read_packets(flag);
      UNROLL for (int u = 0; u < Unroll; ++u) fold(false, u, own[u]);
    } else {
      read_packets(flag);
      if constexpr (S::packets == Packets::fenced) fence();
      read_plain();
    }
  }

  INLINE void run() {
    if constexpr (S::packets == Packets::verbatim) {
      Packet<N> packets[Unroll] = {};
      UNROLL for (int u = 0; u < Unroll; ++u)
        if (live(u)) packets[u].load(slot(at) + packet_offset(u));
      write_packets(packets);
    } else {
      u32 flag = S::packet_sources + S::packet_destinations ? frame.flag : 0;
      read(flag);
      if constexpr (S::divisor > 1) {
        UNROLL for (int u = 0; u < Unroll; ++u)
          UNROLL for (int i = 0; i < N; ++i) total[u].word[i] = divide_word<TYPE, S::divisor>(total[u].word[i]);
      }
      write_plain();
      if constexpr (S::packet_destinations > 0) {
        if constexpr (S::packets == Packets::fenced) fence();
        Packet<N> packets[Unroll];
        UNROLL for (int u = 0; u < Unroll; ++u) packets[u] = Packet<N>::of(total[u], flag);
        write_packets(packets);
      }
    }
  }
};

// From an item's number within this slice to its number within the whole operand.
template <int N>
INLINE u64 spread(const Arguments& args, u64 item) {
  if constexpr (SPLIT == 1) return item;
  u32 shift = args.granule_shift + (N == 4 ? 0 : N == 2 ? 1 : 2);
  return item + (((item >> shift) * (SPLIT - 1) + slice()) << shift);
}

// Runs `Moves` moves of one shape over this slice's units [first, last).
template <class S, int Moves, bool Ragged>
INLINE void sweep(const Arguments& args, int at, u64 first, u64 last) {
  constexpr int N = Ragged ? 1 : S::words;
  // In a long move, each warp goes through its plain sources one at a time. Warps then drift apart, and
  // memory sees a steady mix of loads and stores, which it serves a tenth faster than bursts of each.
  constexpr int batch = Ragged ? BATCH : 1;
  constexpr int registers = (2 * S::packet_sources + S::plain_sources) * N;
  constexpr int fitting = registers <= 4 ? 8 : registers <= 8 ? 4 : registers <= 16 || !S::packet_sources ? 2 : 1;
  constexpr int unroll = !Ragged ? fitting : registers <= 2 ? 4 : registers <= 4 ? 2 : 1;
  if (first >= last) return;
  first *= 4 / N, last *= 4 / N;

  if (!Ragged && last - first <= THREADS) {
    // Short moves run side by side on different threads, and skip the cost of unrolled code.
    u32 count = last - first;
    u32 shift = Moves == 1 ? 31 : 32 - __clz(count - 1);
    ROLLED for (u32 task = threadIdx.x; task >> shift < Moves; task += THREADS) {
      u32 item = task & ((1u << shift) - 1);
      if (item < count)
        Items<S, N, 1, Ragged>{args, at + int(task >> shift) * S::slots, spread<N>(args, first + item), 1}.run();
      if (Moves == 1) break;
    }
    return;
  }
  // A granule divides THREADS items, so a thread's items are evenly spaced in the whole operand too.
  u64 start = spread<N>(args, first + threadIdx.x), end = spread<N>(args, last);
  ROLLED for (int move = 0; move < Moves; ++move)
    ROLLED for (u64 item = start; item < end; item += unroll * THREADS * SPLIT)
      Items<S, N, unroll, Ragged, batch>{args, at + move * S::slots, item, u32(min(end - item, 1ull << 30))}.run();
}

// The slots at `at` are the block's share in units, then each move's operands.
// A pipeline round narrows the share to `length` units from `skip`.
template <class S, int Moves>
STEP void transfer(const Arguments& args, int at, u64 skip = 0, u64 length = 0) {
  u64 first = slot(at) + skip, last = slot(at + 1);
  if (length) last = min(last, first + length);
  at += 2;
  constexpr int plain_operands = S::plain_sources + S::plain_destinations;
  if constexpr (RAGGED && plain_operands > 0) {
    u64 direct = ~0ull;
    ROLLED for (int move = 0; move < Moves; ++move)
      ROLLED for (int operand = 0; operand < plain_operands; ++operand)
        direct = min(direct, direct_bytes(at + move * S::slots + S::plain_at + operand * PLAIN_SLOTS));
    u64 vector_end = min(last, direct / (16 * SPLIT) >> args.granule_shift << args.granule_shift);
    sweep<S, Moves, false>(args, at, first, vector_end);
    sweep<S, Moves, true>(args, at, max(first, vector_end), last);
  } else {
    sweep<S, Moves, false>(args, at, first, last);
  }
}
