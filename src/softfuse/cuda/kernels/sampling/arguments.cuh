// The sampler's arguments. Its optional tensors are described at run time, by a pointer that may be null and a format,
// so that one kernel serves every mix of them. The generated source declares `role` and `Format`, from the lists in
// cuda/rows/sampler.py.
#pragma once
#include "sampling/exchange.cuh"

// Mirrors `Request` in core/call.py, and adds the token of `top_logprobs`. A softcap of infinity is off. Field i has
// role i, and takes the i-th eight bytes.
struct Request {
  u64 seed, position;
  i64 top_k;
  alignas(8) float temperature, top_p, min_p;
  u64 draw;
  alignas(8) float softcap, repetition_penalty, frequency_penalty, presence_penalty;
  i64 token;
};

// The roles before `bias` have one value for each row, and the others run along the row.
constexpr int PER_ROW_ROLES = role::bias;

// cuda/rows/sampler.py lists the same fields, and the generated source checks them with static_assert. The strides and
// steps of optional tensors count bytes.
struct SampleArguments {
  Request request;
  i64 stride[role::COUNT][BATCH_DIMS];
  i64 step[role::COUNT - PER_ROW_ROLES];
  int format[role::COUNT];
  char* optional[role::COUNT];
  Arguments row;

  // Where a row of an optional tensor starts. An absent tensor has strides of 0, so the result is then null.
  DEVICE const char* start_of(int which, u64 row_number) const {
    const char* start = optional[which];
    for_each_batch_index(row, row_number, [&](int d, i64 index) { start += index * stride[which][d]; });
    return start;
  }
};

DEVICE int bytes_of(int format) { return format & 15; }

// A row's request, with its tensors' values filled in. It lies in shared memory, and so takes no registers.
struct Settings {
  union {
    Request request;
    u64 field[PER_ROW_ROLES];
  };
  float scale, least_power;  // the reciprocal of the temperature, and the base-2 logarithm of min-p

  // The block's last warp loads the settings, one to a lane, so all of them cost one trip to memory. A block barrier
  // must separate this from any read. A thread returns false if its setting is out of range.
  DEVICE static bool load(const SampleArguments& arguments, i64 row) {
    if (thread_index() < THREADS - 32) return true;
    const int which = lesser(warp_lane(), PER_ROW_ROLES - 1), format = arguments.format[which];
    const char* from = arguments.start_of(which, row);
    const u64 number = reinterpret_cast<const u64*>(&arguments.request)[which];
    Bits<8> bits{{u32(number), u32(number >> 32)}};
    if (bytes_of(format) == 8) bits = load_global<8>(from);
    if (bytes_of(format) == 4) bits.word[0] = load_global<4>(from).word[0];
    if (bytes_of(format) == 2) bits.word[0] = load_global<2>(from).word[0];
    const u32 low = bits.word[0];
    const u32 widened = as_bits(format == FLOAT16 ? unpack(Half{}, low, 0) : unpack(BFloat16{}, low, 0));
    const u64 own =
        u64(format == INT32 ? int(low) >> 31 : bits.word[1]) << 32 | (bytes_of(format) == 2 ? widened : low);

    Settings& settings = block_shared<Settings>();
    if (warp_lane() == which) settings.field[which] = own;
    const float x = as_float(own), scale = lesser(greater(1.f / fabsf(x), 0x1p-120f), 0x1p120f), power = log2f(x);
    if (which == role::temperature) settings.scale = scale;
    if (which == role::min_p) settings.least_power = power;
    return is_in_range(which, x);
  }

 private:
  // `top_logprobs`, which has the output IDS, takes no temperature of 0. Any integer is in range.
  DEVICE static bool is_in_range(int which, float x) {
    const bool is_finite = fabsf(x) < INF;
    const auto holds = [&](int first, int last, bool condition) {
      return (which < first) | (which > last) | condition;
    };
    return holds(role::temperature, role::temperature, is_finite & (IDS < 0 ? x >= 0.f : x > 0.f)) &
           holds(role::top_p, role::min_p, (x >= 0.f) & (x <= 1.f)) &
           holds(role::softcap, role::repetition_penalty, x > 0.f) &
           holds(role::repetition_penalty, role::presence_penalty, is_finite);
  }
};

struct Softcap {
  float cap, inverse;

  DEVICE explicit Softcap(float cap) : cap(cap), inverse(1.f / fmaxf(cap, 0x1p-126f)) {}
  DEVICE float operator()(float x) const { return cap * tanhf(x * inverse); }
};
