// Pools bags of rows; see pool.rs.
// Compiled for each TO, TEAM, PACKETS, TAKES_MAX and WEIGHTED, and what packet.cuh needs.
//
// A team of TEAM threads takes a bag, and each thread PACKETS of every row. Wider rows have several
// teams. The members find one row each and tell the others, so the layout costs little.
constexpr u32 PIECE = 256;
constexpr u32 TEAMS = THREADS / TEAM;
// The rows that a thread has in flight.
constexpr u32 UNROLL = 8 / PACKETS;

struct Pieces {
  Span<float> rows;
  Span<u32> counts;
};

struct PoolArgs {
  RowMap rows;
  Bounds bounds;
  Span<const float> weights;
  Span<const u32> divisors;
  Pieces pieces;
  u64 to;
  u32 width;
  u32 teams;
  u32 row_bytes;
  u32 takes_mean;
};

// One thread's values of a result, and the number of rows in it.
struct Pooled {
  float values[PACKETS][LANES];
  u32 count = 0;

  __device__ Pooled() {
    for (auto& packet : values) {
      for (float& value : packet) value = TAKES_MAX ? __int_as_float(0xff800000) : 0;
    }
  }
};

// A maximum keeps a NaN.
__device__ inline void join(float& value, float term) {
  value = !TAKES_MAX ? value + term : term > value || term != term ? term : value;
}

// What a team works on: a bag or a window, and this thread's packets of its rows.
struct Seat {
  u32 item;
  u32 first_column;

  __device__ Seat(const PoolArgs& op, u64 team) {
    item = op.teams == 1 ? team : team / op.teams;
    first_column = (team - (u64)item * op.teams) * (TEAM * PACKETS) + threadIdx.x % TEAM;
  }

  // It may lie past the end of the row.
  __device__ u32 column(u32 packet) const { return first_column + packet * TEAM; }
};

// Pools the positions of `piece`. The whole warp calls it together.
__device__ inline Pooled pool_piece(const PoolArgs& op, Bag piece, Seat seat) {
  const u32 first_lane = threadIdx.x % WARP / TEAM * TEAM;
  Pooled pooled;
  for (u32 first = piece.begin; __any_sync(ALL_LANES, first < piece.end); first += TEAM) {
    u32 position = first + threadIdx.x % TEAM;
    u64 own_address = position < piece.end ? op.rows.address(position) : SKIP;
    float own_weight = WEIGHTED && position < piece.end ? op.weights[position] : 0;
    // A bit for each member that has found a row.
    u32 live = __ballot_sync(ALL_LANES, own_address > ZEROS) >> first_lane;
    live &= ALL_LANES >> (WARP - TEAM);
    pooled.count += __popc(live);
#pragma unroll 1
    for (u32 member = 0; member < TEAM; member += UNROLL, live >>= UNROLL) {
      if (member > 0 && !__any_sync(ALL_LANES, live)) break;
      // All of a thread's loads go out before its first addition.
      Packet packets[UNROLL][PACKETS] = {};
#pragma unroll
      for (u32 k = 0; k < UNROLL; k++) {
        u64 address = __shfl_sync(ALL_LANES, own_address, member + k, TEAM);
        for (u32 p = 0; p < PACKETS; p++) {
          if (live >> k & 1 && seat.column(p) < op.width) {
            packets[k][p] = Packet::load<SAMPLED>(address, seat.column(p), op.row_bytes);
          }
        }
      }
#pragma unroll
      for (u32 k = 0; k < UNROLL; k++) {
        float weight = WEIGHTED ? __shfl_sync(ALL_LANES, own_weight, member + k, TEAM) : 0;
        // The zeros of an absent row change no plain sum.
        if ((TAKES_MAX || WEIGHTED) && !(live >> k & 1)) continue;
        for (u32 p = 0; p < PACKETS; p++) {
          for (u32 i = 0; i < LANES; i++) {
            join(pooled.values[p][i], WEIGHTED ? packets[k][p][i] * weight : packets[k][p][i]);
          }
        }
      }
    }
  }
  return pooled;
}

typedef Vector<float, LANES> Partial;

__device__ inline Partial& partial_of(const PoolArgs& op, u32 window, u32 column) {
  return ((Partial*)op.pieces.rows.data)[(u64)window * op.width + column];
}

// The later piece of a long bag that begins in `window`. It is empty if there is none.
__device__ inline Bag later_piece(const Bounds& bounds, u32 window) {
  u32 position = window * PIECE;
  u32 index = bounds.find(position);
  if (index == NO_INDEX) return {0, 0};
  Bag bag = bounds.of(index);
  u32 begin = position + bag.begin % PIECE;
  if (begin <= bag.begin || begin >= bag.end) return {0, 0};
  return {begin, min(begin + PIECE, bag.end)};
}

