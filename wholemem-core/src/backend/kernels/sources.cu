// The ids and gradients of several tables as one batch; see sources.rs.
// The pairs of words among a table's faults.
enum FaultPair { ID_OF_READ, OFFSET, ID_OF_WRITE, PUBLISHED, FAULT_PAIRS };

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

struct LocateSources {
  Few<Source> sources;
  Span<u64> keys;
  Span<u64> addresses;
  Span<float> factors;
};

KERNEL locate_sources(const __grid_constant__ LocateSources op) {
  u64 position = thread_index();
  if (position >= op.keys.len()) return;
  auto has_begun = [&](u64 i) { return op.sources[i].first <= position; };
  const Source& source = op.sources[partition_point(op.sources.len(), has_begun) - 1];
  u64 i = position - source.first;
  i64 id = source.ids[i];
  u64 key = NO_KEY;
  if ((u64)id < source.table.rows) {
    Place place = source.table.place(id);
    key = source.key_starts[place.owner] + place.local;
  } else if (source.ids.forbids(id) && source.faults.data) {
    report_fault(source.faults.data + 2 * ID_OF_WRITE, id, i);
  }
  op.keys[position] = key;
  bool is_shared = source.via.data;
  if (op.addresses.data) {
    op.addresses[position] = source.rows + (is_shared ? source.via[i] : i) * source.row_bytes;
  }
  if (op.factors.data) op.factors[position] = is_shared ? source.factors[i] : 1;
}
