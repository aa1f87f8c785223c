// Moving keys inside an island; see pull.rs.
struct Outbox {
  Span<const u64> keys;
  u64 first;
  u64 rows;
};

struct PullOwn {
  Span<const Outbox> outboxes;
  u64 low;
  u64 high;
  u64 row_bytes;
  Span<u64> keys;
  Span<u64> addresses;
};

KERNEL pull_own(PullOwn op) {
  u64 place = thread_index();
  if (place >= op.keys.len()) return;
  auto has_begun = [&](u64 member) { return op.outboxes[member].first <= place; };
  const Outbox& outbox = op.outboxes[partition_point(op.outboxes.len(), has_begun) - 1];
  u64 i = place - outbox.first;
  u64 key = outbox.keys[i];
  op.keys[place] = op.low <= key && key < op.high ? key : NO_KEY;
  if (op.addresses.data) op.addresses[place] = outbox.rows + i * op.row_bytes;
}

struct Divide {
  Span<const u64> keys;
  Span<const u64> starts;
  Span<Segment> segments;
};

// A thread per owner.
KERNEL divide(Divide op) {
  u64 owner = thread_index();
  if (owner >= op.segments.len()) return;
  auto bound = [&](u64 rank) {
    return partition_point(op.keys.len(), [&](u64 i) { return op.keys[i] < op.starts[rank]; });
  };
  Segment& segment = op.segments[owner];
  segment.first = bound(owner);
  segment.end = bound(owner + 1);
  segment.slots.data += segment.first;
}
