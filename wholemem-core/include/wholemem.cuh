// Addresses the rows of a Continuous or Chunked table from a CUDA kernel.
// Pass the value of `Table::device_view()` to the kernel. No other header is needed.
#ifndef WHOLEMEM_CUH
#define WHOLEMEM_CUH

namespace wholemem {

typedef unsigned long long u64;

// A row's owner, and its position in that rank's shard.
struct Place {
  u64 owner;
  u64 local;
};

struct Table {
  u64 rows;
  u64 row_bytes;
  // The address of row 0, where `shards` is null.
  u64 base;
  // Blocks of this many rows are dealt to the ranks in turn. It is 0 for explicit counts.
  u64 block;
  // For each rank, the rows that lower ranks hold; then `rows`.
  const u64* starts;
  u64 starts_len;
  // For each rank, the address of its shard.
  const u64* shards;
  u64 ranks;

  // The place of the row at `position` when the shards are laid end to end.
  __device__ Place place_at(u64 position) const {
    u64 low = 0;
    u64 high = starts_len - 1;
    while (high - low > 1) {
      u64 middle = (low + high) / 2;
      if (starts[middle] <= position) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return {low, position - starts[low]};
  }

  // The place of the row `id`.
  __device__ Place place(u64 id) const {
    if (block == 0) return place_at(id);
    u64 turn = id / block;
    u64 within = id - turn * block;
    u64 count = starts_len - 1;
    if (turn < count) return {turn, within};
    return {turn % count, turn / count * block + within};
  }

  // The row `id`, which must be below `rows`.
  template <typename T>
  __device__ T* row(u64 id) const {
    if (!shards) return (T*)(base + id * row_bytes);
    Place at = place(id);
    return (T*)(shards[at.owner] + at.local * row_bytes);
  }
};

}  // namespace wholemem
#endif
