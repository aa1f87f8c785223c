// One pass of a stable radix sort of positions by label; see sort.rs. Each warp takes one tile.
constexpr u32 DIGITS = THREADS;
constexpr u32 SORT_ROUNDS = 8;
constexpr u32 SORT_TILE = WARP * SORT_ROUNDS;

struct SortPass {
  Span<const u32> labels;
  Span<const u32> order;
  Span<u32> sorted_labels;
  Span<u32> sorted_order;
  Span<u32> counts;  // by digit, then tile
  Span<u32> totals;  // by digit
  u64 tiles;
  u64 shift;

  // The label that this thread takes in `round`.
  __device__ u64 position(u32 round) const {
    return thread_index() / WARP * SORT_TILE + round * WARP + threadIdx.x % WARP;
  }
  __device__ u32 digit(u32 label) const { return label >> shift & (DIGITS - 1); }
  // The count of this thread's digit, in the tile of one of this block's warps.
  __device__ u32& count(u32 warp) const {
    return counts[threadIdx.x * tiles + blockIdx.x * WARPS + warp];
  }
};

KERNEL count_digits(SortPass op) {
  __shared__ u32 counts[WARPS][DIGITS];
  for (u32 warp = 0; warp < WARPS; warp++) counts[warp][threadIdx.x] = 0;
  __syncthreads();
  // All of a thread's loads go out before its first count.
  u32 digits[SORT_ROUNDS];
#pragma unroll
  for (u32 round = 0; round < SORT_ROUNDS; round++) {
    u64 i = op.position(round);
    digits[round] = i < op.labels.len() ? op.digit(op.labels[i]) : DIGITS;
  }
#pragma unroll
  for (u32 digit : digits) {
    if (digit < DIGITS) atomicAdd(&counts[threadIdx.x / WARP][digit], 1);
  }
  __syncthreads();
  for (u32 warp = 0; warp < WARPS; warp++) op.count(warp) = counts[warp][threadIdx.x];
}

// Replaces each tile's count with the sum over the earlier tiles. It has a block per digit.
KERNEL sum_digits(SortPass op) {
  u32* counts = op.counts.data + blockIdx.x * op.tiles;
  u32 before = 0;
  for (u64 first = 0; first < op.tiles; first += THREADS) {
    u64 tile = first + threadIdx.x;
    u32 total;
    u32 prefix = block_prefix(tile < op.tiles ? counts[tile] : 0, total);
    if (tile < op.tiles) counts[tile] = before + prefix;
    before += total;
  }
  if (threadIdx.x == 0) op.totals[blockIdx.x] = before;
}

KERNEL place_digits(SortPass op) {
  // Where each warp puts its next label of each digit.
  __shared__ u32 cursors[WARPS][DIGITS];
  u32 total;
  u32 before = block_prefix(op.totals[threadIdx.x], total);
  for (u32 warp = 0; warp < WARPS; warp++) cursors[warp][threadIdx.x] = before + op.count(warp);
  __syncthreads();

  u32 labels[SORT_ROUNDS];
  u32 order[SORT_ROUNDS];
#pragma unroll
  for (u32 round = 0; round < SORT_ROUNDS; round++) {
    u64 i = op.position(round);
    labels[round] = i < op.labels.len() ? op.labels[i] : 0;
    order[round] = i < op.labels.len() && op.order.data ? op.order[i] : i;
  }

  u32* cursor = cursors[threadIdx.x / WARP];
  u32 lower_lanes = (1u << threadIdx.x % WARP) - 1;
#pragma unroll
  for (u32 round = 0; round < SORT_ROUNDS; round++) {
    bool live = op.position(round) < op.labels.len();
    u32 digit = op.digit(labels[round]);
    u32 alike = __match_any_sync(ALL_LANES, live ? digit : DIGITS);
    u32 ahead = __popc(alike & lower_lanes);
    u32 place = cursor[digit] + ahead;
    __syncwarp();
    if (live && ahead == 0) cursor[digit] += __popc(alike);
    __syncwarp();
    if (live) {
      op.sorted_labels[place] = labels[round];
      op.sorted_order[place] = order[round];
    }
  }
}

struct FindRuns {
  Span<const u32> labels;
  Span<u32> starts;
};

KERNEL find_runs(FindRuns op) {
  u64 k = thread_index();
  if (k > op.labels.len()) return;
  u32 previous = k > 0 ? op.labels[k - 1] : NO_INDEX;
  u32 label = k < op.labels.len() ? op.labels[k] : NO_INDEX;
  // Labels are consecutive, and NO_INDEX + 1 wraps to the first of them.
  if (label != previous) op.starts[previous + 1] = k;
}
