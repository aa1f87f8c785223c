// Pads a sample; see graph/pad.rs.
constexpr u32 MAX_PADDED_HOPS = 16;

struct Hop {
  u64 from;
  u64 count;
  u64 to;
  u64 size;
};

struct Hops {
  u64 len;
  Hop hops[MAX_PADDED_HOPS];

  __device__ u32 index_at(u64 place) const {
    u32 index = len - 1;
    while (hops[index].to > place) index--;
    return index;
  }

  __device__ u64 place(u64 node) const {
    u32 index = len - 1;
    while (hops[index].from > node) index--;
    return node - hops[index].from + hops[index].to;
  }

  __device__ u64 spare(u32 index, u64 turn, u64 turns) const {
    const Hop& hop = hops[index];
    return hop.to + hop.count + turn * (hop.size - hop.count) / turns;
  }
};

struct PadValues {
  Hops hops;
  Span<const i64> values;
  Span<i64> out;
  Span<unsigned char> mask;
  i64 fill;
};

KERNEL pad_values(const __grid_constant__ PadValues op) {
  u64 place = thread_index();
  if (place >= op.out.len()) return;
  const Hop& hop = op.hops.hops[op.hops.index_at(place)];
  u64 offset = place - hop.to;
  bool is_real = offset < hop.count;
  op.out[place] = is_real ? op.values[hop.from + offset] : op.fill;
  if (op.mask.data) op.mask[place] = is_real;
}

struct PadEnds {
  Hops nodes;
  Span<const i64> from;
  Span<i64> to;
};

struct PadEdges {
  Hops edges;
  PadEnds sources;
  PadEnds targets;
};

KERNEL pad_edges(const __grid_constant__ PadEdges op) {
  u64 place = thread_index();
  if (place >= op.sources.to.len()) return;
  u32 index = op.edges.index_at(place);
  const Hop& hop = op.edges.hops[index];
  u64 offset = place - hop.to;
  if (offset < hop.count) {
    u64 source = op.sources.from[hop.from + offset];
    u64 target = op.targets.from[hop.from + offset];
    op.sources.to[place] = op.sources.nodes.place(source);
    op.targets.to[place] = op.targets.nodes.place(target);
  } else {
    u64 turn = offset - hop.count;
    u64 turns = hop.size - hop.count;
    op.sources.to[place] = op.sources.nodes.spare(index, turn, turns);
    op.targets.to[place] = op.targets.nodes.spare(index, turn, turns);
  }
}
