// Part of machine.cpp: the tensor cores. Each warp computes its own 16 rows of a product, when it waits for it.

namespace {

constexpr int WARP_ROWS = 16, DEPTH = 16, MAX_WIDTH = 256;
constexpr float GARBAGE = 1234.5f;

struct Issued {
  machine::Product product;
  unsigned a_words[4];
  int group;
};

// The true values of an accumulator whose registers hold garbage.
struct Hidden {
  float values[MAX_WIDTH / 2];
  int products;
};

struct LaneProducts {
  std::deque<Issued> issued;
  std::map<float*, Hidden> hidden;
  int groups, waits;
  bool is_fenced;
};

std::vector<LaneProducts> lanes;
std::vector<int> warp_waits;

LaneProducts& own_products() {
  if (lanes.empty()) lanes.resize(cluster_threads()), warp_waits.assign(cluster_threads() / WARP, 0);
  return lanes[running];
}

void end_wgmma() {
  for (const LaneProducts& lane : lanes) {
    if (!lane.issued.empty() && !failure) failure = "a thread exited with a wgmma in flight";
  }
  lanes.clear();
}

float widened(uint16_t bits, bool is_half) {
  const auto as_float = [](uint32_t word) { return __builtin_bit_cast(float, word); };
  if (!is_half) return as_float(bits << 16);
  const uint32_t sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
  return rest >= 0x7c00 << 13 ? as_float(sign | 0x7f800000 | rest) : as_float(sign | rest) * 0x1p112f;
}

// Calls visit(address, index, k) for each chunk of an operand, for `count` values of its M or N index from `first`. A
// chunk's 8 values run along k, or along the index if the operand is MN-major. This follows the canonical layouts of
// the PTX manual for the 128-byte swizzle.
template <class Visit>
void each_operand_chunk(uint64_t descriptor, bool is_mn_major, int first, int count, Visit visit) {
  const auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) * 16; };
  const unsigned start = field(0), leading = field(16), stride = field(32);
  require((descriptor & ~0x3fff3fff3fffull) == 1ull << 62, "a descriptor that is not of the 128-byte swizzle");
  for (int index = first; index < first + count; index += is_mn_major ? 8 : 1) {
    for (int k = 0; k < DEPTH; k += is_mn_major ? 1 : 8) {
      const unsigned offset = is_mn_major ? index / 64 * leading + k / 8 * stride + k % 8 * 128 + index % 64 * 2
                                          : index / 8 * stride + index % 8 * 128 + k * 2;
      visit(swizzled(start + offset), index - first, k);
    }
  }
}

template <class Visit> void each_chunk_of_a(const machine::Product& product, Visit visit) {
  if (product.a_registers) return;
  each_operand_chunk(product.a, product.a_is_transposed, running / WARP % 4 * WARP_ROWS, WARP_ROWS, visit);
}

// Where a lane's value i lies among its warp's rows, in an accumulator or in a left operand.
int row_of(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
int column_of(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

// Computes the oldest product of the running warp.
void complete_a_product() {
  using Floats = float __attribute__((vector_size(16)));
  static float a[WARP_ROWS][DEPTH];
  alignas(Floats) static float b[DEPTH][MAX_WIDTH], sums[WARP_ROWS][MAX_WIDTH];
  LaneProducts* warp = &lanes[running / WARP * WARP];
  const machine::Product product = warp->issued.front().product;
  const auto read = [&](unsigned address, float* to, int step) {
    const auto* values = reinterpret_cast<const uint16_t*>(shared_at(address));
    for (int i = 0; i < 8; ++i) to[i * step] = widened(values[i], product.is_half);
    --chunk_at(address).async_reads;
  };
  each_chunk_of_a(product, [&](unsigned address, int row, int k) {
    read(address, &a[row][k], product.a_is_transposed ? DEPTH : 1);
  });
  each_operand_chunk(product.b, product.b_is_row_major, 0, product.n, [&](unsigned address, int column, int k) {
    read(address, &b[k][column], product.b_is_row_major ? 1 : MAX_WIDTH);
  });
  for (int lane = 0; lane < WARP; ++lane) {
    const Issued& own = warp[lane].issued.front();
    require(own.product.a == product.a && own.product.b == product.b && own.product.adds == product.adds,
            "the lanes of a warp disagree on a wgmma");
    if (!product.a_registers) continue;
    require(!std::memcmp(own.a_words, own.product.a_registers, 16), "a register was changed before its wgmma's wait");
    for (int i = 0; i < 8; ++i)
      a[row_of(lane, i)][column_of(lane, i)] = widened(own.a_words[i / 2] >> i % 2 * 16, product.is_half);
  }

  for (int row = 0; row < WARP_ROWS; ++row) {
    for (int column = 0; column < product.n; column += 8) {
      Floats low = {}, high = {};
      for (int k = 0; k < DEPTH; ++k) {
        const Floats* line = reinterpret_cast<const Floats*>(&b[k][column]);
        low += a[row][k] * line[0], high += a[row][k] * line[1];
      }
      reinterpret_cast<Floats*>(&sums[row][column])[0] = low, reinterpret_cast<Floats*>(&sums[row][column])[1] = high;
    }
  }

  for (int lane = 0; lane < WARP; ++lane) {
    float* d = warp[lane].issued.front().product.d;
    Hidden& hidden = warp[lane].hidden[d];
    for (int i = 0; i < product.n / 2; ++i) {
      const float sum = sums[row_of(lane, i)][column_of(lane, i)];
      hidden.values[i] = product.adds ? hidden.values[i] + sum : sum;
    }
    if (!--hidden.products) {
      require(std::count(d, d + product.n / 2, GARBAGE) == product.n / 2,
              "a register was changed before its wgmma's wait");
      std::copy_n(hidden.values, product.n / 2, d);
    }
    warp[lane].issued.pop_front();
  }
  launch->multiplied += WARP_ROWS * DEPTH * product.n;
}

}  // namespace

namespace machine {

void wgmma_fence() { own_products().is_fenced = true; }

void wgmma(const Product& product) {
  LaneProducts& own = own_products();
  require(own.is_fenced, "a wgmma with no fence since the last wait");
  Issued& issued = own.issued.emplace_back(Issued{product, {}, own.groups});
  if (product.a_registers) std::copy_n(product.a_registers, 4, issued.a_words);
  if (Hidden& hidden = own.hidden[product.d]; !hidden.products++) {
    std::copy_n(product.d, product.n / 2, hidden.values);
    std::fill_n(product.d, product.n / 2, GARBAGE);
  }
  if (running % WARP) return;
  const auto start_reading = [](unsigned address, int, int) { start_async_read(address); };
  each_chunk_of_a(product, start_reading);
  each_operand_chunk(product.b, product.b_is_row_major, 0, product.n, start_reading);
}

void wgmma_commit() { ++own_products().groups; }

void wgmma_wait(int pending) {
  LaneProducts& own = own_products();
  exchange(0);
  // Every other warp gets to run first, so that a producer may refill a buffer that was released too early.
  wait_until(rounds, awaited_round = rounds + 2);
  own.is_fenced = false;
  if (++own.waits <= warp_waits[running / WARP]) return;  // Another lane has done the warp's work.
  ++warp_waits[running / WARP];
  while (!own.issued.empty() && own.issued.front().group < own.groups - pending) complete_a_product();
}

}  // namespace machine
