// What the sampler does to logits before it filters them: the softcap, the bias, the penalties and the allowed mask.
// The arithmetic is float32, rounded step by step as in reference/sampling.py.
#pragma once
#include "rows/memory.cuh"
#include "sampling/arguments.cuh"

// The positions that a thread adjusts at once: DEPTH groups of N consecutive values. N is 1, or 4 if every tensor's row
// has vectors.
template <int N, int DEPTH> struct Groups { u32 start[DEPTH]; };

// One row of an optional tensor.
struct Span {
  const char* start;
  i64 step;
  int format;

  DEVICE Span(const SampleArguments& arguments, int which, i64 row)
      : start(arguments.start_of(which, row)),
        step(arguments.step[which - PER_ROW_ROLES]),
        format(arguments.format[which]) {}

  DEVICE bool has_vectors() const {
    const int bytes = bytes_of(format);
    const bool is_aligned = format == PACKED || (reinterpret_cast<u64>(start) & (lesser(4 * bytes, 16) - 1)) == 0;
    return format == ABSENT || (step == bytes && is_aligned);
  }

  // `load_floats` and `load_integers` convert at once, so a thread stalls in them until its loads arrive.
  template <int N, int DEPTH> DEVICE void load_floats(float (&x)[N * DEPTH], Groups<N, DEPTH> groups) const {
    if (format == FLOAT32) load<4>(x, groups, [](const u32* word, int i) { return as_float(word[i]); });
    else if (format == FLOAT16)
      load<2>(x, groups, [](const u32* word, int i) { return unpack(Half{}, word[i / 2], i % 2); });
    else load<2>(x, groups, [](const u32* word, int i) { return unpack(BFloat16{}, word[i / 2], i % 2); });
  }

  template <int N, int DEPTH> DEVICE void load_integers(float (&x)[N * DEPTH], Groups<N, DEPTH> groups) const {
    if (format == INT32) {
      load<4>(x, groups, [](const u32* word, int i) { return int(word[i]); });
    } else if (format == INT16) {
      load<2>(x, groups, [](const u32* word, int i) { return short(word[i / 2] >> i % 2 * 16); });
    } else if (format != INT64) {
      const int sign = format == INT8 ? 0x80 : 0;
      load<1>(x, groups, [&](const u32* word, int i) { return int(word[0] >> 8 * i & 0xff ^ sign) - sign; });
    } else {
      constexpr int EACH = lesser(N, 2);
      UNROLL for (int first = 0; first < N * DEPTH; first += EACH) {
        const auto wide = load_once<8 * EACH>(address<N, 8>(groups.start[first / N]) + first % N * 8);
        UNROLL for (int i = 0; i < EACH; ++i) x[first + i] = i64(u64(wide.word[2 * i + 1]) << 32 | wide.word[2 * i]);
      }
    }
  }

  // Flags are decoded in a later step, so that their loads are in flight together with the others.
  template <int N, int DEPTH> DEVICE void load_flags(u32 (&raw)[DEPTH], Groups<N, DEPTH> groups) const {
    const bool is_packed = format == PACKED;
    UNROLL for (int j = 0; j < DEPTH; ++j) {
      const u32 position = groups.start[j];
      if constexpr (N == 4) raw[j] = load_global<4>(start + (position >> 3 * is_packed & ~3u)).word[0];
      else
        raw[j] = is_packed ? load_global<4>(start + position / 32 * step).word[0]
                           : load_global<1>(start + position * step).word[0];
    }
  }

  // Gives each group a word whose byte i is nonzero if flag i is set. The product moves four bits to four bytes.
  template <int N, int DEPTH> DEVICE void decode_flags(u32 (&raw)[DEPTH], Groups<N, DEPTH> groups) const {
    if (format == PACKED)
      UNROLL for (int j = 0; j < DEPTH; ++j) raw[j] = (raw[j] >> groups.start[j] % 32 & 15) * 0x00204081 & 0x01010101;
  }

 private:
  template <int N, int BYTES> DEVICE const char* address(u32 index) const {
    return start + index * (N > 1 ? BYTES : step);
  }

  // A bias or counts can be as large as the logits, and should not push the logits out of the L2 cache.
  template <int BYTES> DEVICE static Bits<BYTES> load_once(const char* from) { return load_chunk<BYTES>(from, true); }

