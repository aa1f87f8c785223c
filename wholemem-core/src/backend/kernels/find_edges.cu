// See graph/find_edges.rs.
struct Wanted {
  u64 set;
  u64 target;
  u64 begin;
  u64 end;
};

struct FindEdges {
  Lists lists;
  Span<const Wanted> wanted;
  Span<const u64> sources;
  Span<u64> found;
  Span<u64> count;
};

// The launch's rows of blocks share each list.
KERNEL find_edges(FindEdges op) {
  auto len_of = [&](u64 item) { return op.lists.list(op.wanted[item].target).len; };
  in_teams(op.wanted.len(), len_of, [&](u64 item, auto team) {
    Wanted wanted = op.wanted[item];
    List list = op.lists.list(wanted.target);
    const u64* sources = op.sources.data + wanted.begin;
    u64 len = wanted.end - wanted.begin;
    u64 first = blockIdx.y * team.SIZE + team.member();
    for (u64 i = first; i < list.len; i += gridDim.y * team.SIZE) {
      u64 source = list.source(i);
      u64 place = partition_point(len, [&](u64 other) { return sources[other] < source; });
      if (place == len || sources[place] != source) continue;
      u64 index = atomicAdd(op.count.data, 1ull);
      u64 name = (wanted.set << POSITION_BITS) + list.first_edge + i;
      if (index < op.found.len()) op.found[index] = name;
    }
  });
}
