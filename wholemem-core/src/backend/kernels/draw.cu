// Draws edges from neighbour lists; see graph/draw.rs and graph/weighted.rs.

// The weighted draws whose positions a thread keeps in its own memory.
constexpr u32 FEW_TAKEN = 32;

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
  for (u64 i = 0; i < choices.hidden_len; i++) {
    total -= choices.list.weight(choices.hidden_position(i));
  }
  return total;
}

// The position at which the weights pass `point`, without the hidden edges and those `taken`.
// Those are in ascending order.
__device__ u64 weighted_position(const Choices& choices, const u64* taken, u64 taken_len,
                                 u64 point) {
  const List& list = choices.list;
  u64 next_hidden = 0;
  u64 next_taken = 0;
  while (true) {
    u64 hidden = next_hidden < choices.hidden_len ? choices.hidden_position(next_hidden) : NO_KEY;
    u64 position = min(hidden, next_taken < taken_len ? taken[next_taken] : NO_KEY);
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

// Lists the positions that a request draws by weight, in ascending order, and counts them.
__device__ u64 take_by_weight(const Drawer& drawer, u64 key, const Choices& choices, u64* taken) {
  u64 count = 0;
  if (choices.len() <= drawer.fan_out) {
    for (u64 index = 0; index < choices.len(); index++) {
      u64 position = choices.position(index);
      if (choices.list.weight(position) > 0) taken[count++] = position;
    }
    return count;
  }
  u64 stream = drawer.node_stream(key);
  for (u64 left = visible_weight(choices); count < drawer.fan_out && left > 0; count++) {
    u64 position = weighted_position(choices, taken, count, below(stream, count, left));
    left -= choices.list.weight(position);
    u64 place = count;
    for (; place > 0 && taken[place - 1] > position; place--) taken[place] = taken[place - 1];
    taken[place] = position;
  }
  return count;
}

// A thread for each request.
KERNEL draw_weighted(Draw op) {
  const Drawer& drawer = op.drawer;
  u64 request = thread_index();
  if (request >= op.keys.len()) return;
  u64 key = op.keys[request];
  Choices choices = drawer.choices(key);
  Slot* slots = op.slots.data + request * drawer.width;
  // Many positions lie in the slots themselves, which are then filled from the end.
  u64 few[FEW_TAKEN];
  u64* taken = drawer.width <= FEW_TAKEN ? few : (u64*)slots;
  u64 count = take_by_weight(drawer, key, choices, taken);
  for (u64 i = drawer.width; i-- > 0;) {
    slots[i] = i < count ? drawer.slot(key, choices.list, taken[i]) : EMPTY_SLOT;
  }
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
