// Divides the keys of a window among its stages; see labels.rs.
constexpr u64 RUN_BITS = 10;

struct NoteUses {
  Span<const u32> inverse;
  Span<u32> labels;
  u64 batch;
};

// Threads that race on a label all store the same value.
KERNEL note_uses(NoteUses op) {
  u64 i = thread_index();
  u32 index = i < op.inverse.len() ? op.inverse[i] : NO_INDEX;
  if (index == NO_INDEX) return;
  u32 seen = op.labels[index];
  if (seen == NO_INDEX) {
    op.labels[index] = 2 * op.batch + 1;
  } else if (seen / 2 != op.batch) {
    op.labels[index] = seen & ~1u;
  }
}

struct AddLabels {
  Span<u64> keys;
  Span<const u32> inverse;
  Span<const u32> labels;
  u64 stages;
  u64 limit;
};

KERNEL add_labels(AddLabels op) {
  u64 i = thread_index();
  u64 key = i < op.keys.len() ? op.keys[i] : NO_KEY;
  if (key == NO_KEY) return;
  u64 label = op.labels.data ? op.labels[op.inverse[i]] : 2 * ((key >> RUN_BITS) % op.stages);
  op.keys[i] = label * op.limit + key;
}

struct RemoveLabels {
  Span<u64> keys;
  u64 limit;
};

KERNEL remove_labels(RemoveLabels op) {
  u64 i = thread_index();
  if (i < op.keys.len()) op.keys[i] %= op.limit;
}

struct MergeOrder {
  Span<const u64> keys;
  u64 split;
  Span<u32> order;
};

KERNEL merge_order(MergeOrder op) {
  u64 i = thread_index();
  if (i >= op.keys.len()) return;
  bool in_first = i < op.split;
  const u64* other = op.keys.data + (in_first ? op.split : 0);
  u64 other_len = in_first ? op.keys.len() - op.split : op.split;
  u64 below_in_own = in_first ? i : i - op.split;
  u64 key = op.keys[i];
  u64 below_in_other = partition_point(other_len, [&](u64 place) { return other[place] < key; });
  op.order[below_in_own + below_in_other] = i;
}
