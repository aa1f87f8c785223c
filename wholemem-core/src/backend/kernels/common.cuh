// What all kernels share. Each struct mirrors the Rust struct of the same name, field by field.
using wholemem::Place;
using wholemem::Table;
using wholemem::u64;
typedef long long i64;
typedef unsigned int u32;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr u32 NO_INDEX = ~0u;
constexpr u64 NO_KEY = ~0ull;
constexpr u64 SKIP = 0;   // as an address: leave this row alone
constexpr u64 ZEROS = 1;  // as an address: a row of zeros

template <typename T>
struct Span {
  T* at;
  u64 len;
  __device__ T& operator[](u64 i) const { return at[i]; }
};

__device__ inline u64 thread_index() { return (u64)blockIdx.x * THREADS + threadIdx.x; }

__device__ inline u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// The sum of `value` over the block's lower threads. `total` becomes the sum over all of them.
__device__ inline u32 block_prefix(u32 value, u32& total) {
  __shared__ u32 warp_sums[THREADS / WARP];
  u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, sum = value;
  for (u32 step = 1; step < WARP; step *= 2) {
    u32 lower = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane >= step) sum += lower;
  }
  if (lane == WARP - 1) warp_sums[warp] = sum;
  __syncthreads();
  total = 0;
  for (u32 w = 0; w < THREADS / WARP; w++) {
    if (w < warp) sum += warp_sums[w];
    total += warp_sums[w];
  }
  __syncthreads();
  return sum - value;
}

struct Ids {
  u64 address, len, wide, padding;
  __device__ i64 operator[](u64 i) const { return wide ? ((const i64*)address)[i] : ((const int*)address)[i]; }
};

enum Kind : u64 { DENSE, BY_ID, BY_KEY, BY_ADDRESS };

struct Rows {
  Kind kind;
  Table table;
  Ids ids;
  Span<const u64> list;
  Span<const u32> via;
  Span<const u32> guard;
  Span<u64> fault;

  __device__ u64 address(u64 i) const {
    if (guard.at && guard[0] != NO_INDEX) return SKIP;
    if (via.at && (i = via[i]) == NO_INDEX) return SKIP;
    if (kind == DENSE) return table.base + i * table.row_bytes;
    if (kind == BY_ID) {
      i64 id = ids[i];
      if ((u64)id < table.rows) return (u64)table.row<char>(id);
      // One store, so that the id and its position belong together.
      if (fault.at && !(id < 0 && ids.padding)) *(ulonglong2*)fault.at = make_ulonglong2(id, i + 1);
      return ZEROS;
    }
    u64 entry = list[i];
    if (kind == BY_ADDRESS) return entry;
    if (entry == NO_KEY) return SKIP;
    if (!table.shards) return table.base + entry * table.row_bytes;
    // After an aborted transfer the stream runs on, over keys that never came.
    if (entry >= table.rows) return SKIP;
    Place at = table.place_at(entry);
    u64 shard = table.shards[at.owner];
    return shard ? shard + at.local * table.row_bytes : SKIP;
  }
};
