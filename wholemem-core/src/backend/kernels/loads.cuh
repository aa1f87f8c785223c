// Loading a table's rows, so that hot ones stay in the L2 cache.
enum Keep {
  // The cache decides.
  NONE,
  // They are the last to leave, while a gather's output streams past.
  ALL,
  // Only those of a few blocks are. A row that is read often soon is among them, and one that is
  // read once seldom takes its place.
  SAMPLED,
};

#if __CUDA_ARCH__ >= 800
constexpr u32 BLOCKS_PER_SAMPLE = 512;

__device__ inline u64 policy_of(Keep keep) {
  u64 last;
  u64 unchanged;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(last));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(unchanged));
  return keep == ALL || blockIdx.x % BLOCKS_PER_SAMPLE == 0 ? last : unchanged;
}

template <typename T>
__device__ inline T load_by(Keep, const T* at) { return __ldca(at); }
#define LOAD_BY(T, operands, ...)                       \
  __device__ inline T load_by(Keep keep, const T* at) { \
    T v;                                                \
    asm volatile("ld.global.L2::cache_hint" operands    \
                 : __VA_ARGS__                          \
                 : "l"(at), "l"(policy_of(keep)));      \
    return v;                                           \
  }
LOAD_BY(u32, ".u32 %0, [%1], %2;", "=r"(v))
LOAD_BY(uint2, ".v2.u32 {%0, %1}, [%2], %3;", "=r"(v.x), "=r"(v.y))
LOAD_BY(uint4, ".v4.u32 {%0, %1, %2, %3}, [%4], %5;", "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w))
#endif

template <Keep KEEP, typename T>
__device__ inline T load_row(const T* at) {
#if __CUDA_ARCH__ >= 800
  if (KEEP != NONE) return load_by(KEEP, at);
#endif
  return __ldca(at);
}
