// Looking rows up in a hot-row cache, and making room for them; see cache.rs.
enum Policy : u64 { NO_CACHE, FIXED, LEARNING };
constexpr u32 WAYS = 8;
constexpr u64 MAX_CREDIT = 7;

struct CacheIndex {
  Policy policy;
  Span<const Word> chosen;
  Span<const u64> parts;
  Span<const u64> part_of;
  u64 slots, rows_offset, row_bytes, stamp, floor;

  struct Slot {
    u64 part, index;
    __device__ u64* entry() const { return (u64*)part + index; }
  };

  __device__ u64 row(Slot slot) const { return slot.part + rows_offset + slot.index * row_bytes; }

  __device__ Slot fixed_slot(u64 key) const {
    Word word = chosen[key >> 5];
    if (!(word.bits >> (key & 31) & 1)) return {0, 0};
    u32 rank = word.rank(key & 31), count = parts.len;
    return {parts[rank % count], rank / count};
  }

  __device__ Slot first_way(u64 key, u64 owner) const {
    return {parts[part_of[owner]], __umul64hi(mix(key), slots / WAYS) * WAYS};
  }

  __device__ u64 tag(u64 key) const { return floor + key + 1; }
  __device__ u64 entry(u64 key, u64 credit) const { return tag(key) << 20 | stamp << 4 | credit; }
  __device__ u64 age(u64 entry) const { return (stamp - (entry >> 4)) & 0xffff; }

  __device__ u64 find(u64 key, u64 owner) const {
    if (policy == FIXED) {
      Slot slot = fixed_slot(key);
      return slot.part && *slot.entry() > floor ? row(slot) : SKIP;
    }
    Slot slot = first_way(key, owner);
    for (u32 way = 0; way < WAYS; way++, slot.index++) {
      u64 seen = *slot.entry();
      if (seen >> 20 != tag(key)) continue;
      if (age(seen) != 0) *slot.entry() = entry(key, min((seen & 15) + 2, MAX_CREDIT));
      return row(slot);
    }
    return SKIP;
  }

  __device__ u64 claim(u64 key, u64 owner) const {
    Slot slot = first_way(key, owner);
    u64* set = slot.entry();
    for (u32 attempt = 0; attempt < WAYS; attempt++) {
      u64 seen[WAYS], victim = 0, victim_age = 0;
      u32 victim_way = 0;
      bool on_probation = false;
#pragma unroll
      for (u32 way = 0; way < WAYS; way++) {
        seen[way] = __ldcg(set + way);
        if (seen[way] >> 20 == tag(key)) return SKIP;
        bool empty = seen[way] >> 20 <= floor;
        if (!empty && (seen[way] & 15)) continue;
        on_probation = true;
        u64 idle = empty ? 0x10000 : age(seen[way]);
        if (idle > victim_age) victim = seen[way], victim_age = idle, victim_way = way;
      }
      if (victim_age > 0) {
        if (atomicCAS(set + victim_way, victim, entry(key, 0)) == victim) return row({slot.part, slot.index + victim_way});
      } else if (on_probation) {
        return SKIP;
      } else {
#pragma unroll
        for (u32 way = 0; way < WAYS; way++) {
          if (age(seen[way]) != 0) atomicCAS(set + way, seen[way], seen[way] - 1);
        }
      }
    }
    return SKIP;
  }
};

struct Admit {
  CacheIndex cache;
  Table table;
  Rows rows;
  Span<const u64> keys;
  Span<u64> addresses;
  u64 filled;
};

KERNEL admit(const __grid_constant__ Admit op) {
  u64 i = thread_index();
  if (i >= op.keys.len) return;
  u64 key = op.keys[i], address = SKIP;
  if (key != NO_KEY && op.rows.address(i) == SKIP) key = NO_KEY;
  if (key != NO_KEY && op.cache.policy == LEARNING) {
    address = op.cache.claim(key, op.table.place_at(key).owner);
  } else if (key != NO_KEY) {
    CacheIndex::Slot slot = op.cache.fixed_slot(key);
    if (slot.part) address = op.cache.row(slot);
    if (slot.part && op.filled) *slot.entry() = op.cache.floor + 1;
  }
  op.addresses[i] = address;
}
