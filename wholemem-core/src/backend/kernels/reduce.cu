// Sums the rows of each run in a fixed order, then stores, adds or applies the sum; see reduce.rs.
// Compiled for each FROM, SUM, TO, LANES and RULE.
#define STORE 0
#define ADD 1
#define SGD 2
#define ADAM 3
#define ADAGRAD 4
#define RMSPROP 5

constexpr u32 FAN_IN = 32;
typedef Vector<SUM, LANES> Sum;

struct Grouped {
  Rows rows;
  Span<const u32> labels, order;
  u64 partials[2];
  u64 dim;

  __device__ Sum row(u64 k, u32 column) const {
    auto loaded = ((const Vector<FROM, LANES>*)rows.address(order[k]))[column];
    Sum sum;
    for (u32 lane = 0; lane < LANES; lane++) sum.lane[lane] = convert<SUM>(loaded.lane[lane]);
    return sum;
  }

  __device__ Sum& partial(u32 level, u64 block, u32 column) const {
    return ((Sum*)partials[level])[block * (dim / LANES) + column];
  }
};

template <typename T> __device__ inline T plus(T a, T b) { return convert<T>((i64)((u64)widen(a) + (u64)widen(b))); }
__device__ inline float plus(float a, float b) { return a + b; }
__device__ inline double plus(double a, double b) { return a + b; }

__device__ inline void accumulate(Sum& sum, Sum term) {
  for (u32 lane = 0; lane < LANES; lane++) sum.lane[lane] = plus(sum.lane[lane], term.lane[lane]);
}

struct SumBlocks {
  Grouped grouped;
  u64 level;
};

KERNEL sum_blocks(const __grid_constant__ SumBlocks op) {
  const Grouped& in = op.grouped;
  u64 width = in.dim / LANES, block = thread_index() / width, span = op.level ? FAN_IN * FAN_IN : FAN_IN;
  u32 column = thread_index() - block * width;
  if ((block + 1) * span > in.labels.len) return;
  u32 label = in.labels[block * span];
  if (label == NO_INDEX || label != in.labels[(block + 1) * span - 1]) return;
  Sum sum = {};
#pragma unroll 8
  for (u64 k = block * FAN_IN; k < (block + 1) * FAN_IN; k++) {
    accumulate(sum, op.level ? in.partial(0, k, column) : in.row(k, column));
  }
  in.partial(op.level, block, column) = sum;
}

struct Update {
  u64 rule;
  u64 states[3];
  u64 seed;
  float lr, scale, decay, shrink, beta1, beta2, eps;
  u32 stochastic;
};

struct Reduce {
  Grouped grouped;
  Span<const u32> starts;
  Rows to;
  Update update;
};

template <typename T> __device__ inline T round_randomly(float x, u64) { return convert<T>(x); }

template <typename T> __device__ inline T pick_neighbour(float x, u64 random) {
  T near = convert<T>(x), far = near;
  float gap = fabsf(x) - fabsf(widen(near));
  far.bits += gap > 0 ? 1 : -1;
  // The comparison is false for an exact, infinite or NaN value.
  return (random >> 40) * 0x1p-24f < gap / (fabsf(widen(far)) - fabsf(widen(near))) ? far : near;
}
template <> __device__ inline F16 round_randomly<F16>(float x, u64 random) { return pick_neighbour<F16>(x, random); }
template <> __device__ inline BF16 round_randomly<BF16>(float x, u64 random) { return pick_neighbour<BF16>(x, random); }

// Adam's powers of beta belong to the row, so they advance before its columns' threads read them.
KERNEL advance_powers(const __grid_constant__ Reduce op) {
  u64 run = thread_index();
  if (run + 1 >= op.starts.len || op.to.address(run) == SKIP) return;
  float2& powers = ((float2*)op.update.states[2])[op.to.list[run]];
  powers = make_float2(powers.x * op.update.beta1, powers.y * op.update.beta2);
}

KERNEL reduce(const __grid_constant__ Reduce op) {
  const Grouped& in = op.grouped;
  u64 width = in.dim / LANES, run = thread_index() / width;
  u32 column = thread_index() - run * width;
  u64 address = run + 1 < op.starts.len ? op.to.address(run) : SKIP;
  if (address == SKIP) return;

  // The loads that do not depend on the sum go out first.
  auto* target = (Vector<TO, LANES>*)address + column;
  Vector<TO, LANES> row;
#if RULE != STORE
  row = *target;
#endif
#if RULE >= SGD
  const Update& u = op.update;
  u64 key = op.to.list[run];
  Sum *first = (Sum*)u.states[0] + key * width + column, *second = (Sum*)u.states[1] + key * width + column, m, v;
  float2 powers;
  if (RULE != SGD) m = *first;
  if (RULE == ADAM) v = *second, powers = ((const float2*)u.states[2])[key];
#endif

  Sum sum = {};
  for (u32 k = op.starts[run], end = op.starts[run + 1]; k < end;) {
    auto whole = [&](u32 span) { return in.partials[0] && k % span == 0 && end - k >= span; };
    if (whole(FAN_IN * FAN_IN)) accumulate(sum, in.partial(1, k / (FAN_IN * FAN_IN), column)), k += FAN_IN * FAN_IN;
    else if (whole(FAN_IN)) accumulate(sum, in.partial(0, k / FAN_IN, column)), k += FAN_IN;
    else accumulate(sum, in.row(k++, column));
  }

  for (u32 lane = 0; lane < LANES; lane++) {
#if RULE == STORE
    row.lane[lane] = convert<TO>(sum.lane[lane]);
#elif RULE == ADD
    row.lane[lane] = convert<TO>(plus(convert<SUM>(row.lane[lane]), sum.lane[lane]));
#else
    float w = widen(row.lane[lane]), g = sum.lane[lane] * u.scale + u.decay * w, step = g;
    if (RULE == ADAM) {
      m.lane[lane] = u.beta1 * m.lane[lane] + (1 - u.beta1) * g;
      v.lane[lane] = u.beta2 * v.lane[lane] + (1 - u.beta2) * g * g;
      step = m.lane[lane] / (1 - powers.x) / (sqrtf(v.lane[lane] / (1 - powers.y)) + u.eps);
    } else if (RULE != SGD) {
      m.lane[lane] = RULE == ADAGRAD ? m.lane[lane] + g * g : u.beta2 * m.lane[lane] + (1 - u.beta2) * g * g;
      step = g / (sqrtf(m.lane[lane]) + u.eps);
    }
    w = w * u.shrink - u.lr * step;
    u64 element = key * in.dim + column * LANES + lane;
    row.lane[lane] = u.stochastic ? round_randomly<TO>(w, mix(u.seed + element)) : convert<TO>(w);
#endif
  }
  *target = row;
#if RULE >= SGD
  if (RULE != SGD) *first = m;
  if (RULE == ADAM) *second = v;
#endif
}
