// A dedup and a sort of a short batch; see sort_short.rs.
constexpr u32 POSITION_BITS = 14;

struct SortShort {
  Span<const u64> keys;
  Span<u64> sorted_keys;
  Span<u32> order;
  Span<u32> labels;
  Span<u32> starts;
  Span<u64> distinct;
  Span<u32> inverse;

  // Positions sort as these numbers do. Those past the end come last.
  __device__ u64 rank_key(u32 i) const {
    return i < keys.len() ? keys[i] << POSITION_BITS | i : ~0ull;
  }
  // The key at the sorted place `k`.
  __device__ u64 sorted_key(u32 k) const { return k < keys.len() ? sorted_keys[k] : NO_KEY; }
};

// A block per 32 positions. Each warp compares them with its share of every tile.
KERNEL place_by_counting(SortShort op) {
  constexpr u32 SHARE = 256;
  __shared__ ulonglong2 tiles[WARPS][SHARE / 2];
  __shared__ u32 places[WARP];
  u32 lane = threadIdx.x % WARP;
  u32 warp = threadIdx.x / WARP;
  u32 position = blockIdx.x * WARP + lane;
  u64 own = op.rank_key(position);
  if (warp == 0) places[lane] = 0;
  __syncthreads();

  u32 before = 0;
  for (u32 first = warp * SHARE; first < op.keys.len(); first += WARPS * SHARE) {
#pragma unroll
    for (u32 i = lane; i < SHARE; i += WARP) ((u64*)tiles[warp])[i] = op.rank_key(first + i);
    __syncwarp();
#pragma unroll 16
    for (u32 i = 0; i < SHARE / 2; i++) {
      ulonglong2 pair = tiles[warp][i];
      before += (pair.x < own) + (pair.y < own);
    }
    __syncwarp();
  }
  atomicAdd(&places[lane], before);
  __syncthreads();
  if (warp > 0 || position >= op.keys.len()) return;
  op.order[places[lane]] = position;
  op.sorted_keys[places[lane]] = op.keys[position];
  op.distinct[position] = NO_KEY;
}

// A thread per sorted place, and one more. Each block counts the runs before it by itself.
KERNEL label_runs(SortShort op) {
  auto begins_run = [&](u32 k) {
    u64 key = op.sorted_key(k);
    return key != NO_KEY && (k == 0 || key != op.sorted_key(k - 1));
  };
  u32 count = 0;
#pragma unroll 8
  for (u32 k = threadIdx.x; k < blockIdx.x * THREADS; k += THREADS) count += begins_run(k);
  u32 earlier_runs;
  block_prefix(count, earlier_runs);

  u32 k = thread_index();
  bool begins = begins_run(k);
  u32 total;
  u32 runs_before = earlier_runs + block_prefix((u32)begins, total);
  if (k > op.keys.len()) return;
  u64 key = op.sorted_key(k);
  bool ends_last_run = key == NO_KEY && (k == 0 || op.sorted_key(k - 1) != NO_KEY);
  if (begins || ends_last_run) op.starts[runs_before] = k;
  if (begins) op.distinct[runs_before] = key;
  if (k == op.keys.len()) return;
  u32 label = key == NO_KEY ? NO_INDEX : runs_before + begins - 1;
  op.labels[k] = label;
  op.inverse[op.order[k]] = label;
}
