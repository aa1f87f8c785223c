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
  Fault faults[2];
};

struct Publish {
  Few<Source> sources;
  Span<u32> bad;
  Span<const float> overflow;
  Span<Status> status;
};

// One block.
KERNEL publish(const __grid_constant__ Publish op) {
  // A fault that any thread finds stands for all.
  __shared__ Fault fault;
  __shared__ u32 found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  for (u32 i = threadIdx.x; i < FAULT_PAIRS * op.sources.len(); i += THREADS) {
    const Source& source = op.sources[i / FAULT_PAIRS];
    u32 pair = i % FAULT_PAIRS;
    volatile u64* words = source.faults.data + 2 * pair;
    u64 position = words[1];
    if (position == 0) continue;
    Fault own = {source.number, (i64)words[0], position - 1, pair == OFFSET};
    if (atomicExch(&found, 1) == 0) fault = own;
    words[1] = 0;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;

  Status& status = op.status[0];
  if (found) {
    u64 count = status.fault_count + 1;
    status.faults[count % 2] = fault;
    __threadfence_system();
    status.fault_count = count;
  }
  if (!op.bad.data) return;
  bool overflowed = op.overflow.data && op.overflow[0] != 0;
  status.is_bad = found;
  status.overflowed = overflowed;
  op.bad[0] = found || overflowed ? 0 : NO_INDEX;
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