  // Sets each value to decode(the words of its group, its place in that group).
  template <int BYTES, int N, int DEPTH, class F>
  DEVICE void load(float (&x)[N * DEPTH], Groups<N, DEPTH> groups, F decode) const {
    Bits<N * BYTES> raw[DEPTH];
    UNROLL for (int j = 0; j < DEPTH; ++j) raw[j] = load_once<N * BYTES>(address<N, BYTES>(groups.start[j]));
    UNROLL for (int i = 0; i < N * DEPTH; ++i) x[i] = decode(raw[i / N].word, i % N);
  }
};

struct Penalties {
  float repetition, inverse, frequency, presence;

  // One Newton step turns the product with the reciprocal into the rounded quotient.
  DEVICE float operator()(float x, float count, bool is_in_prompt) const {
    const float guess = x * inverse, quotient = fmaf(fmaf(-guess, repetition, x), inverse, guess);
    const float repeated = (count > 0.f) | is_in_prompt ? (x > 0.f ? quotient : x * repetition) : x;
    return count > 0.f ? repeated - (frequency * count + presence) : repeated;
  }
};

class Adjustments {
  const Request& request;
  const Span bias, counts, in_prompt, allowed;
  const float inverse;  // of the repetition penalty, or 0 if all the row's penalties are off
  float least_count = 0.f;

 public:
  DEVICE Adjustments(const SampleArguments& arguments, const Request& request, i64 row)
      : request(request),
        bias(arguments, role::bias, row),
        counts(arguments, role::counts, row),
        in_prompt(arguments, role::in_prompt, row),
        allowed(arguments, role::allowed, row),
        inverse(request.repetition_penalty != 1.f || request.frequency_penalty != 0.f || request.presence_penalty != 0.f
                    ? 1.f / request.repetition_penalty
                    : 0.f) {}

  DEVICE bool has_met_a_negative_count() const { return least_count < 0.f; }

  DEVICE bool have_vectors(const RowMemory& memory) const {
    const bool of_logits = memory.step_of<0>() == 1 && to_boundary<4>(memory.value<0>(0)) == 0;
    return of_logits && bias.has_vectors() && counts.has_vectors() && in_prompt.has_vectors() && allowed.has_vectors();
  }

  template <int N, int DEPTH>
  DEVICE void load(const RowMemory& memory, Groups<N, DEPTH> groups, float (&x)[N * DEPTH]) {
    constexpr int COUNT = N * DEPTH;
    const bool penalises = inverse != 0.f;
    Vector<Element<0>, N> logits[DEPTH];
    u32 prompted[DEPTH] = {}, kept[DEPTH] = {};
    float count[COUNT] = {};
    const auto is_set = [](const u32* flags, int i) { return (flags[i / N] & 0xffu << i % N * 8) != 0; };
    UNROLL for (int j = 0; j < DEPTH; ++j)
      logits[j].bits = load_global<N * sizeof(Element<0>)>(memory.value<0>(groups.start[j]));
    if (penalises && in_prompt.format != ABSENT) in_prompt.load_flags(prompted, groups);
    if (allowed.format != ABSENT) allowed.load_flags(kept, groups);
    if (penalises && counts.format != ABSENT) counts.load_integers(count, groups);

    UNROLL for (int i = 0; i < COUNT; ++i) x[i] = logits[i / N][i % N];
    if (request.softcap != INF) {
      const Softcap softcap(request.softcap);
      UNROLL for (float& each : x) each = softcap(each);
    }
    if (bias.format != ABSENT) {
      float added[COUNT];
      bias.load_floats(added, groups);
      UNROLL for (int i = 0; i < COUNT; ++i) x[i] += added[i];
    }
    if (penalises) {
      in_prompt.decode_flags(prompted, groups);
      const Penalties penalties{request.repetition_penalty, inverse, request.frequency_penalty,
                                request.presence_penalty};
      UNROLL for (int i = 0; i < COUNT; ++i) x[i] = penalties(x[i], count[i], is_set(prompted, i));
      UNROLL for (const float each : count) least_count = fminf(least_count, each);
    }
    if (allowed.format != ABSENT) {
      allowed.decode_flags(kept, groups);
      UNROLL for (int i = 0; i < COUNT; ++i) x[i] = is_set(kept, i) ? x[i] : -INF;
    }
  }
};
