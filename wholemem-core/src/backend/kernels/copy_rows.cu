// Copies rows, with a cast, and decodes them; see copy_rows.rs.
// Compiled for each TO, CAST and UNROLL, and what packet.cuh needs.
//
// Threads cover the vectors of a tile regardless of row borders, so no lane idles at odd widths.
// The block first finds each of its rows once, so the layout costs nothing per vector.
struct CopyRowsArgs {
  RowMap from;
  RowMap to;
  u64 count;
  u32 width;       // vectors per row
  u32 reciprocal;  // ceil(2^31 / width)
  u32 from_bytes;
};

constexpr u32 TILE = THREADS * UNROLL;
typedef Vector<TO, LANES> Target;
typedef Bits<sizeof(Target)>::type Stored;

template <typename T> __device__ constexpr bool is_bf16(T) { return false; }
__device__ constexpr bool is_bf16(BF16) { return true; }

template <Encoding ENCODING>
__device__ inline Stored cast(PacketOf<ENCODING> packet) {
  if constexpr (ENCODING != Plain && LANES > 1 && __CUDA_ARCH__ >= 800 && is_bf16(TO())) {
    // Decoded values are never NaN, whose bits this instruction would not keep.
    Vector<u32, LANES / 2 + LANES % 2> pairs;
    for (u32 i = 0; i < LANES / 2; i++) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
          : "=r"(pairs.lane[i])
          : "f"(packet[2 * i + 1]), "f"(packet[2 * i]));
    }
    return reinterpret<Stored>(pairs);
  } else if constexpr (CAST || ENCODING != Plain) {
    Target target;
    for (u32 lane = 0; lane < LANES; lane++) target.lane[lane] = convert<TO>(packet.exact(lane));
    return reinterpret<Stored>(target);
  } else {
    return packet.loaded;
  }
}

// A gather's targets lie back to back, which spares each vector half of its address work.
template <bool GATHER>
__device__ inline void copy_tiles(const CopyRowsArgs& op) {
  constexpr Keep KEEP = GATHER ? ALL : NONE;
  // For each row of the tile, the address of its source in x, and of its target in y.
  extern __shared__ ulonglong2 addresses[];
  // Divides by the width. Vectors and rows count from the start of the tile's first row.
  auto row_of = [&](u32 vector) {
    return op.width >= TILE ? vector >= op.width : __umulhi(2 * vector, op.reciprocal);
  };
  const u64 total = op.count * op.width;
  const u64 stride = (u64)gridDim.x * TILE;

  for (u64 first = (u64)blockIdx.x * TILE; first < total; first += stride) {
    const u64 first_row = first / op.width;
    const u32 begin = first - first_row * op.width;
    const u32 end = begin + (u32)min((u64)TILE, total - first);
    for (u32 row = threadIdx.x; row <= row_of(end - 1); row += THREADS) {
      u64 from = op.from.address(first_row + row);
      u64 to = op.to.address(first_row + row);
      bool skip = from == SKIP || to <= ZEROS || from == to;
      addresses[row] = skip ? make_ulonglong2(SKIP, SKIP) : make_ulonglong2(from, to);
    }
    __syncthreads();

    // All of a thread's loads go out before its first store.
    Packet loaded[UNROLL];
    Stored* target[UNROLL];
    bool live[UNROLL];
#pragma unroll
    for (u32 i = 0; i < UNROLL; i++) {
      u32 vector = begin + i * THREADS + threadIdx.x;
      u32 row = row_of(vector);
      u32 column = vector - row * op.width;
      ulonglong2 pair = vector < end ? addresses[row] : make_ulonglong2(SKIP, SKIP);
      live[i] = pair.x != SKIP;
      target[i] = GATHER ? (Stored*)op.to.table.base + first + threadIdx.x + i * THREADS
                         : (Stored*)pair.y + column;
      loaded[i] = pair.x <= ZEROS ? Packet{} : Packet::load<KEEP>(pair.x, column, op.from_bytes);
    }
#pragma unroll
    for (u32 i = 0; i < UNROLL; i++) {
      if (live[i]) {
        if (GATHER) {
          __stcs(target[i], cast(loaded[i]));
        } else {
          // A scattered row may end inside a sector, which should stay cached for its neighbour.
          __stwb(target[i], cast(loaded[i]));
        }
      }
    }
    if (first + stride >= total) return;
    // No key follows an absent one.
    if (op.from.kind == BY_KEY && !op.from.via.data && op.from.list[first_row] == NO_KEY) return;
    __syncthreads();
  }
}

// Two kernels, so that the gather is not held to the other's registers.
KERNEL gather_rows(const __grid_constant__ CopyRowsArgs op) { copy_tiles<true>(op); }
KERNEL copy_rows(const __grid_constant__ CopyRowsArgs op) { copy_tiles<false>(op); }
