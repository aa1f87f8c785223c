// Draws edges from neighbour lists; see graph/draw.rs and graph/weighted.rs.

// Edges that each member of a team has in flight as it reads through a list.
constexpr u32 SCAN_RUN = 4;

enum Rule : u64 {
  ALL,
  ALL_WEIGHTED,
  DISTINCT,
  REPEATED,
  LAST,
  LABOR,
  WEIGHTED_DISTINCT,
  WEIGHTED_REPEATED,
};

struct KeyFormat {
  u64 tree_bits;
  u64 piece_bits;

  __device__ u64 node(u64 key) const { return key >> piece_bits >> tree_bits; }
  __device__ u64 tree(u64 key) const { return key >> piece_bits & ((1ull << tree_bits) - 1); }
  __device__ u64 piece(u64 key) const { return key & ((1ull << piece_bits) - 1); }
};

struct alignas(16) Slot {
  u64 source;
  u64 edge_id;
};

#define EMPTY_SLOT (Slot{NO_KEY, NO_KEY})

// A number below `limit`, which is the draw `number` of the stream `key`.
__device__ inline u64 below(u64 key, u64 number, u64 limit) {
  return __umul64hi(derive(key, number), limit);
}

struct Drawer {
  Lists lists;
  Span<const Tree> trees;
  Span<const u64> hidden;
  KeyFormat format;
  Rule rule;
  u64 fan_out;
  u64 width;
  u64 salt;

  __device__ Choices choices(u64 key) const {
    // After an aborted transfer the stream runs on, over keys that never came.
    if (key == NO_KEY || format.tree(key) >= trees.len()) return {};
    return choices_of(lists.list(format.node(key)), trees[format.tree(key)], hidden);
  }
  __device__ u64 tree_stream(u64 key) const { return derive(trees[format.tree(key)].key, salt); }
  __device__ u64 node_stream(u64 key) const { return derive(tree_stream(key), format.node(key)); }

  __device__ Slot slot(u64 key, const List& list, u64 position) const {
    Edge edge = list.edge(position);
    return {edge.source << format.tree_bits | format.tree(key), edge.id};
  }

  // The draws that a list with `len` choices gets, where that follows from their number.
  __device__ u64 draws(u64 len) const {
    if (rule == ALL || rule == ALL_WEIGHTED) return len;
    if (rule == REPEATED || rule == WEIGHTED_REPEATED) return len > 0 ? fan_out : 0;
    return min(len, fan_out);
  }
};

struct Draw {
  Drawer drawer;
  Span<const u64> keys;
  Span<Slot> slots;
};

// The value at `draw` after a Fisher-Yates shuffle, found by undoing the earlier swaps.
__device__ u64 shuffled(u64 stream, u64 draw, u64 len) {
  u64 index = draw + below(stream, draw, len - draw);
  for (u64 swap = draw; swap-- > 0;) {
    if (index == swap + below(stream, swap, len - swap)) index = swap;
  }
  return index;
}

__device__ u64 visible_weight(const Choices& choices) {
  u64 total = choices.list.weight_before(choices.list.len);
  for (u64 i = 0; i < choices.hidden_len; i++) total -= choices.list.weight(choices.hidden_position(i));
  return total;
}

// The position at which the weights pass `point`, without the hidden edges and those `taken`.
// The slots hold positions in ascending order.
__device__ u64 weighted_position(const Choices& choices, const Slot* taken, u64 taken_len, u64 point) {
  const List& list = choices.list;
  u64 next_hidden = 0;
  u64 next_taken = 0;
  while (true) {
    u64 hidden = next_hidden < choices.hidden_len ? choices.hidden_position(next_hidden) : NO_KEY;
    u64 position = min(hidden, next_taken < taken_len ? taken[next_taken].edge_id : NO_KEY);
    if (position == NO_KEY || list.weight_before(position) > point) break;
    point += list.weight(position);
    next_hidden += position == hidden;
    next_taken += position != hidden;
  }
  return partition_point(list.len, [&](u64 i) { return list.weights[i] <= point; });
}

__device__ Slot draw_one(const Drawer& drawer, u64 key, u64 draw) {
  Choices choices = drawer.choices(key);
  u64 len = choices.len();
  if (draw >= drawer.draws(len)) return EMPTY_SLOT;
  if (drawer.rule == WEIGHTED_REPEATED) {
    u64 total = visible_weight(choices);
    if (total == 0) return EMPTY_SLOT;
    u64 point = below(drawer.node_stream(key), draw, total);
    return drawer.slot(key, choices.list, weighted_position(choices, nullptr, 0, point));
  }
  u64 index = draw;
  if (drawer.rule == REPEATED) {
    index = below(drawer.node_stream(key), draw, len);
  } else if (drawer.rule == DISTINCT && len > drawer.fan_out) {
    index = shuffled(drawer.node_stream(key), draw, len);
  } else if (drawer.rule == LAST) {
    index += len - drawer.draws(len);
  }
  u64 position = choices.position(index);
  if (drawer.rule == ALL_WEIGHTED && choices.list.weight(position) == 0) return EMPTY_SLOT;
  return drawer.slot(key, choices.list, position);
}

