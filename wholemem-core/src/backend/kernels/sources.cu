// The ids and gradients of several tables as one batch; see sources.rs.
struct Source {
  Ids ids;
  u64 first;
  Table table;
  Span<const u64> key_starts;
  u64 rows;
  u64 row_bytes;
  Span<const u32> via;
  Span<const float> factors;
  u64 number;
  Span<u64> faults;
};

__device__ inline const Source& source_of(const Few<Source>& sources, u64 position) {
  auto has_begun = [&](u64 i) { return sources[i].first <= position; };
  return sources[partition_point(sources.len(), has_begun) - 1];
}

struct LocateSources {
  Few<Source> sources;
  Span<u64> keys;
  Span<u64> addresses;
  Span<float> factors;
  Span<u32> bad;
};

KERNEL locate_sources(const __grid_constant__ LocateSources op) {
  u64 position = thread_index();
  if (position >= op.keys.len()) return;
  const Source& source = source_of(op.sources, position);
  u64 i = position - source.first;
  i64 id = source.ids[i];
  u64 key = NO_KEY;
  if ((u64)id < source.table.rows) {
    Place place = source.table.place(id);
    key = source.key_starts[place.owner] + place.local;
  } else if (source.ids.forbids(id) && position < op.bad[0]) {
    atomicMin(op.bad.data, (u32)position);
  }
  op.keys[position] = key;
  bool is_shared = source.via.data;
  if (op.addresses.data) {
    op.addresses[position] = source.rows + (is_shared ? source.via[i] : i) * source.row_bytes;
  }
  if (op.factors.data) op.factors[position] = is_shared ? source.factors[i] : 1;
}
