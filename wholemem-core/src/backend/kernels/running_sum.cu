// See graph/running_sum.rs. A block takes each stretch of a batch's values.
struct Totals {
  u64 sum;
  u64 greatest;
};

struct RunningSum {
  PerBatch<u64> values;
  PerBatch<Totals> of_stretches;
  Span<Totals> totals;
  u64 start;
  u64 in_place;

  __device__ u64 stretch() const { return (values.len + gridDim.x - 1) / gridDim.x; }
  __device__ u64 begin() const { return blockIdx.x * stretch(); }
  __device__ u64 end() const { return min(begin() + stretch(), values.len); }
};

// Combines the totals of the block's threads.
__device__ Totals block_totals(Totals own) {
  u64 sum;
  block_prefix(own.sum, sum);
  return {sum, BlockTeam().greatest(own.greatest)};
}

KERNEL total_stretches(RunningSum op) {
  Totals own = {};
  for (u64 i = op.begin() + threadIdx.x; i < op.end(); i += THREADS) {
    u64 value = op.values.own()[i];
    own = {own.sum + value, max(own.greatest, value)};
  }
  Totals totals = block_totals(own);
  if (threadIdx.x == 0) op.of_stretches.own()[blockIdx.x] = totals;
}

KERNEL sum_stretches(RunningSum op) {
  const Totals* of_stretches = op.of_stretches.own();
  Totals own = {};
  for (u32 other = threadIdx.x; other <= blockIdx.x; other += THREADS) {
    own = {own.sum + of_stretches[other].sum, max(own.greatest, of_stretches[other].greatest)};
  }
  Totals so_far = block_totals(own);
  if (threadIdx.x == 0 && blockIdx.x == gridDim.x - 1) op.totals[blockIdx.y] = so_far;
  if (!op.in_place) return;

  u64* values = op.values.own();
  u64 sum = op.start + so_far.sum - of_stretches[blockIdx.x].sum;
  for (u64 first = op.begin(); first < op.end(); first += THREADS) {
    u64 i = first + threadIdx.x;
    u64 value = i < op.end() ? values[i] : 0;
    u64 total;
    u64 before = sum + block_prefix(value, total);
    if (i < op.end()) values[i] = before + value;
    sum += total;
  }
}
