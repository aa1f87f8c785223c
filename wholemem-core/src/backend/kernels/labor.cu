// LABOR-0, which reads through whole lists; see graph/draw.rs. A team takes each request.

// A team reads a list in tiles. In each of a tile's rounds, its members read neighbouring edges.
template <typename Team>
struct LaborScan {
  // A member has the edges of all rounds in flight at once.
  static constexpr u32 ROUNDS = Team::SIZE == WARP ? 2 : 16;
  static constexpr u32 TILE = Team::SIZE * ROUNDS;

  Team team;
  Choices choices;
  u64 fan_out;
  u64 stream;

  __device__ LaborScan(const Drawer& drawer, u64 key, Team team)
      : team(team), choices(drawer.choices(key)), fan_out(drawer.fan_out) {
    stream = choices.len() > 0 ? drawer.tree_stream(key) : 0;
  }

  __device__ u64 index(u64 tile, u32 round) const {
    return tile + round * Team::SIZE + team.member();
  }

  // A bit for each round in which this member's edge is kept.
  __device__ u32 kept(u64 tile) const {
    u64 len = choices.len();
    u64 positions[ROUNDS];
#pragma unroll
    for (u32 round = 0; round < ROUNDS; round++) {
      positions[round] = min(index(tile, round), len - 1);
    }
    if (choices.hidden_len > 0) {
#pragma unroll
      for (u64& position : positions) position = choices.position(position);
    }
    u32 bits = 0;
#pragma unroll
    for (u32 round = 0; round < ROUNDS; round++) {
      bool is_kept = below(stream, choices.list.source(positions[round]), len) < fan_out;
      bits |= (is_kept & (index(tile, round) < len)) << round;
    }
    return bits;
  }
};

KERNEL count_labor_pieces(CountPieces op) {
  auto len_of = [&](u64 request) { return op.drawer.choices(op.keys[request]).len(); };
  in_teams(op.keys.len(), len_of, [&](u64 request, auto team) {
    LaborScan<decltype(team)> scan(op.drawer, op.keys[request], team);
    u64 own = 0;
    for (u64 tile = 0; tile < scan.choices.len(); tile += scan.TILE) own += __popc(scan.kept(tile));
    u64 draws;
    team.prefix(own, draws);
    if (team.member() == 0) op.set(request, draws);
  });
}

KERNEL draw_labor(Draw op) {
  const Drawer& drawer = op.drawer;
  auto len_of = [&](u64 request) { return drawer.choices(op.keys[request]).len(); };
  in_teams(op.keys.len(), len_of, [&](u64 request, auto team) {
    u64 key = op.keys[request];
    LaborScan<decltype(team)> scan(drawer, key, team);
    Slot* slots = op.slots.data + request * drawer.width;
    u64 first = drawer.format.piece(key) * drawer.width;
    u64 end = first + drawer.width;
    u64 draws = 0;
    for (u64 tile = 0; tile < scan.choices.len() && draws < end; tile += scan.TILE) {
      u32 kept = scan.kept(tile);
      // Most tiles of a hub keep nothing.
      if (!team.any(kept)) continue;
      for (u32 round = 0; round < scan.ROUNDS; round++) {
        u32 is_kept = kept >> round & 1;
        u32 total;
        u64 slot = draws + team.prefix(is_kept, total) - first;
        if (is_kept && slot < drawer.width) {
          u64 position = scan.choices.position(scan.index(tile, round));
          slots[slot] = drawer.slot(key, scan.choices.list, position);
        }
        draws += total;
      }
    }
    for (u64 slot = team.member(); slot < drawer.width; slot += team.SIZE) {
      if (first + slot >= draws) slots[slot] = EMPTY_SLOT;
    }
  });
}
