// Copies many byte ranges in one launch; see copy_batch.rs. Each warp moves one tile of one range.
struct ByteCopy {
  u64 from;
  u64 to;
  u64 len;
  u64 first_tile;
  u64 on_host;
};

struct CopyBatch {
  Span<const ByteCopy> copies;
  u64 tiles;
};

constexpr u32 BATCH_TILE = 2048;

template <typename T>
__device__ inline void copy_tile(u64 from, u64 to, u32 len) {
  constexpr u32 IN_FLIGHT = 4;
  const u32 count = len / sizeof(T);
  for (u32 first = threadIdx.x % WARP; first < count; first += IN_FLIGHT * WARP) {
    T loaded[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) {
      if (first + i * WARP < count) loaded[i] = ((const T*)from)[first + i * WARP];
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; i++) {
      if (first + i * WARP < count) ((T*)to)[first + i * WARP] = loaded[i];
    }
  }
}

// `tile` counts from the start of the batch, and lies in `copy`.
__device__ inline void copy_own_tile(ByteCopy copy, u64 tile) {
  u64 offset = (tile - copy.first_tile) * BATCH_TILE;
  u64 from = copy.from + offset;
  u64 to = copy.to + offset;
  u32 len = min((u64)BATCH_TILE, copy.len - offset);
  u32 alignment = from | to | len;
  if (alignment % 16 == 0) {
    copy_tile<uint4>(from, to, len);
  } else if (alignment % 8 == 0) {
    copy_tile<uint2>(from, to, len);
  } else if (alignment % 4 == 0) {
    copy_tile<u32>(from, to, len);
  } else {
    copy_tile<unsigned char>(from, to, len);
  }
}

KERNEL copy_batch(CopyBatch op) {
  u64 tile = thread_index() / WARP;
  if (tile >= op.tiles) return;
  auto has_begun = [&](u64 i) { return op.copies[i].first_tile <= tile; };
  copy_own_tile(op.copies[partition_point(op.copies.len(), has_begun) - 1], tile);
}

struct CopyTwo {
  ByteCopy first;
  ByteCopy second;
  u64 tiles;
};

KERNEL copy_two(CopyTwo op) {
  u64 tile = thread_index() / WARP;
  if (tile < op.tiles) copy_own_tile(tile < op.second.first_tile ? op.first : op.second, tile);
}
