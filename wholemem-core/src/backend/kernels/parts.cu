// Divides bags into parts, and lists each bag's parts again; see parts.rs.
struct LabelParts {
  Ids ids;
  Table table;
  Bounds bounds;
  Span<const u64> islands;
  Span<u64> keys;
};

KERNEL label_parts(const __grid_constant__ LabelParts op) {
  u64 i = thread_index();
  if (i >= op.keys.len()) return;
  u64 id = op.ids[i];
  u32 bag = id < op.table.rows ? op.bounds.find(i) : NO_INDEX;
  u64 key = NO_KEY;
  if (bag != NO_INDEX) key = op.islands[op.table.place(id).owner] * op.bounds.count + bag;
  op.keys[i] = key;
}

struct ListParts {
  Span<const u64> keys;
  Span<const u32> starts;
  u64 base;
  u64 stride;
  u64 islands;
  Span<u64> addresses;
  Span<u32> counts;
};

KERNEL list_parts(ListParts op) {
  u64 part = thread_index();
  if (part >= op.keys.len()) return;
  u64 island = op.keys[part] / op.counts.len();
  u64 bag = op.keys[part] % op.counts.len();
  op.addresses[bag * op.islands + island] = op.base + part * op.stride;
  atomicAdd(&op.counts[bag], op.starts[part + 1] - op.starts[part]);
}
