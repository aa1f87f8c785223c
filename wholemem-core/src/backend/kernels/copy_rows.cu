// Copies rows, with a cast. Compiled for each FROM, TO, LANES (elements per vector) and UNROLL.
//
// Threads cover the vectors of a tile regardless of row borders, so no lane idles at odd widths.
// The block first finds each of its rows once, so the layout costs nothing per vector.
struct CopyRows {
  Rows from, to;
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

KERNEL copy_rows(const __grid_constant__ CopyRows op) {
  extern __shared__ ulonglong2 ends[];  // each row's source and target
  auto row_of = [&](u32 vector) { return op.width >= TILE ? vector >= op.width : __umulhi(2 * vector, op.reciprocal); };
  const u64 total = op.count * op.width, stride = (u64)gridDim.x * TILE;

  for (u64 first = (u64)blockIdx.x * TILE; first < total; first += stride) {
    const u64 first_row = first / op.width;
    const u32 begin = first - first_row * op.width, end = begin + (u32)min((u64)TILE, total - first);
    for (u32 row = threadIdx.x; row <= row_of(end - 1); row += THREADS) {
      u64 from = op.from.address(first_row + row), to = op.to.address(first_row + row);
      bool skip = from == SKIP || to <= ZEROS || from == to;
      ends[row] = skip ? make_ulonglong2(SKIP, SKIP) : make_ulonglong2(from, to);
    }
    __syncthreads();

    Loaded loaded[UNROLL];
    Stored* target[UNROLL];
#pragma unroll
    for (u32 i = 0; i < UNROLL; i++) {
      u32 vector = begin + i * THREADS + threadIdx.x, row = row_of(vector), column = vector - row * op.width;
      ulonglong2 pair = vector < end ? ends[row] : make_ulonglong2(SKIP, SKIP);
      target[i] = pair.y == SKIP ? nullptr : (Stored*)pair.y + column;
      loaded[i] = pair.x > ZEROS ? __ldca((const Loaded*)pair.x + column) : Loaded{};
    }
#pragma unroll
    for (u32 i = 0; i < UNROLL; i++) {
      if (target[i]) __stcs(target[i], cast(loaded[i]));
    }
    if (first + stride < total) __syncthreads();
  }
}