// Usually no bag is long, so from Hopper on `pool_bags` starts before `pool_pieces` has ended.
__device__ inline void let_bags_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_pieces() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Teams take the windows in turn. Each member first looks into one of its team's, all at once.
KERNEL pool_pieces(const __grid_constant__ PoolArgs op) {
  let_bags_start();
  const u64 total = op.pieces.counts.len() * op.teams;
  const u64 stride = (u64)gridDim.x * TEAMS;
  for (u64 first = thread_index() / TEAM; __any_sync(ALL_LANES, first < total);
       first += TEAM * stride) {
    u64 looks_at = first + threadIdx.x % TEAM * stride;
    Bag own = looks_at < total ? later_piece(op.bounds, Seat(op, looks_at).item) : Bag{0, 0};
    if (!__any_sync(ALL_LANES, own.end)) continue;
#pragma unroll 1
    for (u32 member = 0; member < TEAM; member++) {
      Bag piece = {__shfl_sync(ALL_LANES, own.begin, member, TEAM),
                   __shfl_sync(ALL_LANES, own.end, member, TEAM)};
      Seat seat(op, first + member * stride);
      Pooled pooled = pool_piece(op, piece, seat);
      if (piece.end == 0) continue;
      for (u32 p = 0; p < PACKETS; p++) {
        if (seat.column(p) >= op.width) continue;
        Partial partial;
        for (u32 i = 0; i < LANES; i++) partial.lane[i] = pooled.values[p][i];
        partial_of(op, seat.item, seat.column(p)) = partial;
      }
      if (seat.first_column == 0) op.pieces.counts[seat.item] = pooled.count;
    }
  }
}

__device__ inline void join_later_pieces(const PoolArgs& op, Bag bag, Seat seat, Pooled& pooled) {
  wait_for_pieces();
  u32 first = bag.begin / PIECE;
  u32 pieces = (bag.end - bag.begin + PIECE - 1) / PIECE;
  constexpr u32 AT_ONCE = 32 / (PACKETS * LANES);
#pragma unroll AT_ONCE
  for (u32 window = first + 1; window < first + pieces; window++) {
    for (u32 p = 0; p < PACKETS; p++) {
      Partial partial = partial_of(op, window, min(seat.column(p), op.width - 1));
      for (u32 i = 0; i < LANES; i++) join(pooled.values[p][i], partial.lane[i]);
    }
    pooled.count += op.pieces.counts[window];
  }
}

__device__ inline void store(const PoolArgs& op, Seat seat, Pooled& pooled) {
  constexpr u32 STORE_LANES = LANES * sizeof(TO) > 16 ? 16 / sizeof(TO) : LANES;
  typedef Vector<TO, STORE_LANES> Part;
  typedef Bits<sizeof(Part)>::type Stored;
  if (op.takes_mean && pooled.count) {
    float divisor = op.divisors.data ? op.divisors[seat.item] : pooled.count;
    for (auto& packet : pooled.values) {
      for (float& value : packet) value /= divisor;
    }
  }
  TO* row = (TO*)op.to + (u64)seat.item * op.width * LANES;
  for (u32 p = 0; p < PACKETS; p++) {
    if (seat.column(p) >= op.width) continue;
    for (u32 first = 0; first < LANES; first += STORE_LANES) {
      Part part;
      for (u32 i = 0; i < STORE_LANES; i++) {
        part.lane[i] = convert<TO>(TAKES_MAX && !pooled.count ? 0 : pooled.values[p][first + i]);
      }
      __stcs((Stored*)(row + seat.column(p) * LANES + first), reinterpret<Stored>(part));
    }
  }
}

LEAN_KERNEL pool_bags(const __grid_constant__ PoolArgs op) {
  const u64 total = op.bounds.count * op.teams;
  const u64 stride = (u64)gridDim.x * TEAMS;
  for (u64 team = thread_index() / TEAM; __any_sync(ALL_LANES, team < total); team += stride) {
    Seat seat(op, team);
    Bag bag = team < total ? op.bounds.of(seat.item) : Bag{0, 0};
    Pooled pooled = pool_piece(op, {bag.begin, min(bag.end, bag.begin + PIECE)}, seat);
    if (team >= total) continue;
    if (bag.end - bag.begin > PIECE) join_later_pieces(op, bag, seat, pooled);
    store(op, seat, pooled);
  }
  // Later work in the stream follows this kernel alone.
  if (thread_index() == 0) wait_for_pieces();
}
