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

// A key, and the sorted positions of its gradients.
struct Run {
  u64 key;
  u32 begin;
  u32 end;
};

struct StepArgs {
  Terms terms;
  Span<const u32> starts;
  Span<const u64> keys;
  Span<const u32> guard;
  Few<Target> targets;
  Span<float> squares;

  __device__ bool is_forbidden() const { return guard.data && guard[0] != NO_INDEX; }

  // Past the last run its key is NO_KEY.
  __device__ Run run(u64 index) const {
    if (index >= keys.len()) return {NO_KEY, 0, 0};
    return {keys[index], starts[index], starts[index + 1]};
  }
};

// Where one row and its states lie. It holds little, since it stays in registers during a sum.
struct Row {
  const Target* target;
  u64 key;
  u32 slot;

  __device__ Row(const Few<Target>& targets, u64 key) : target(&targets.only), key(key) {
    if (const Target* list = targets.list.data) {
      auto has_begun = [&](u64 i) { return list[i].first <= key; };
      target = list + partition_point(targets.list.len(), has_begun) - 1;
    }
    slot = target->slot_of.data ? target->slot_of[key - target->first] : NO_INDEX;
  }

  // The row's part of an array that has `width` values for each row.
  template <typename T>
  __device__ T* in(u32 array, u64 width) const {
    if (slot != NO_INDEX) return (T*)target->cached[array] + slot * width;
    return (T*)target->arrays[array] + (key - target->first) * width;
  }
};

// How one row is stepped.
struct Update : Constants {
  // The number from which its elements' random numbers are counted.
  u64 first_random;

  __device__ Update(const Row& row, u64 dim) {
    const Target& target = *row.target;
    const Schedule& schedule = target.on_device.data ? target.on_device[0] : target.schedule;
    *(Constants*)this = schedule.constants;
    if (target.lr.data) lr = target.lr[0];
    first_random = mix(schedule.steps) + (row.key - target.first + target.first_in_table) * dim;
  }

  __device__ float gradient(float sum, float w) const { return sum * scale + decay * w; }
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

// The weight `w`, at the place `element` of its row, after a step against `direction`.
__device__ inline TO stepped(const Update& c, u64 element, float w, float direction) {
  w = w * (1 - c.lr * c.decoupled_decay) - c.lr * direction;
  return c.stochastic ? round_randomly<TO>(w, mix(c.first_random + element)) : convert<TO>(w);
}

// Adam's powers of beta belong to the row, so they advance before its columns' threads read them.
KERNEL advance_powers(const __grid_constant__ StepArgs op) {
  u64 key = op.run(thread_index()).key;
  if (key == NO_KEY || op.is_forbidden()) return;
  Row row(op.targets, key);
  Update c(row, op.terms.dim);
  float2& powers = *row.in<float2>(3, 1);
  powers = make_float2(powers.x * c.beta1, powers.y * c.beta2);
}

__device__ inline void step_column(const StepArgs& op, Run run, u32 column, u32 width) {
  Row row(op.targets, run.key);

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
  Sum sum = op.terms.sum(run.begin, run.end, column);

  Update c(row, op.terms.dim);
  for (u32 lane = 0; lane < LANES; lane++) {
    float w = widen(weights.lane[lane]);
    float g = c.gradient(sum.lane[lane], w);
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
    weights.lane[lane] = stepped(c, column * LANES + lane, w, direction);
  }
  row.in<Weights>(0, width)[column] = weights;
  if (RULE != Sgd) row.in<Sum>(1, width)[column] = m;
  if (RULE == Adam) row.in<Sum>(2, width)[column] = v;
}

// A thread per column of each run.
LEAN_KERNEL step_columns(const __grid_constant__ StepArgs op) {
  u32 width = op.terms.dim / LANES;
  if (op.is_forbidden()) return;
  // Each thread keeps its column, and loads its next run while it steps the present one.
  u32 stride = thread_count() / width;
  u32 index = thread_index() / width;
  u32 column = thread_index() - (u64)index * width;
  if (index >= stride) return;
  for (Run run = op.run(index); run.key != NO_KEY;) {
    index += stride;
    Run next = op.run(index);
    step_column(op, run, column, width);
    run = next;
  }
}

// One column of a row's weights, and of its gradient.
struct Column {
  Weights weights;
  Sum gradient;

  __device__ Column(const StepArgs& op, const Row& row, Run run, u32 column) : weights() {
    if (RULE != Measure) weights = row.in<Weights>(0, op.terms.dim / LANES)[column];
    gradient = op.terms.sum(run.begin, run.end, column);
    Update c(row, op.terms.dim);
    for (u32 lane = 0; lane < LANES; lane++) {
      gradient.lane[lane] = c.gradient(gradient.lane[lane], widen(weights.lane[lane]));
    }
  }

  __device__ float squares() const {
    float sum = 0;
    for (float g : gradient.lane) sum += g * g;
    return sum;
  }
};

// For the rules that need a whole row's squares. Each thread keeps its first column in registers.
__device__ inline void step_row(const StepArgs& op, u64 index, u32 width) {
  u32 thread = threadIdx.x % WARP;
  Run run = op.run(index);
  Row row(op.targets, run.key);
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
    if (thread == 0) op.squares[index] = squares;
    return;
  }

  state += squares / op.terms.dim;
  __syncwarp();
  if (thread == 0) *row.in<float>(1, 1) = state;
  Update c(row, op.terms.dim);
  float root = sqrtf(state) + c.eps;
  for (u32 column = thread; column < width; column += WARP) {
    Column own = column == thread ? first : Column(op, row, run, column);
    for (u32 lane = 0; lane < LANES; lane++) {
      float w = widen(own.weights.lane[lane]);
      float direction = own.gradient.lane[lane] / root;
      own.weights.lane[lane] = stepped(c, column * LANES + lane, w, direction);
    }
    row.in<Weights>(0, width)[column] = own.weights;
  }
}

// A warp per run.
KERNEL step_rows(const __grid_constant__ StepArgs op) {
  if (op.is_forbidden()) return;
  for (u64 i = thread_index() / WARP; op.run(i).key != NO_KEY; i += thread_count() / WARP) {
    step_row(op, i, op.terms.dim / LANES);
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
