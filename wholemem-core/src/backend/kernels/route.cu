// The steps that turn ids into keys, buckets and addresses; see route.rs.
struct Locate {
  Ids ids;
  Table table;
  CacheIndex cache;
  Span<u64> keys;
  Span<u64> addresses;
  Span<u32> bad;
  Span<u64> hits;
  Span<u64> fault;
};

KERNEL locate(const __grid_constant__ Locate op) {
  u64 i = thread_index(), key = NO_KEY, address = ZEROS;
  bool hit = false;
  if (i < op.ids.len) {
    i64 id = op.ids[i];
    if ((u64)id < op.table.rows) {
      Place at = op.table.place(id);
      key = op.table.starts[at.owner] + at.local;
      u64 shard = op.addresses.at ? op.table.shards[at.owner] : 0;
      address = shard ? shard + at.local * op.table.row_bytes : SKIP;
      if (!shard && op.cache.policy != NO_CACHE) hit = (address = op.cache.find(key, at.owner)) != SKIP;
      if (address != SKIP) key = NO_KEY;
    } else if (!(id < 0 && op.ids.padding)) {
      if (op.bad.at && i < op.bad[0]) atomicMin(op.bad.at, (u32)i);
      if (op.fault.at) *(ulonglong2*)op.fault.at = make_ulonglong2(id, i + 1);
    }
    if (op.keys.at) op.keys[i] = key;
    if (op.addresses.at) op.addresses[i] = address;
  }
  if (op.cache.policy == NO_CACHE) return;
  u32 hits = __syncthreads_count(hit);
  if (threadIdx.x == 0 && hits) atomicAdd(op.hits.at, (u64)hits);
}

struct Bucket {
  Span<const u64> keys;
  Span<const u64> starts;
  Span<const u32> bad;
  Span<u64> report;
};

// A warp per bound: its 32 probes a step take a fifth of the round trips of a bisection.
KERNEL bucket(Bucket op) {
  u64 rank = thread_index() / WARP, low = 0, high = op.keys.len;
  u32 lane = threadIdx.x % WARP;
  if (thread_index() == 0) op.report[op.starts.len] = op.bad.at ? op.bad[0] : NO_INDEX;
  if (rank >= op.starts.len) return;
  u64 start = op.starts[rank];
  while (low < high) {
    u64 step = (high - low + WARP - 1) / WARP, probe = low + (lane + 1) * step - 1;
    low += step * __popc(__ballot_sync(ALL_LANES, probe < high && op.keys[probe] < start));
    high = min(high, low + step - 1);
  }
  if (lane == 0) op.report[rank] = low;
}

struct Segment {
  u64 first, end;
  Span<const u32> slots;
  u64 base;
};

struct Resolve {
  Span<const u32> inverse;
  Span<const Segment> segments;
  Span<u64> addresses;
  u64 stride, keep;
};

KERNEL resolve(Resolve op) {
  u64 i = thread_index();
  if (i >= op.addresses.len) return;
  u64 index = op.inverse.at ? op.inverse[i] : i, low = 0, high = op.segments.len, address = SKIP;
  if (index == NO_INDEX && op.keep) return;
  while (low < high) {
    u64 middle = (low + high) / 2;
    if (op.segments[middle].end <= index) low = middle + 1; else high = middle;
  }
  if (low < op.segments.len && op.segments[low].first <= index) {
    const Segment& segment = op.segments[low];
    index -= segment.first;
    address = segment.base + (segment.slots.at ? segment.slots[index] : index) * op.stride;
  }
  op.addresses[i] = address;
}

struct Pick {
  Span<const u32> inverse;
  Span<const u64> priorities;
  Span<const u32> best;
  Span<u32> winners;
};

// Late positions run first: they are the likely winners, and spare the others their atomic.
KERNEL pick(Pick op) {
  if (thread_index() >= op.inverse.len) return;
  u64 i = op.inverse.len - 1 - thread_index();
  u32 index = op.inverse[i];
  if (index == NO_INDEX || (op.best.at && op.priorities[i] != op.best[index])) return;
  int bid = op.priorities.at && !op.best.at ? op.priorities[i] : i, *winner = (int*)&op.winners[index];
  if (*winner < bid) atomicMax(winner, bid);
}
