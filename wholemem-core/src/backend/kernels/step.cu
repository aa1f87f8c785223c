// An optimizer's step with each run's sum; see step.rs and update.rs.
// Compiled for each TO and RULE, and what terms.cuh needs.
enum Rule { Sgd, Adam, Adagrad, RmsProp, RowwiseAdagrad, Measure };
typedef Vector<TO, LANES> Weights;

struct Constants {
  float lr;
  float scale;
  float decay;
  float decoupled_decay;
  float beta1;
  float beta2;
  float eps;
  u32 stochastic;
};

struct Schedule {
  Constants constants;
  u64 steps;
};

struct Target {
  u64 first;
  u64 first_in_table;
  u64 arrays[4];
  u64 cached[4];
  Span<const u32> slot_of;
  Schedule schedule;
  Span<Schedule> on_device;
  Span<const float> lr;
};

struct StepArgs {
  Terms terms;
  Span<const u32> starts;
  Span<const u64> keys;
  Span<const u32> guard;
  Few<Target> targets;
  Span<float> squares;

  // No key follows an absent one.
  __device__ bool has_run(u64 run) const {
    if (guard.data && guard[0] != NO_INDEX) return false;
    return run < keys.len() && keys[run] != NO_KEY;
  }
};

// Where one row and its states lie, and how they are stepped.
struct Row {
  u64 arrays[4];
  u64 index;
  u64 key_in_table;
  Constants c;
  u64 seed;

  __device__ Row(const Target& target, u64 key) {
    index = key - target.first;
    key_in_table = target.first_in_table + index;
    u32 slot = target.slot_of.data ? target.slot_of[index] : NO_INDEX;
    for (u32 i = 0; i < 4; i++) arrays[i] = slot == NO_INDEX ? target.arrays[i] : target.cached[i];
    if (slot != NO_INDEX) index = slot;
    Schedule schedule = target.schedule;
    if (target.on_device.data) schedule = target.on_device[0];
    c = schedule.constants;
    if (target.lr.data) c.lr = target.lr[0];
    seed = mix(schedule.steps);
  }

  // The row's part of an array that has `width` values for each row.
  template <typename T>
  __device__ T* in(u32 array, u64 width) const { return (T*)arrays[array] + index * width; }

  __device__ float gradient(float sum, float w) const { return sum * c.scale + c.decay * w; }
};

__device__ inline Row row_of(const StepArgs& op, u64 run) {
  u64 key = op.keys[run];
  const Span<const Target>& list = op.targets.list;
  if (!list.data) return Row(op.targets.only, key);
  u64 later = partition_point(list.len(), [&](u64 i) { return list[i].first <= key; });
  return Row(list[later - 1], key);
}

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

// The weight `w`, at the place `element` of its row, after a step against `direction`.
__device__ inline TO stepped(const Row& row, u64 dim, u64 element, float w, float direction) {
  float shrink = 1 - __fmul_rn(row.c.lr, row.c.decoupled_decay);
  w = w * shrink - row.c.lr * direction;
  if (!row.c.stochastic) return convert<TO>(w);
  return round_randomly<TO>(w, mix(row.seed + row.key_in_table * dim + element));
}

// Adam's powers of beta belong to the row, so they advance before its columns' threads read them.
KERNEL advance_powers(const __grid_constant__ StepArgs op) {
  if (!op.has_run(thread_index())) return;
  Row row = row_of(op, thread_index());
  float2& powers = *row.in<float2>(3, 1);
  powers = make_float2(powers.x * row.c.beta1, powers.y * row.c.beta2);
}

