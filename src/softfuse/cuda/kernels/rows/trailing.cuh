// Kernels for a batch of split rows that is larger than the L2 cache. Reader blocks reduce the parts of a row, and
// writer blocks store its result. Both run in the same launch, and the writers trail the readers by one row plus TRAIL
// blocks, so that a writer's input is still in the L2 cache.
//
// No block waits for another. A first launch sets every partial state to NaN, and a NaN survives any merge. If a writer
// finds that its row's state is NaN, either some reader has not finished or the row contains a NaN. In both cases the
// writer defers its part to a third launch. So the order in which blocks run changes no bit of the result.
#pragma once
#include "rows/kernel.cuh"

static_assert(SPLIT && ROUNDS == 1 && STATE_BYTES == 8 && THREADS == LANES);

// The scratch holds a state for each part of each row, followed by a slot for each part that says whether it was
// deferred.
class Parts {
  const Arguments& arguments;
  Slot *states, *deferred;
  u32 count;

 public:
  DEVICE explicit Parts(const Arguments& arguments) : arguments(arguments), count(arguments.rows * arguments.parts) {
    states = reinterpret_cast<Slot*>(arguments.partials), deferred = states + count;
    wait_for_earlier_kernels();
  }

  DEVICE void clear() const {
    launch_dependents();
    const u32 number = block_index() * THREADS + thread_index();
    if (number < count) store_global(states + number, Slot{{~0u, ~0u}});
  }

  // Each part has a reader block and a writer block. The grid starts with `lead` readers, then readers and writers
  // alternate, and it ends with the remaining writers.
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
      if (thread_index() == 0) store_global(deferred + number, Slot{{row.gave_up, 0}});
    }
  }

  // Writes the deferred parts. They are few, so each block checks PARTS_CHECKED parts. Neighbouring parts tend to be
  // deferred together, so they are assigned to different blocks.
  template <class Formula> DEVICE void write_the_rest(Formula formula) const {
    const auto nth = [&](int n) { return block_index() + n * block_count(); };
    u32 todo = 0;
    UNROLL for (int n = 0; n < PARTS_CHECKED; ++n)
      todo |= (nth(n) < count ? load_global<8>(deferred + nth(n)).word[0] : 0) << n;
    NO_UNROLL while (todo) {
      const int n = bit_length(todo) - 1;
      todo ^= 1u << n;
      Row<1> row(arguments, Place(nth(n), arguments.parts));
      formula(row);
      sync_block();  // The next part reuses the same shared-memory slots.
    }
  }
};

template <int LAUNCH, class Formula> DEVICE void run_trailing(const Parts& parts, Formula formula) {
  if constexpr (LAUNCH == 0) parts.clear();
  else if constexpr (LAUNCH == 1) parts.read_or_write(formula);
  else parts.write_the_rest(formula);
}

// The last launch's loop needs more registers, so its launch bounds ask for half as many resident blocks.
#define DEFINE_TRAILING_KERNEL(name, launch, ...)                                               \
  KERNEL(THREADS, launch < 2 ? RESIDENT : (RESIDENT + 1) / 2) name(const Arguments arguments) { \
    run_trailing<launch>(Parts(arguments), [](auto& row) { __VA_ARGS__; });                     \
  }
