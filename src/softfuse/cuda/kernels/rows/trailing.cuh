// A batch of split rows that is larger than the L2 cache. The blocks that write run in the same launch as those that
// reduce, and trail them by a row and TRAIL blocks, so that their input is still in the cache.
//
// No block waits. Every state starts as NaN, and a NaN survives any merge. A writer whose row's state is NaN has come
// too soon, or the row is NaN: either way it leaves its part to a last launch. So the order of blocks changes no bit.
#pragma once
#include "rows/kernel.cuh"

static_assert(SPLIT && ROUNDS == 1 && STATE_BYTES == 8 && THREADS == LANES);

// The scratch memory has a state for each part of each row, and then a slot that says whether the part is still to write.
class Parts {
  const Arguments& arguments;
  Slot *states, *left;
  u32 count;

 public:
  DEVICE explicit Parts(const Arguments& arguments) : arguments(arguments), count(arguments.rows * arguments.parts) {
    states = reinterpret_cast<Slot*>(arguments.partials), left = states + count;
    wait_for_earlier_kernels();
  }

  DEVICE void clear() const {
    admit_next_kernel();
    const u32 number = block_index() * THREADS + thread_index();
    if (number < count) store_global(states + number, Slot{{~0u, ~0u}});
  }

  // There are two blocks for each part. Readers come first, then the two kinds take turns, and writers come last.
  template <class Formula> DEVICE void read_or_write(Formula formula) const {
    const u32 block = block_index(), lead = lesser(arguments.parts + TRAIL, count);
    const bool first = block < lead, last = block >= 2 * count - lead;
    if (first || (!last && (block - lead) % 2 == 0)) {
      Row<0> row(arguments, Place(first ? block : (block + lead) / 2, arguments.parts));
      formula(row);
    } else {
      const u32 number = last ? block - count : (block - lead) / 2;
      Row<1, true> row(arguments, Place(number, arguments.parts));
      formula(row);
      if (thread_index() == 0) store_global(left + number, Slot{{row.gave_up, 0}});
    }
  }

  // Few are left, so each block looks at many. Neighbours are left together, so they go to different blocks.
  template <class Formula> DEVICE void write_the_rest(Formula formula) const {
    const auto nth = [&](int n) { return block_index() + n * block_count(); };
    u32 todo = 0;
    UNROLL for (int n = 0; n < PARTS_CHECKED; ++n) todo |= (nth(n) < count ? load_global<8>(left + nth(n)).word[0] : 0) << n;
    NO_UNROLL while (todo) {
      const int n = bit_length(todo) - 1;
      todo ^= 1u << n;
      Row<1> row(arguments, Place(nth(n), arguments.parts));
      formula(row);
      sync_block();  // The next part uses the same slots.
    }
  }
};

template <int LAUNCH, class Formula> DEVICE void run_trailing(const Parts& parts, Formula formula) {
  if constexpr (LAUNCH == 0) parts.clear();
  else if constexpr (LAUNCH == 1) parts.read_or_write(formula);
  else parts.write_the_rest(formula);
}

// The loop of the last launch takes more registers.
#define DEFINE_TRAILING_KERNEL(name, launch, ...)                                               \
  KERNEL(THREADS, launch < 2 ? RESIDENT : (RESIDENT + 1) / 2) name(const Arguments arguments) { \
    run_trailing<launch>(Parts(arguments), [](auto& row) { __VA_ARGS__; });                     \
  }
