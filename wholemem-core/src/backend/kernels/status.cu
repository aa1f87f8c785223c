// Telling the host and the other ranks of bad input; see status.rs.
struct Fault {
  u64 table;
  i64 value;
  u64 position;
  u64 is_offset;
};

struct Status {
  u32 ticket;
  u32 gave_up;
  u32 is_bad;
  u32 overflowed;
  u64 fault_count;
  u64 raised;
  Fault faults[2];
};

struct Publish {
  Few<Source> sources;
  Span<u32> bad;
  Span<const float> overflow;
  Span<Status> status;
  u64 is_step;
  u64 raised;
};

constexpr u64 AS_IN_STATUS = ~0ull;

// One block.
KERNEL publish(const __grid_constant__ Publish op) {
  // A fault that any thread finds stands for all.
  __shared__ Fault fault;
  __shared__ u32 found;
  // Whether a lookup for this step has published one.
  __shared__ u32 inherited;
  Status& status = op.status[0];
  if (threadIdx.x == 0) found = inherited = 0;
  __syncthreads();
  for (u32 i = threadIdx.x; i < FAULT_PAIRS * op.sources.len(); i += THREADS) {
    const Source& source = op.sources[i / FAULT_PAIRS];
    u32 pair = i % FAULT_PAIRS;
    volatile u64* words = source.faults.data + 2 * pair;
    u64 position = words[1];
    if (position == 0) continue;
    if (pair == PUBLISHED) {
      if (!op.is_step) continue;
      // This pair holds the fault's number in place of a position.
      if (position > (op.raised == AS_IN_STATUS ? status.raised : op.raised)) inherited = 1;
      words[1] = 0;
      continue;
    }
    if (!op.is_step && pair != ID_OF_WRITE) {
      source.faults[2 * PUBLISHED + 1] = status.fault_count + 1;
    }
    Fault own = {source.number, (i64)words[0], position - 1, pair == OFFSET};
    if (atomicExch(&found, 1) == 0) fault = own;
    words[1] = 0;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;

  if (found && !inherited) {
    u64 count = status.fault_count + 1;
    status.faults[count % 2] = fault;
    __threadfence_system();
    status.fault_count = count;
  }
  if (!op.bad.data) return;
  bool overflowed = op.overflow.data && op.overflow[0] != 0;
  bool is_bad = found || inherited;
  status.is_bad = is_bad;
  status.overflowed = overflowed;
  op.bad[0] = is_bad || overflowed ? 0 : NO_INDEX;
}

struct Heed {
  u64 statuses;
  u64 stride;
  u64 ranks;
  Span<u32> bad;
  Span<float> overflow;
};

// A thread per rank.
KERNEL heed(Heed op) {
  if (thread_index() >= op.ranks) return;
  auto* status = (const volatile Status*)(op.statuses + thread_index() * op.stride);
  bool overflowed = status->overflowed;
  if (overflowed | status->is_bad | status->gave_up) op.bad[0] = 0;
  if (overflowed && op.overflow.data) op.overflow[0] = 1;
}
