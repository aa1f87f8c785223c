// Copies many byte ranges in one launch. Each warp moves one tile of one piece.
struct Piece {
  u64 from, to, len, first_tile;
};

struct CopyPieces {
  Span<const Piece> pieces;
  u64 tiles;
};

constexpr u32 PIECE_TILE = 2048;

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

KERNEL copy_pieces(CopyPieces op) {
  u64 tile = thread_index() / WARP, low = 0, high = op.pieces.len;
  if (tile >= op.tiles) return;
  while (high - low > 1) {
    u64 middle = (low + high) / 2;
    if (op.pieces[middle].first_tile <= tile) low = middle; else high = middle;
  }
  Piece piece = op.pieces[low];
  u64 offset = (tile - piece.first_tile) * PIECE_TILE, from = piece.from + offset, to = piece.to + offset;
  u32 len = min((u64)PIECE_TILE, piece.len - offset), alignment = from | to | len;
  if (alignment % 16 == 0) copy_tile<uint4>(from, to, len);
  else if (alignment % 8 == 0) copy_tile<uint2>(from, to, len);
  else if (alignment % 4 == 0) copy_tile<u32>(from, to, len);
  else copy_tile<unsigned char>(from, to, len);
}
