// Sums the rows of a run in a fixed order; see grouped.rs.
// Compiled for each FROM, SUM and LANES (elements per vector).
constexpr u32 FAN_IN = 32;
typedef Vector<SUM, LANES> Sum;

// Integers wrap.
template <typename T>
__device__ inline T plus(T a, T b) { return convert<T>((i64)((u64)widen(a) + (u64)widen(b))); }
__device__ inline float plus(float a, float b) { return a + b; }
__device__ inline double plus(double a, double b) { return a + b; }

__device__ inline void accumulate(Sum& sum, Sum term) {
  for (u32 lane = 0; lane < LANES; lane++) sum.lane[lane] = plus(sum.lane[lane], term.lane[lane]);
}

// Adds `count` terms from `first` on, in order, with several loads in flight.
template <typename Load>
__device__ inline void add_each(Sum& sum, u32 first, u32 count, Load load) {
  constexpr u32 IN_FLIGHT = 4;
  u32 end = first + count;
  for (; first + IN_FLIGHT <= end; first += IN_FLIGHT) {
    Sum terms[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) terms[i] = load(first + i);
#pragma unroll
    for (const Sum& term : terms) accumulate(sum, term);
  }
#pragma unroll 1
  for (; first < end; first++) accumulate(sum, load(first));
}

// A column is one vector of a row.
struct Terms {
  RowMap rows;
  Span<const u32> labels;
  Span<const u32> order;
  Span<const float> factors;
  u64 partials[2];
  u64 dim;

  // A column of the row at the sorted position `k`.
  __device__ Sum row(u64 k, u32 column) const {
    auto loaded = ((const Vector<FROM, LANES>*)rows.address(order[k]))[column];
    Sum sum;
    for (u32 lane = 0; lane < LANES; lane++) sum.lane[lane] = convert<SUM>(loaded.lane[lane]);
    if (factors.data) {
      for (SUM& value : sum.lane) value = convert<SUM>(convert<float>(value) * factors[order[k]]);
    }
    return sum;
  }

  __device__ Sum& partial(u32 level, u64 block, u32 column) const {
    return ((Sum*)partials[level])[block * (dim / LANES) + column];
  }

  // The sum of a column over the sorted positions from `k` to below `end`.
  __device__ Sum sum(u32 k, u32 end, u32 column) const {
    Sum sum = {};
    while (k < end) {
      auto at_block = [&](u32 rows) { return partials[0] && k % rows == 0 && end - k >= rows; };
      if (at_block(FAN_IN * FAN_IN) && partials[1]) {
        accumulate(sum, partial(1, k / (FAN_IN * FAN_IN), column));
        k += FAN_IN * FAN_IN;
      } else if (at_block(FAN_IN)) {
        u32 blocks = min(end - k, FAN_IN * FAN_IN - k % (FAN_IN * FAN_IN)) / FAN_IN;
        // A large block is summed by itself, as `sum_blocks` would have.
        bool is_large = blocks == FAN_IN;
        Sum inner = is_large ? Sum{} : sum;
        add_each(inner, k / FAN_IN, blocks, [&](u32 block) { return partial(0, block, column); });
        if (is_large) {
          accumulate(sum, inner);
        } else {
          sum = inner;
        }
        k += blocks * FAN_IN;
      } else {
        u32 rows = min(end - k, FAN_IN - k % FAN_IN);
        add_each(sum, k, rows, [&](u32 position) { return row(position, column); });
        k += rows;
      }
    }
    return sum;
  }
};
