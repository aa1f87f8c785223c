// Sums the blocks of long runs, and stores or adds each run's sum; see grouped.rs and reduce.rs.
// Compiled for each TO and ADDS, and what terms.cuh needs.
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
#pragma unroll 16
  for (u64 k = block * FAN_IN; k < (block + 1) * FAN_IN; k++) {
    accumulate(sum, op.level ? terms.partial(0, k, column) : terms.row(k, column));
  }
  terms.partial(op.level, block, column) = sum;
}

struct ReduceArgs {
  Terms terms;
  Span<const u32> starts;
  RowMap to;
};

// A thread per column of each run.
KERNEL reduce(const __grid_constant__ ReduceArgs op) {
  u64 width = op.terms.dim / LANES;
  u64 run = thread_index() / width;
  u32 column = thread_index() - run * width;
  u64 address = run + 1 < op.starts.len() ? op.to.address(run) : SKIP;
  if (address == SKIP) return;

  // The load that does not depend on the sum goes out first.
  auto* target = (Vector<TO, LANES>*)address + column;
  Vector<TO, LANES> row;
  if (ADDS) row = *target;
  Sum sum = op.terms.sum(op.starts[run], op.starts[run + 1], column);
  for (u32 lane = 0; lane < LANES; lane++) {
    SUM value = ADDS ? plus(convert<SUM>(row.lane[lane]), sum.lane[lane]) : sum.lane[lane];
    row.lane[lane] = convert<TO>(value);
  }
  *target = row;
}