// A thread for each slot.
KERNEL draw_slots(Draw op) {
  u64 i = thread_index();
  if (i >= op.slots.len()) return;
  u64 request = i / op.drawer.width;
  u64 key = op.keys[request];
  u64 draw = op.drawer.format.piece(key) * op.drawer.width + i - request * op.drawer.width;
  op.slots[i] = draw_one(op.drawer, key, draw);
}

// A thread for each request. Its slots hold the positions until all are drawn.
KERNEL draw_weighted(Draw op) {
  const Drawer& drawer = op.drawer;
  u64 request = thread_index();
  if (request >= op.keys.len()) return;
  u64 key = op.keys[request];
  Slot* slots = op.slots.data + request * drawer.width;
  Choices choices = drawer.choices(key);
  u64 count = 0;
  if (choices.len() <= drawer.fan_out) {
    for (u64 index = 0; index < choices.len(); index++) {
      u64 position = choices.position(index);
      if (choices.list.weight(position) > 0) slots[count++].edge_id = position;
    }
  } else {
    u64 stream = drawer.node_stream(key);
    for (u64 left = visible_weight(choices); count < drawer.fan_out && left > 0; count++) {
      u64 position = weighted_position(choices, slots, count, below(stream, count, left));
      left -= choices.list.weight(position);
      u64 place = count;
      for (; place > 0 && slots[place - 1].edge_id > position; place--) {
        slots[place].edge_id = slots[place - 1].edge_id;
      }
      slots[place].edge_id = position;
    }
  }
  for (u64 i = 0; i < drawer.width; i++) {
    slots[i] = i < count ? drawer.slot(key, choices.list, slots[i].edge_id) : EMPTY_SLOT;
  }
}

// Calls `take(draw, position)` for the edges that LABOR keeps, and counts them. It may stop once
// it has `enough`.
template <typename Team, typename Take>
__device__ u64 scan_labor(const Drawer& drawer, u64 key, Team team, u64 enough, Take take) {
  Choices choices = drawer.choices(key);
  u64 len = choices.len();
  if (len == 0) return 0;
  u64 stream = drawer.tree_stream(key);
  u64 count = 0;
  for (u64 tile = 0; tile < len && count < enough; tile += team.SIZE * SCAN_RUN) {
    u64 first = tile + team.member() * SCAN_RUN;
    u32 kept = 0;
#pragma unroll
    for (u32 i = 0; i < SCAN_RUN; i++) {
      if (first + i >= len) continue;
      u64 source = choices.list.edge(choices.position(first + i)).source;
      kept |= (below(stream, source, len) < drawer.fan_out) << i;
    }
    u32 total;
    u64 draw = count + team.prefix((u32)__popc(kept), total);
    for (; kept; kept &= kept - 1) take(draw++, choices, first + __ffs(kept) - 1);
    count += total;
  }
  return count;
}

// A team for each request.
KERNEL draw_labor(Draw op) {
  const Drawer& drawer = op.drawer;
  auto len_of = [&](u64 request) { return drawer.choices(op.keys[request]).len(); };
  in_teams(op.keys.len(), len_of, [&](u64 request, auto team) {
    u64 key = op.keys[request];
    Slot* slots = op.slots.data + request * drawer.width;
    u64 first = drawer.format.piece(key) * drawer.width;
    auto take = [&](u64 draw, const Choices& choices, u64 index) {
      if (draw - first >= drawer.width) return;
      slots[draw - first] = drawer.slot(key, choices.list, choices.position(index));
    };
    u64 count = scan_labor(drawer, key, team, first + drawer.width, take);
    for (u64 i = team.member(); i < drawer.width; i += team.SIZE) {
      if (first + i >= count) slots[i] = EMPTY_SLOT;
    }
  });
}

struct CountPieces {
  Drawer drawer;
  Span<const u64> keys;
  Span<u64> pieces;

  __device__ void set(u64 request, u64 draws) const {
    pieces[request] = (draws + drawer.width - 1) / drawer.width;
  }
};

KERNEL count_pieces(CountPieces op) {
  u64 request = thread_index();
  if (request >= op.keys.len()) return;
  op.set(request, op.drawer.draws(op.drawer.choices(op.keys[request]).len()));
}

KERNEL count_labor_pieces(CountPieces op) {
  auto len_of = [&](u64 request) { return op.drawer.choices(op.keys[request]).len(); };
  in_teams(op.keys.len(), len_of, [&](u64 request, auto team) {
    auto ignore = [](u64, const Choices&, u64) {};
    u64 draws = scan_labor(op.drawer, op.keys[request], team, NO_KEY, ignore);
    if (team.member() == 0) op.set(request, draws);
  });
}
