// Joins the ids and bags of several named tables; see join_ids.rs.
constexpr i64 MARK = 1ll << 62;
constexpr u32 VALUE_BITS = 44;
constexpr i64 MAX_MARKED = (1ll << (VALUE_BITS - 1)) - 1;

struct Feature {
  u64 section;
  u64 first_row;
  u64 rows;
  Ids ids;
  Ids offsets;
  i64 origin;
  u64 size;
  u64 bags;
  u64 first_id;
  u64 first_bag;

  __device__ i64 mark(i64 value) const {
    return MARK | section << VALUE_BITS | (max(-MAX_MARKED, min(value, MAX_MARKED)) + MAX_MARKED);
  }

  // Where `bag` ends among the joined ids.
  __device__ i64 end_of(u64 bag) const {
    if (offsets.len() == 0) return first_id + (bag + 1) * size;
    i64 begin = offsets[bag] - origin;
    i64 end = offsets[bag + 1] - origin;
    i64 len = ids.len();
    if (bag == 0 && begin != 0) return mark(begin);
    if (end < begin || end > len || (bag + 1 == bags && end != len)) return mark(end);
    return first_id + end;
  }
};

struct JoinIds {
  Few<Feature> features;
  Span<i64> ids;
  Span<i64> offsets;
};

// A thread per id, which also takes the bag of its number.
KERNEL join_ids(const __grid_constant__ JoinIds op) {
  const Few<Feature>& features = op.features;
  u64 i = thread_index();
  if (i < op.ids.len()) {
    auto has_begun = [&](u64 f) { return features[f].first_id <= i; };
    const Feature& feature = features[partition_point(features.len(), has_begun) - 1];
    i64 id = feature.ids[i - feature.first_id];
    op.ids[i] = (u64)id < feature.rows ? feature.first_row + id : feature.mark(id);
  }
  if (i == 0 && op.offsets.data) op.offsets[0] = 0;
  if (i + 1 < op.offsets.len()) {
    auto has_begun = [&](u64 f) { return features[f].first_bag <= i; };
    const Feature& feature = features[partition_point(features.len(), has_begun) - 1];
    op.offsets[i + 1] = feature.end_of(i - feature.first_bag);
  }
}
