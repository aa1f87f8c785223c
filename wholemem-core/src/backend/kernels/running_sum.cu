// See graph/running_sum.rs. One block takes each batch.
constexpr u32 SUM_RUN = 8;

struct Totals {
  u64 sum;
  u64 greatest;
};

struct RunningSum {
  PerBatch<u64> values;
  Span<Totals> totals;
  u64 start;
  u64 in_place;
};

KERNEL running_sum(RunningSum op) {
  u64* values = op.values.own();
  u64 sum = 0;
  u64 greatest = 0;
  for (u64 tile = 0; tile < op.values.len; tile += THREADS * SUM_RUN) {
    u64 first = tile + threadIdx.x * SUM_RUN;
    u64 sums[SUM_RUN];
    u64 own = 0;
#pragma unroll
    for (u32 i = 0; i < SUM_RUN; i++) {
      u64 value = first + i < op.values.len ? values[first + i] : 0;
      greatest = max(greatest, value);
      own += value;
      sums[i] = own;
    }
    u64 total;
    u64 before = op.start + sum + block_prefix(own, total);
#pragma unroll
    for (u32 i = 0; i < SUM_RUN; i++) {
      if (op.in_place && first + i < op.values.len) values[first + i] = before + sums[i];
    }
    sum += total;
  }
  greatest = BlockTeam().greatest(greatest);
  if (threadIdx.x == 0) op.totals[blockIdx.y] = {sum, greatest};
}
