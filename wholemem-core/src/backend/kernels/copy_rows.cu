// Copies rows, with a cast; see copy_rows.rs.
// Compiled for each FROM, TO, CAST, LANES (elements per vector) and UNROLL.
//
// Threads cover the vectors of a tile regardless of row borders, so no lane idles at odd widths.
// The block first finds each of its rows once, so the layout costs nothing per vector.
struct CopyRowsArgs {
  RowMap from;
  RowMap to;
  u64 count;
  u32 width;       // vectors per row
  u32 reciprocal;  // ceil(2^31 / width)
};

constexpr u32 TILE = THREADS * UNROLL;
typedef Vector<FROM, LANES> Source;
typedef Vector<TO, LANES> Target;
typedef Bits<sizeof(Source)>::type Loaded;
typedef Bits<sizeof(Target)>::type Stored;

__device__ inline Stored cast(Loaded loaded) {
#if CAST
  Source source = reinterpret<Source>(loaded);
  Target target;
  for (u32 lane = 0; lane < LANES; lane++) target.lane[lane] = convert<TO>(source.lane[lane]);
  return reinterpret<Stored>(target);
#else
  return loaded;
#endif
}

// Marking a table's rows as the last to leave the L2 cache keeps hot ones there while the output
// streams past.
template <typename T>
__device__ inline T load_to_keep(const T* at) { return __ldca(at); }
#if __CUDA_ARCH__ >= 800
__device__ inline u64 keep_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#define LOAD_TO_KEEP(T, operands, ...)               \
  __device__ inline T load_to_keep(const T* at) {    \
    T v;                                             \
    asm volatile("ld.global.L2::cache_hint" operands \
                 : __VA_ARGS__                       \
                 : "l"(at), "l"(keep_policy()));     \
    return v;                                        \
  }
LOAD_TO_KEEP(u32, ".u32 %0, [%1], %2;", "=r"(v))
LOAD_TO_KEEP(uint2, ".v2.u32 {%0, %1}, [%2], %3;", "=r"(v.x), "=r"(v.y))
LOAD_TO_KEEP(uint4, ".v4.u32 {%0, %1, %2, %3}, [%4], %5;",
             "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w))
#endif

// A gather's targets lie back to back, which spares each vector half of its address work.
template <bool GATHER>
__device__ inline void copy_tiles(const CopyRowsArgs& op) {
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
    Loaded loaded[UNROLL];
    Stored* target[UNROLL];
    bool live[UNROLL];
#pragma unroll
    for (u32 i = 0; i < UNROLL; i++) {
      u32 vector = begin + i * THREADS + threadIdx.x;
      u32 row = row_of(vector);
      u32 column = vector - row * op.width;
      ulonglong2 pair = vector < end ? addresses[row] : make_ulonglong2(SKIP, SKIP);
      const Loaded* source = (const Loaded*)pair.x + column;
      live[i] = pair.x != SKIP;
      target[i] = GATHER ? (Stored*)op.to.table.base + first + threadIdx.x + i * THREADS
                         : (Stored*)pair.y + column;
      loaded[i] = pair.x <= ZEROS ? Loaded{} : GATHER ? load_to_keep(source) : __ldca(source);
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
