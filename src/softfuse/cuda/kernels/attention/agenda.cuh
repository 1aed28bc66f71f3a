// The agenda of a ragged call: its items in the order in which the blocks claim them. Only the GPU knows the lengths,
// so planner.cuh writes the agenda first, with one block for each pass.
//
// A slot stands for one item in each head, and holds the `Sequence` that those items belong to. So one load tells a
// block all about an item. The longest sequences come first. Their order within a bucket of similar lengths varies
// from run to run, but no result depends on it.
#pragma once
#include "attention/arguments.cuh"
#include "base/state.cuh"
#include "hopper/ring.cuh"

DEVICE i64 load_index(const char* indices, IndexLayout layout, i64 n) {
  const char* address = indices + n * layout.stride;
  if (!layout.is_wide) return int(load_global<4>(address).word[0]);
  const Bits<8> bits = load_global<8>(address);
  return u64(bits.word[1]) << 32 | bits.word[0];
}

struct alignas(16) Sequence {
  int own_origin, rows;
  int streamed_origin;  // -1 for the tokens before the first boundary, and for those after the last
  int columns;          // -1 for a length that the block table cannot hold
  int first_slot, splits;
  int first_part, first_merge;  // see split.cuh

  DEVICE bool is_outside() const { return streamed_origin < 0; }
};

// The slots follow this header. They form two queues, because a paged sequence with few queries is bound by memory,
// and any other by the tensor cores. Some blocks start in each queue, so that both kinds of work run at the same time.
struct alignas(16) Agenda {
  static constexpr int WIDE = 0, NARROW = 1;
  u32 ends[2];        // of each queue, in items. The narrow items follow the wide ones.
  u32 narrow_blocks;  // how many blocks start in the narrow queue
  u32 merges;         // see split.cuh
  u32 next[2];        // each queue's first unclaimed item

  DEVICE static Agenda* of(const Arguments& arguments, int pass) {
    return reinterpret_cast<Agenda*>(arguments.agendas) + i64(pass) * (1 + arguments.batch.slots);
  }

  DEVICE Sequence load_slot(u32 slot) const {
    const auto* halves = reinterpret_cast<const Bits<16>*>(this + 1 + slot);
    const Bits<16> a = load_global<16>(halves), b = load_global<16>(halves + 1);
    return {int(a.word[0]), int(a.word[1]), int(a.word[2]), int(a.word[3]),
            int(b.word[0]), int(b.word[1]), int(b.word[2]), int(b.word[3])};
  }

  DEVICE void fill_slots(const Sequence& x, u32 count) {
    auto* halves = reinterpret_cast<Bits<16>*>(this + 1 + x.first_slot);
    for (u32 n = 0; n < count; ++n, halves += 2) {
      store_global<16>(halves, {{u32(x.own_origin), u32(x.rows), u32(x.streamed_origin), u32(x.columns)}});
      store_global<16>(halves + 1, {{u32(x.first_slot), u32(x.splits), u32(x.first_part), u32(x.first_merge)}});
    }
  }
};

static_assert(sizeof(Agenda) == sizeof(Sequence) && sizeof(Sequence) == 32);
