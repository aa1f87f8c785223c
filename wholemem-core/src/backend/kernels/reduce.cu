// Sums the rows of each run in a fixed order, then stores, adds or applies the sum; see grouped.rs
// and reduce.rs. Compiled for each FROM, SUM, TO, LANES (elements per vector) and FORMULA.
#define STORE 0
#define ADD 1
#define SGD 2
#define ADAM 3
#define ADAGRAD 4
#define RMSPROP 5

constexpr u32 FAN_IN = 32;
typedef Vector<SUM, LANES> Sum;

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
};

// Integers wrap.
template <typename T>
__device__ inline T plus(T a, T b) { return convert<T>((i64)((u64)widen(a) + (u64)widen(b))); }
__device__ inline float plus(float a, float b) { return a + b; }
__device__ inline double plus(double a, double b) { return a + b; }

__device__ inline void accumulate(Sum& sum, Sum term) {
  for (u32 lane = 0; lane < LANES; lane++) sum.lane[lane] = plus(sum.lane[lane], term.lane[lane]);
}

struct SumBlocksArgs {
  Terms terms;
  u64 level;
};

// A thread per column of each block.
KERNEL sum_blocks(const __grid_constant__ SumBlocksArgs op) {
  const Terms& terms = op.terms;
  u64 width = terms.dim / LANES;
  u64 block = thread_index() / width;
  u64 block_rows = op.level ? FAN_IN * FAN_IN : FAN_IN;
  u32 column = thread_index() - block * width;
  if ((block + 1) * block_rows > terms.labels.len()) return;
  u32 label = terms.labels[block * block_rows];
  if (label == NO_INDEX || label != terms.labels[(block + 1) * block_rows - 1]) return;
  Sum sum = {};
#pragma unroll 8
  for (u64 k = block * FAN_IN; k < (block + 1) * FAN_IN; k++) {
    accumulate(sum, op.level ? terms.partial(0, k, column) : terms.row(k, column));
  }
  terms.partial(op.level, block, column) = sum;
}

struct Update {
  u64 formula;
  u64 states[3];
  u64 seed;
  float lr;
  float scale;
  float decay;
  float shrink;
  float beta1;
  float beta2;
  float eps;
  u32 stochastic;
};

struct ReduceArgs {
  Terms terms;
  Span<const u32> starts;
  RowMap to;
  Update update;
};

// One of the two 16-bit neighbours of `x`, chosen so that the mean is `x`.
template <typename T>
__device__ inline T pick_neighbour(float x, u64 random) {
  T near = convert<T>(x);
  T far = near;
  float gap = fabsf(x) - fabsf(widen(near));
  far.bits += gap > 0 ? 1 : -1;
  float uniform = (random >> 40) * 0x1p-24f;
  // The comparison is false for an exact, infinite or NaN value.
  return uniform < gap / (fabsf(widen(far)) - fabsf(widen(near))) ? far : near;
}

template <typename T>
__device__ inline T round_randomly(float x, u64) { return convert<T>(x); }
template <>
__device__ inline F16 round_randomly<F16>(float x, u64 random) {
  return pick_neighbour<F16>(x, random);
}
template <>
__device__ inline BF16 round_randomly<BF16>(float x, u64 random) {
  return pick_neighbour<BF16>(x, random);
}

// Adam's powers of beta belong to the row, so they advance before its columns' threads read them.
KERNEL advance_powers(const __grid_constant__ ReduceArgs op) {
  u64 run = thread_index();
  if (run + 1 >= op.starts.len() || op.to.address(run) == SKIP) return;
  float2& powers = ((float2*)op.update.states[2])[op.to.list[run]];
  powers = make_float2(powers.x * op.update.beta1, powers.y * op.update.beta2);
}

// A thread per column of each run.
KERNEL reduce(const __grid_constant__ ReduceArgs op) {
  const Terms& terms = op.terms;
  u64 width = terms.dim / LANES;
  u64 run = thread_index() / width;
  u32 column = thread_index() - run * width;
  u64 address = run + 1 < op.starts.len() ? op.to.address(run) : SKIP;
  if (address == SKIP) return;

  // The loads that do not depend on the sum go out first.
  auto* target = (Vector<TO, LANES>*)address + column;
  Vector<TO, LANES> row;
#if FORMULA != STORE
  row = *target;
#endif
#if FORMULA >= SGD
  const Update& u = op.update;
  u64 key = op.to.list[run];
  Sum* first_state = (Sum*)u.states[0] + key * width + column;
  Sum* second_state = (Sum*)u.states[1] + key * width + column;
  Sum m;  // Adam's means, or the squares of Adagrad and RMSProp
  Sum v;  // Adam's squares
  float2 powers;
  if (FORMULA != SGD) m = *first_state;
  if (FORMULA == ADAM) {
    v = *second_state;
    powers = ((const float2*)u.states[2])[key];
  }
#endif

  Sum sum = {};
  u32 k = op.starts[run];
  u32 end = op.starts[run + 1];
  while (k < end) {
    auto at_block = [&](u32 rows) { return terms.partials[0] && k % rows == 0 && end - k >= rows; };
    if (at_block(FAN_IN * FAN_IN)) {
      accumulate(sum, terms.partial(1, k / (FAN_IN * FAN_IN), column));
      k += FAN_IN * FAN_IN;
    } else if (at_block(FAN_IN)) {
      accumulate(sum, terms.partial(0, k / FAN_IN, column));
      k += FAN_IN;
    } else {
      accumulate(sum, terms.row(k++, column));
    }
  }

  for (u32 lane = 0; lane < LANES; lane++) {
#if FORMULA == STORE
    row.lane[lane] = convert<TO>(sum.lane[lane]);
#elif FORMULA == ADD
    row.lane[lane] = convert<TO>(plus(convert<SUM>(row.lane[lane]), sum.lane[lane]));
#else
    float w = widen(row.lane[lane]);
    float g = sum.lane[lane] * u.scale + u.decay * w;
    float step = g;
    if (FORMULA == ADAM) {
      m.lane[lane] = u.beta1 * m.lane[lane] + (1 - u.beta1) * g;
      v.lane[lane] = u.beta2 * v.lane[lane] + (1 - u.beta2) * g * g;
      step = m.lane[lane] / (1 - powers.x) / (sqrtf(v.lane[lane] / (1 - powers.y)) + u.eps);
    } else if (FORMULA != SGD) {
      m.lane[lane] = FORMULA == ADAGRAD ? m.lane[lane] + g * g
                                        : u.beta2 * m.lane[lane] + (1 - u.beta2) * g * g;
      step = g / (sqrtf(m.lane[lane]) + u.eps);
    }
    w = w * u.shrink - u.lr * step;
    u64 element = key * terms.dim + column * LANES + lane;
    row.lane[lane] = u.stochastic ? round_randomly<TO>(w, mix(u.seed + element)) : convert<TO>(w);
#endif
  }
  *target = row;
#if FORMULA >= SGD
  if (FORMULA != SGD) *first_state = m;
  if (FORMULA == ADAM) *second_state = v;
#endif
}
