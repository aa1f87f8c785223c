// Numbers the drawn nodes in the order of their first appearance; see graph/relabel.rs.
constexpr u32 EMPTY_LINK = NO_INDEX - 1;
constexpr u32 NUMBERED = 1u << 31;

struct Tally {
  u32 nodes;
  u32 edges;
};

struct KnownNodes {
  PerBatch<u64> nodes;
  Span<const u32> counts;
  u64 most;
};

struct Relabel {
  KnownNodes known;
  PerBatch<Slot> slots;
  PerBatch<u64> nodes;
  PerBatch<u32> table;
  PerBatch<u32> links;
  PerBatch<Tally> tallies;
  Span<u32> node_counts;
  Span<u32> edge_counts;
  u64 stretch;
  u64 direct;
  u64 tree_bits;

  __device__ u64 node(u32 item) const {
    return item < known.most ? known.nodes.own()[item] : slots.own()[item - known.most].source;
  }
  __device__ u32* slot_links() const { return links.own() + known.most; }
};

// Leaves each node's first item in the table. Every later item gets a link to an earlier one.
KERNEL link_repeats(Relabel op) {
  u32 item = thread_index();
  if (item >= op.links.len) return;
  bool is_known = item < op.known.most;
  if (is_known && item >= op.known.counts[blockIdx.y]) return;
  u64 node = op.node(item);
  u32* links = op.links.own();
  if (is_known) op.nodes.own()[item] = node;
  if (node == NO_KEY) {
    links[item] = EMPTY_LINK;
    return;
  }

  u32* table = op.table.own();
  u32 other;
  if (op.direct) {
    other = atomicMin(&table[node >> op.tree_bits], item);
  } else {
    u64 place = __umul64hi(mix(node), op.table.len);
    while (true) {
      other = atomicCAS(&table[place], NO_INDEX, item);
      if (other == NO_INDEX || op.node(other) == node) break;
      place = place + 1 < op.table.len ? place + 1 : 0;
    }
    if (other != NO_INDEX && other > item) other = atomicMin(&table[place], item);
  }
  // An item loses its place only once, so no two threads write one link.
  if (other != NO_INDEX) links[max(item, other)] = min(item, other);
}

// A block for each stretch of slots, here and below.
KERNEL tally_stretches(Relabel op) {
  u64 begin = blockIdx.x * op.stretch;
  u64 end = min(begin + op.stretch, op.slots.len);
  u64 counts = 0;
  for (u64 slot = begin + threadIdx.x; slot < end; slot += THREADS) {
    u32 link = op.slot_links()[slot];
    counts += (u64)(link != EMPTY_LINK) << 32 | (link == NO_INDEX);
  }
  u64 total;
  block_prefix(counts, total);
  if (threadIdx.x == 0) op.tallies.own()[blockIdx.x] = {(u32)total, (u32)(total >> 32)};
}

// The sum over the stretches before this block's.
__device__ Tally tally_before(const Tally* tallies) {
  u64 counts = 0;
  for (u32 other = threadIdx.x; other < blockIdx.x; other += THREADS) {
    counts += (u64)tallies[other].edges << 32 | tallies[other].nodes;
  }
  u64 total;
  block_prefix(counts, total);
  return {(u32)total, (u32)(total >> 32)};
}

KERNEL number_nodes(Relabel op) {
  Tally own = op.tallies.own()[blockIdx.x];
  bool is_last = blockIdx.x == gridDim.x - 1;
  if (own.nodes == 0 && !is_last) return;
  Tally before = tally_before(op.tallies.own());
  u32 next = op.known.counts[blockIdx.y] + before.nodes;
  if (is_last && threadIdx.x == 0) {
    op.node_counts[blockIdx.y] = next + own.nodes;
    op.edge_counts[blockIdx.y] = before.edges + own.edges;
  }

  u64 begin = blockIdx.x * op.stretch;
  u64 end = min(begin + op.stretch, op.slots.len);
  for (u64 first = begin; first < end; first += THREADS) {
    u64 slot = first + threadIdx.x;
    bool is_new = slot < end && op.slot_links()[slot] == NO_INDEX;
    u64 node = is_new ? op.slots.own()[slot].source : 0;
    u32 total;
    u32 number = next + block_prefix(is_new, total);
    if (is_new) {
      op.slot_links()[slot] = NUMBERED | number;
      op.nodes.own()[number] = node;
    }
    next += total;
  }
}

struct EmitEdges {
  Span<const Slot> slots;
  Span<const u32> links;
  Span<const Tally> tallies;
  Span<const u32> request_targets;
  Span<i64> sources;
  Span<i64> targets;
  Span<i64> edge_ids;
  u64 stretch;
  u64 width;
};

KERNEL emit_edges(EmitEdges op) {
  if (op.tallies[blockIdx.x].edges == 0) return;
  u32 next = tally_before(op.tallies.data).edges;
  u32 known = op.links.len() - op.slots.len();
  u64 begin = blockIdx.x * op.stretch;
  u64 end = min(begin + op.stretch, op.slots.len());
  for (u64 first = begin; first < end; first += THREADS) {
    u32 slot = first + threadIdx.x;
    u32 item = known + slot;
    u32 link = slot < end ? op.links[item] : EMPTY_LINK;
    bool is_edge = link != EMPTY_LINK;
    u64 edge_id = is_edge ? op.slots[slot].edge_id : 0;
    while (link < NUMBERED) {
      item = link;
      link = op.links[item];
    }
    u32 total;
    u32 edge = next + block_prefix(is_edge, total);
    if (is_edge) {
      op.sources[edge] = link == NO_INDEX ? item : link - NUMBERED;
      if (op.targets.data) op.targets[edge] = op.request_targets[slot / (u32)op.width];
      if (op.edge_ids.data) op.edge_ids[edge] = edge_id;
    }
    next += total;
  }
}

struct EmitNodes {
  Span<const u64> nodes;
  Span<i64> ids;
  Span<i64> trees;
  u64 tree_bits;
  u64 first_tree;
};

KERNEL emit_nodes(EmitNodes op) {
  u64 i = thread_index();
  if (i >= op.nodes.len()) return;
  u64 node = op.nodes[i];
  op.ids[i] = node >> op.tree_bits;
  if (op.trees.data) op.trees[i] = (node & ((1ull << op.tree_bits) - 1)) - op.first_tree;
}
