// Turns seeds into nodes, and nodes into requests; see graph/frontier.rs.
struct PlantSeeds {
  Ids seeds;
  Span<u64> nodes;
  Span<u32> bad;
  u64 limit;
  u64 tree_bits;
  u64 first_tree;
  u64 disjoint;
};

KERNEL plant_seeds(PlantSeeds op) {
  u64 i = thread_index();
  if (i >= op.seeds.len()) return;
  u64 node = op.seeds[i];
  if (node >= op.limit) {
    atomicMin(op.bad.data, (u32)i);
    node = 0;
  }
  op.nodes[i] = node << op.tree_bits | (op.first_tree + i * op.disjoint);
}

struct ListRequests {
  PerBatch<u64> nodes;
  Span<const u32> begins;
  Span<const u32> ends;
  PerBatch<u64> piece_ends;
  PerBatch<u64> keys;
  PerBatch<u32> targets;
  u64 piece_bits;
};

KERNEL list_requests(ListRequests op) {
  u64 i = thread_index();
  if (i >= op.keys.len) return;
  u64 member = i;
  u64 piece = 0;
  if (op.piece_ends.values.data) {
    const u64* ends = op.piece_ends.own();
    member = partition_point(op.piece_ends.len, [&](u64 other) { return ends[other] <= i; });
    piece = member > 0 ? i - ends[member - 1] : i;
  }
  u64 target = (op.begins.data ? op.begins[blockIdx.y] : 0) + member;
  bool exists = target < op.ends[blockIdx.y];
  op.keys.own()[i] = exists ? op.nodes.own()[target] << op.piece_bits | piece : NO_KEY;
  op.targets.own()[i] = target;
}

struct ListRemote {
  Lists lists;
  KeyFormat format;
  Span<const u64> keys;
  Span<u64> remote;
};

KERNEL list_remote(ListRemote op) {
  u64 i = thread_index();
  if (i >= op.keys.len()) return;
  u64 key = op.keys[i];
  bool is_remote = key != NO_KEY && !op.lists.shard_of(op.format.node(key)).offsets.data;
  op.remote[i] = is_remote ? key : NO_KEY;
}
