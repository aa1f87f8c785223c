// Which rows lie in a write-back cache, and which are to move; see residents.rs.
constexpr u64 WAYS = 8;
constexpr u64 ONE_IN = 32;
constexpr u32 EMPTY = 0;
constexpr u32 NO_CREDIT = 1;
constexpr u32 MAX_CREDIT = 15;
constexpr u32 CREDIT_PER_USE = 2;
constexpr u32 LOCKED = 1u << 31;

struct Residents {
  Span<u32> slot_of;
  Span<u64> row_in;
  Span<u32> credits;
};

struct Plane {
  u64 shard;
  u64 slots;
  u64 row_bytes;
};

struct FindRows {
  Span<const u32> slot_of;
  Plane plane;
  Span<const u64> keys;
  u64 first;
  Span<u64> addresses;
  Span<u64> hits;
};

KERNEL find_rows(FindRows op) {
  u64 i = thread_index();
  u32 slot = NO_INDEX;
  if (i < op.keys.len()) {
    u64 row = op.keys[i] - op.first;
    u64 address = SKIP;
    if (row < op.slot_of.len()) {
      slot = op.slot_of[row];
      address = slot == NO_INDEX ? op.plane.shard + row * op.plane.row_bytes
                                 : op.plane.slots + slot * op.plane.row_bytes;
    }
    op.addresses[i] = address;
  }
  u32 hits = __syncthreads_count(slot != NO_INDEX);
  if (threadIdx.x == 0 && hits && op.hits.data) atomicAdd(op.hits.data, (u64)hits);
}

struct Moves {
  Residents residents;
  Span<u32> slots;
  Span<u64> entering;
  Span<u64> leaving;
};

struct ClaimSlots {
  Moves moves;
  Span<const u64> keys;
  u64 first;
};

// Locks a slot for a missing row, if it is to get one. Otherwise it gives NO_INDEX.
__device__ inline u32 claim(Span<u32> credits, u64 random) {
  u64 slots = credits.len();
  u64 first = __umul64hi(random, slots);
  auto slot_of_way = [&](u64 way) { return first + way - (first + way < slots ? 0 : slots); };
  u32 poorest = 0;
  u32 least = NO_INDEX;
  for (u64 way = 0; way < min(WAYS, slots); way++) {
    u32 credit = __ldcg(&credits[slot_of_way(way)]);
    if (credit >= least) continue;
    least = credit;
    poorest = slot_of_way(way);
  }
  if (least != EMPTY && random % ONE_IN) return NO_INDEX;
  if (least <= NO_CREDIT) {
    return atomicCAS(&credits[poorest], least, LOCKED) == least ? poorest : NO_INDEX;
  }
  for (u64 way = 0; way < min(WAYS, slots); way++) {
    u32* credit = &credits[slot_of_way(way)];
    u32 seen = __ldcg(credit);
    if (seen > NO_CREDIT && seen < LOCKED) atomicCAS(credit, seen, seen - 1);
  }
  return NO_INDEX;
}

KERNEL claim_slots(ClaimSlots op) {
  const Residents& residents = op.moves.residents;
  u64 i = thread_index();
  if (i >= op.keys.len()) return;
  u64 row = op.keys[i] - op.first;
  u32 claimed = NO_INDEX;
  if (row < residents.slot_of.len()) {
    u32 slot = residents.slot_of[row];
    if (slot == NO_INDEX) {
      claimed = claim(residents.credits, derive(row, i));
    } else if (__ldcg(&residents.credits[slot]) < MAX_CREDIT) {
      atomicAdd(&residents.credits[slot], CREDIT_PER_USE);
    }
  }
  op.moves.slots[i] = claimed;
  op.moves.entering[i] = claimed == NO_INDEX ? NO_KEY : row;
  op.moves.leaving[i] = claimed == NO_INDEX ? NO_KEY : residents.row_in[claimed];
}

KERNEL note_moves(Moves op) {
  u64 i = thread_index();
  if (i >= op.slots.len() || op.slots[i] == NO_INDEX) return;
  if (op.leaving[i] != NO_KEY) op.residents.slot_of[op.leaving[i]] = NO_INDEX;
  op.residents.slot_of[op.entering[i]] = op.slots[i];
  op.residents.row_in[op.slots[i]] = op.entering[i];
  op.residents.credits[op.slots[i]] = NO_CREDIT;
}
