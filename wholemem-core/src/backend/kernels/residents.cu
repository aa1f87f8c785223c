// Which rows lie in a write-back cache, and moving them in and out; see residents.rs.
constexpr u64 WAYS = 8;
constexpr u64 ONE_IN = 4;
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

struct Move {
  u64 row;
  u64 slot;
};

struct Moves {
  Residents residents;
  Span<Move> list;
  Span<u32> count;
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
  if (row >= residents.slot_of.len()) return;
  u32 slot = residents.slot_of[row];
  if (slot != NO_INDEX) {
    u32* credit = &residents.credits[slot];
    if (__ldcg(credit) < MAX_CREDIT) atomicAdd(credit, CREDIT_PER_USE);
    return;
  }
  slot = claim(residents.credits, derive(row, i));
  if (slot != NO_INDEX) op.moves.list[atomicAdd(op.moves.count.data, 1)] = {row, slot};
}

struct SwapRows {
  Moves moves;
  Plane plane;
};

template <typename Word>
__device__ inline void swap_words(const SwapRows& op) {
  u64 width = op.plane.row_bytes / sizeof(Word);
  Word* shard = (Word*)op.plane.shard;
  Word* slots = (Word*)op.plane.slots;
  for (u64 i = thread_index(); i < op.moves.count[0] * width; i += thread_count()) {
    Move move = op.moves.list[i / width];
    u64 column = i % width;
    Word incoming = shard[move.row * width + column];
    Word& resident = slots[move.slot * width + column];
    u64 old = op.moves.residents.row_in[move.slot];
    if (old != NO_KEY) shard[old * width + column] = resident;
    resident = incoming;
  }
}

KERNEL swap_rows(SwapRows op) {
  if (op.plane.row_bytes % 16 == 0) return swap_words<uint4>(op);
  if (op.plane.row_bytes % 8 == 0) return swap_words<u64>(op);
  if (op.plane.row_bytes % 4 == 0) return swap_words<u32>(op);
  swap_words<unsigned short>(op);
}

KERNEL note_moves(Moves op) {
  if (thread_index() >= op.count[0]) return;
  Move move = op.list[thread_index()];
  u64 old = op.residents.row_in[move.slot];
  if (old != NO_KEY) op.residents.slot_of[old] = NO_INDEX;
  op.residents.slot_of[move.row] = move.slot;
  op.residents.row_in[move.slot] = move.row;
  op.residents.credits[move.slot] = NO_CREDIT;
}
