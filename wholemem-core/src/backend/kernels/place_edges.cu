// A counting sort of edges by target; see graph/place_edges.rs.
constexpr u32 SURVEY_RUN = 16;

struct EdgeWindow {
  Span<const i64> sources;
  Span<const i64> targets;
  Span<const u64> ids;
  Span<const double> weights;
  Span<const i64> times;
  u64 first_id;
};

struct Findings {
  u64 source_nodes;
  u64 target_nodes;
  u64 checksum;
  u64 first_bad;
};

struct Survey {
  EdgeWindow edges;
  u64 source_limit;
  u64 target_limit;
  Span<Findings> findings;
};

KERNEL survey_edges(Survey op) {
  const EdgeWindow& edges = op.edges;
  Findings* findings = op.findings.data;
  u64 source_nodes = 0;
  u64 target_nodes = 0;
  u64 checksum = 0;
  for (u32 round = 0; round < SURVEY_RUN; round++) {
    u64 i = ((u64)blockIdx.x * SURVEY_RUN + round) * THREADS + threadIdx.x;
    if (i >= edges.sources.len()) break;
    u64 source = edges.sources[i];
    u64 target = edges.targets.data ? edges.targets[i] : 0;
    double weight = edges.weights.data ? edges.weights[i] : 0;
    u64 time = edges.times.data ? edges.times[i] : 0;
    bool bad_weight = !(weight >= 0) || isinf(weight);
    if (source >= op.source_limit || target >= op.target_limit || bad_weight) {
      atomicMin(&findings->first_bad, i);
      continue;
    }
    source_nodes = max(source_nodes, source + 1);
    target_nodes = max(target_nodes, target + 1);
    u64 ends = derive(derive(edges.first_id + i, source), target);
    checksum += derive(derive(ends, __double_as_longlong(weight)), time);
  }
  source_nodes = BlockTeam().greatest(source_nodes);
  target_nodes = BlockTeam().greatest(target_nodes);
  u64 total;
  block_prefix(checksum, total);
  if (threadIdx.x == 0) {
    atomicMax(&findings->source_nodes, source_nodes);
    atomicMax(&findings->target_nodes, target_nodes);
    atomicAdd(&findings->checksum, total);
  }
}

struct OwnLists {
  u64 first_node;
  u64 first_edge;
  u64 edges;
  Span<u64> offsets;
  Span<u32> entries;
  Span<u64> weights;
  Span<i64> times;
  EntryFormat format;

  __device__ u64 begin(u64 list) const { return offsets[list] - first_edge; }
  __device__ u64 len(u64 list) const {
    return (list + 1 < offsets.len() ? begin(list + 1) : edges) - begin(list);
  }
};

struct CountEdges {
  Span<const i64> targets;
  Span<u64> degrees;
  u64 first_node;
};

KERNEL count_edges(CountEdges op) {
  u64 i = thread_index();
  if (i >= op.targets.len()) return;
  u64 list = op.targets[i] - op.first_node;
  if (list < op.degrees.len()) atomicAdd(&op.degrees[list], 1ull);
}

struct PlaceEdges {
  EdgeWindow edges;
  Span<const i64> node_times;
  OwnLists lists;
};

KERNEL place_edges(PlaceEdges op) {
  const EdgeWindow& edges = op.edges;
  const OwnLists& lists = op.lists;
  u64 i = thread_index();
  if (i >= edges.sources.len()) return;
  u64 id = edges.ids.data ? edges.ids[i] : edges.first_id + i;
  u64 position = id;
  if (edges.targets.data) {
    u64 list = edges.targets[i] - lists.first_node;
    if (list >= lists.offsets.len()) return;
    position = atomicAdd(&lists.offsets[list], ~0ull) - 1;
  }
  u64 index = position - lists.first_edge;
  if (index >= lists.edges) return;
  u64 source = edges.sources[i];
  lists.format.write(lists.entries.data, index, {source, id});
  if (edges.weights.data) lists.weights[index] = __double_as_longlong(fabs(edges.weights[i]));
  if (edges.times.data) lists.times[index] = edges.times[i];
  if (source < op.node_times.len()) lists.times[index] = op.node_times[source];
}
