// Work on neighbour lists: a warp takes a short list, and a whole block takes a long one.
constexpr u64 LONG_LIST = 2048;

struct WarpTeam {
  static constexpr u32 SIZE = WARP;

  __device__ u32 member() const { return threadIdx.x % WARP; }
  __device__ void sync() const { __syncwarp(); }
  __device__ bool any(bool holds) const { return __any_sync(ALL_LANES, holds); }

  // The sum of `value` over the lower members. `total` becomes the sum over all of them.
  template <typename T>
  __device__ T prefix(T value, T& total) const {
    T sum = warp_running_sum(value);
    total = __shfl_sync(ALL_LANES, sum, WARP - 1);
    return sum - value;
  }

  __device__ u64 greatest(u64 value) const {
    for (u32 step = 1; step < WARP; step *= 2) {
      value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
  }
};

// Each method is that of WarpTeam.
struct BlockTeam {
  static constexpr u32 SIZE = THREADS;

  __device__ u32 member() const { return threadIdx.x; }
  __device__ void sync() const { __syncthreads(); }
  __device__ bool any(bool holds) const { return __syncthreads_or(holds); }

  template <typename T>
  __device__ T prefix(T value, T& total) const {
    return block_prefix(value, total);
  }

  __device__ u64 greatest(u64 value) const {
    __shared__ u64 of_warp[WARPS];
    value = WarpTeam().greatest(value);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    for (u32 warp = 0; warp < WARPS; warp++) value = max(value, of_warp[warp]);
    __syncthreads();
    return value;
  }
};

// Calls `work(item, team)` for each of `items`, in a launch that has a warp for each.
template <typename Len, typename Work>
__device__ void in_teams(u64 items, Len len_of, Work work) {
  __shared__ bool is_long[WARPS];
  u64 item = thread_index() / WARP;
  bool needs_block = item < items && len_of(item) > LONG_LIST;
  if (threadIdx.x % WARP == 0) is_long[threadIdx.x / WARP] = needs_block;
  if (item < items && !needs_block) work(item, WarpTeam());
  __syncthreads();
  for (u32 warp = 0; warp < WARPS; warp++) {
    if (is_long[warp]) work((u64)blockIdx.x * WARPS + warp, BlockTeam());
  }
}
