// See graph/finish_lists.rs.
template <typename T>
__device__ void swap_values(T* values, u64 a, u64 b) {
  if (!values) return;
  T value = values[a];
  values[a] = values[b];
  values[b] = value;
}

// Puts the edges at `low` and `high` in order.
__device__ void order_pair(const OwnLists& lists, u64 low, u64 high) {
  Edge first = lists.format.read(lists.entries.data, low, {});
  Edge second = lists.format.read(lists.entries.data, high, {});
  bool reversed = first.id > second.id;
  if (lists.times.data && lists.times[low] != lists.times[high]) {
    reversed = lists.times[low] > lists.times[high];
  }
  if (!reversed) return;
  lists.format.write(lists.entries.data, low, second);
  lists.format.write(lists.entries.data, high, first);
  swap_values(lists.weights.data, low, high);
  swap_values(lists.times.data, low, high);
}

// A bitonic network whose comparators all point one way, so that it takes any length.
KERNEL sort_lists(OwnLists lists) {
  auto len_of = [&](u64 list) { return lists.len(list); };
  in_teams(lists.offsets.len(), len_of, [&](u64 list, auto team) {
    u64 begin = lists.begin(list);
    u64 len = lists.len(list);
    for (u64 merged = 1; merged < len; merged *= 2) {
      for (u64 gap = merged; gap > 0; gap /= 2) {
        for (u64 pair = team.member();; pair += team.SIZE) {
          u64 low = 2 * pair - (pair & (gap - 1));
          if (low >= len) break;
          u64 high = gap == merged ? low ^ (2 * gap - 1) : low + gap;
          if (high < len) order_pair(lists, begin + low, begin + high);
        }
        team.sync();
      }
    }
  });
}

KERNEL sum_weights(OwnLists lists) {
  auto len_of = [&](u64 list) { return lists.len(list); };
  in_teams(lists.offsets.len(), len_of, [&](u64 list, auto team) {
    u64* weights = lists.weights.data + lists.begin(list);
    u64 len = lists.len(list);
    // The bits of floats that are not negative are ordered as the floats are.
    u64 greatest = 0;
    for (u64 i = team.member(); i < len; i += team.SIZE) greatest = max(greatest, weights[i]);
    double unit = __longlong_as_double(team.greatest(greatest));
    double scale = (double)(1ull << (__clzll(len) - 2));

    u64 sum = 0;
    for (u64 first = 0; first < len; first += team.SIZE) {
      u64 i = first + team.member();
      double weight = i < len ? __longlong_as_double(weights[i]) : 0;
      u64 share = weight > 0 ? max((u64)(weight / unit * scale), 1ull) : 0;
      u64 total;
      u64 before = sum + team.prefix(share, total);
      if (i < len) weights[i] = before + share;
      sum += total;
    }
  });
}
