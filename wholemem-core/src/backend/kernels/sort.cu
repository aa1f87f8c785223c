// One pass of a stable radix sort of positions by label; see sort.rs. Each warp takes one tile.
constexpr u32 DIGITS = THREADS;
constexpr u32 SORT_ROUNDS = 16;
constexpr u32 SORT_TILE = WARP * SORT_ROUNDS;

struct SortPass {
  Span<const u32> labels, order;
  Span<u32> sorted_labels, sorted_order;
  Span<u32> counts;  // by digit, then tile
  Span<u32> totals;  // by digit
  u64 tiles, shift;

  __device__ u64 position(u32 round) const { return thread_index() / WARP * SORT_TILE + round * WARP + threadIdx.x % WARP; }
  __device__ u32 digit(u32 label) const { return label >> shift & (DIGITS - 1); }
};

KERNEL count_digits(SortPass op) {
  __shared__ u32 counts[THREADS / WARP][DIGITS];
  for (u32 warp = 0; warp < THREADS / WARP; warp++) counts[warp][threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (u32 round = 0; round < SORT_ROUNDS; round++) {
    u64 i = op.position(round);
    if (i < op.labels.len) atomicAdd(&counts[threadIdx.x / WARP][op.digit(op.labels[i])], 1);
  }
  __syncthreads();
  for (u32 warp = 0; warp < THREADS / WARP; warp++) {
    op.counts[threadIdx.x * op.tiles + blockIdx.x * (THREADS / WARP) + warp] = counts[warp][threadIdx.x];
  }
}

// A block per digit.
KERNEL sum_digits(SortPass op) {
  u32 *counts = op.counts.at + blockIdx.x * op.tiles, before = 0, total;
  for (u64 first = 0; first < op.tiles; first += THREADS, before += total) {
    u64 tile = first + threadIdx.x;
    u32 prefix = block_prefix(tile < op.tiles ? counts[tile] : 0, total);
    if (tile < op.tiles) counts[tile] = before + prefix;
  }
  if (threadIdx.x == 0) op.totals[blockIdx.x] = before;
}

KERNEL place_digits(SortPass op) {
  __shared__ u32 cursors[THREADS / WARP][DIGITS];
  u32 total, before = block_prefix(op.totals[threadIdx.x], total), labels[SORT_ROUNDS], order[SORT_ROUNDS];
  for (u32 warp = 0; warp < THREADS / WARP; warp++) {
    cursors[warp][threadIdx.x] = before + op.counts[threadIdx.x * op.tiles + blockIdx.x * (THREADS / WARP) + warp];
  }
  __syncthreads();
#pragma unroll
  for (u32 round = 0; round < SORT_ROUNDS; round++) {
    u64 i = op.position(round);
    labels[round] = i < op.labels.len ? op.labels[i] : 0;
    order[round] = i < op.labels.len && op.order.at ? op.order[i] : i;
  }
  u32 *cursor = cursors[threadIdx.x / WARP], lower_lanes = (1u << threadIdx.x % WARP) - 1;
#pragma unroll
  for (u32 round = 0; round < SORT_ROUNDS; round++) {
    bool live = op.position(round) < op.labels.len;
    u32 digit = op.digit(labels[round]), alike = __match_any_sync(ALL_LANES, live ? digit : DIGITS);
    u32 ahead = __popc(alike & lower_lanes), place = cursor[digit] + ahead;
    __syncwarp();
    if (live && ahead == 0) cursor[digit] += __popc(alike);
    __syncwarp();
    if (live) op.sorted_labels[place] = labels[round], op.sorted_order[place] = order[round];
  }
}

struct Runs {
  Span<const u32> labels;
  Span<u32> starts;
};

KERNEL find_runs(Runs op) {
  u64 k = thread_index();
  if (k > op.labels.len) return;
  u32 previous = k > 0 ? op.labels[k - 1] : NO_INDEX, label = k < op.labels.len ? op.labels[k] : NO_INDEX;
  if (label != previous) op.starts[previous + 1] = k;
}
