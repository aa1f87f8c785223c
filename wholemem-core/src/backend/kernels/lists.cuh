// Finds a node's neighbour list; see graph/lists.rs and graph/choices.rs.
constexpr u32 POSITION_BITS = 40;
constexpr i64 ANY_TIME = 0x7fffffffffffffffll;

struct ListShard {
  u64 first_node;
  u64 first_edge;
  u64 edges;
  Span<const u64> offsets;
  Span<const u32> entries;
  Span<const u64> weights;
  Span<const i64> times;
};

struct List {
  u64 node;
  u64 first_edge;
  u64 len;
  const u32* entries;
  const u64* weights;
  const i64* times;
  EntryFormat format;

  __device__ Edge edge(u64 i) const { return format.read(entries, i, {node, first_edge + i}); }
  // Without a branch, so that several loads can be under way. The entries must hold sources.
  __device__ u64 source(u64 i) const {
    const u32* entry = entries + i * format.words();
    u64 high = entry[format.source_words - 1] * (format.source_words - 1);
    return entry[0] | high << 32;
  }
  __device__ u64 weight_before(u64 i) const { return i > 0 ? weights[i - 1] : 0; }
  __device__ u64 weight(u64 i) const { return weights[i] - weight_before(i); }
};

struct Lists {
  Span<const ListShard> shards;
  EntryFormat format;

  __device__ const ListShard& shard_of(u64 node) const {
    auto before = [&](u64 rank) { return shards[rank + 1].first_node <= node; };
    return shards[partition_point(shards.len() - 1, before)];
  }

  // Empty unless this rank maps it.
  __device__ List list(u64 node) const {
    const ListShard& shard = shard_of(node);
    u64 row = node - shard.first_node;
    if (row >= shard.offsets.len()) return {};
    u64 begin = shard.offsets[row];
    bool is_last = row + 1 == shard.offsets.len();
    u64 end = is_last ? shard.first_edge + shard.edges : shard.offsets[row + 1];
    u64 index = begin - shard.first_edge;
    return {node,
            begin,
            end - begin,
            shard.entries.data + index * format.words(),
            shard.weights.data + index,
            shard.times.data ? shard.times.data + index : nullptr,
            format};
  }
};

struct Tree {
  u64 key;
  i64 time;
  u64 hidden_set;
};

// The edges of a list that one tree may draw.
struct Choices {
  // Without the edges that are too late.
  List list;
  const u64* hidden;
  u64 hidden_len;
  // What the list's first edge would be called in `hidden`.
  u64 hidden_base;

  __device__ u64 len() const { return list.len - hidden_len; }
  __device__ u64 hidden_position(u64 i) const { return hidden[i] - hidden_base; }

  // The position in the list of the choice `index`.
  __device__ u64 position(u64 index) const {
    auto comes_before = [&](u64 i) { return hidden_position(i) - i <= index; };
    return index + partition_point(hidden_len, comes_before);
  }
};

__device__ inline Choices choices_of(List list, const Tree& tree, Span<const u64> hidden) {
  if (tree.time != ANY_TIME && list.times) {
    list.len = partition_point(list.len, [&](u64 i) { return list.times[i] <= tree.time; });
  }
  u64 base = (tree.hidden_set << POSITION_BITS) + list.first_edge;
  u64 begin = partition_point(hidden.len(), [&](u64 i) { return hidden[i] < base; });
  u64 end = partition_point(hidden.len(), [&](u64 i) { return hidden[i] < base + list.len; });
  return {list, hidden.data + begin, end - begin, base};
}