__device__ inline void step_column(const StepArgs& op, u64 run, u32 column, u64 width) {
  Row row = row_of(op, run);
  const Constants& c = row.c;

  // The loads that do not depend on the sum go out first.
  Weights weights = row.in<Weights>(0, width)[column];
  Sum m;  // Adam's means, or the squares of Adagrad and RMSProp
  Sum v;  // Adam's squares
  float2 powers;
  if (RULE != Sgd) m = row.in<Sum>(1, width)[column];
  if (RULE == Adam) {
    v = row.in<Sum>(2, width)[column];
    powers = *row.in<float2>(3, 1);
  }
  Sum sum = op.terms.sum(op.starts[run], op.starts[run + 1], column);

  for (u32 lane = 0; lane < LANES; lane++) {
    float w = widen(weights.lane[lane]);
    float g = row.gradient(sum.lane[lane], w);
    float direction = g;
    if (RULE == Adam) {
      m.lane[lane] = c.beta1 * m.lane[lane] + (1 - c.beta1) * g;
      v.lane[lane] = c.beta2 * v.lane[lane] + (1 - c.beta2) * g * g;
      direction = m.lane[lane] / (1 - powers.x) / (sqrtf(v.lane[lane] / (1 - powers.y)) + c.eps);
    } else if (RULE != Sgd) {
      m.lane[lane] = RULE == Adagrad ? m.lane[lane] + g * g
                                     : c.beta2 * m.lane[lane] + (1 - c.beta2) * g * g;
      direction = g / (sqrtf(m.lane[lane]) + c.eps);
    }
    weights.lane[lane] = stepped(row, op.terms.dim, column * LANES + lane, w, direction);
  }
  row.in<Weights>(0, width)[column] = weights;
  if (RULE != Sgd) row.in<Sum>(1, width)[column] = m;
  if (RULE == Adam) row.in<Sum>(2, width)[column] = v;
}

// A thread per column of each run.
KERNEL step_columns(const __grid_constant__ StepArgs op) {
  u64 width = op.terms.dim / LANES;
  for (u64 i = thread_index(); op.has_run(i / width); i += thread_count()) {
    u64 run = i / width;
    step_column(op, run, i - run * width, width);
  }
}

// One column of a row's weights, and of its gradient.
struct Column {
  Weights weights;
  Sum gradient;

  __device__ Column(const StepArgs& op, const Row& row, u64 run, u32 column) : weights() {
    if (RULE != Measure) weights = row.in<Weights>(0, op.terms.dim / LANES)[column];
    gradient = op.terms.sum(op.starts[run], op.starts[run + 1], column);
    for (u32 lane = 0; lane < LANES; lane++) {
      gradient.lane[lane] = row.gradient(gradient.lane[lane], widen(weights.lane[lane]));
    }
  }

  __device__ float squares() const {
    float sum = 0;
    for (float g : gradient.lane) sum += g * g;
    return sum;
  }
};

// For the rules that need a whole row's squares. Each thread keeps its first column in registers.
__device__ inline void step_row(const StepArgs& op, u64 run, u32 width) {
  u32 thread = threadIdx.x % WARP;
  Row row = row_of(op, run);
  float state = RULE == Measure ? 0 : *row.in<float>(1, 1);
  Column first(op, row, run, min(thread, width - 1));
  float squares = thread < width ? first.squares() : 0;
  for (u32 column = thread + WARP; column < width; column += WARP) {
    squares += Column(op, row, run, column).squares();
  }
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(ALL_LANES, squares, distance);
  }
  if (RULE == Measure) {
    if (thread == 0) op.squares[run] = squares;
    return;
  }

  state += squares / op.terms.dim;
  __syncwarp();
  if (thread == 0) *row.in<float>(1, 1) = state;
  float root = sqrtf(state) + row.c.eps;
  for (u32 column = thread; column < width; column += WARP) {
    Column own = column == thread ? first : Column(op, row, run, column);
    for (u32 lane = 0; lane < LANES; lane++) {
      float w = widen(own.weights.lane[lane]);
      float direction = own.gradient.lane[lane] / root;
      own.weights.lane[lane] = stepped(row, op.terms.dim, column * LANES + lane, w, direction);
    }
    row.in<Weights>(0, width)[column] = own.weights;
  }
}

// A warp per run.
KERNEL step_rows(const __grid_constant__ StepArgs op) {
  for (u64 run = thread_index() / WARP; op.has_run(run); run += thread_count() / WARP) {
    step_row(op, run, op.terms.dim / LANES);
  }
}

// A thread per target.
KERNEL count_steps(const __grid_constant__ StepArgs op) {
  if (thread_index() >= op.targets.len()) return;
  const Target& target = op.targets[thread_index()];
  if (target.on_device.data) target.on_device[0].steps++;
}

struct AddUp {
  Span<const float> values;
  Span<double> total;
};

// One block, which adds in a fixed order.
KERNEL add_up(AddUp op) {
  double own = 0;
#pragma unroll 16
  for (u64 i = threadIdx.x; i < op.values.len(); i += THREADS) own += op.values[i];
  double sum;
  block_prefix(own, sum);
  if (threadIdx.x == 0) op.total[0] += sum;
}
