// How a list of rows divides into bags; see bags.rs.
struct Bag {
  u32 begin;
  u32 end;
};

struct Bounds {
  Ids offsets;
  u64 origin;
  u64 size;
  u64 count;
  u64 len;
  Span<u64> fault;

  __device__ i64 start(u32 bag) const {
    return offsets.values ? offsets[bag] - origin : bag * size;
  }

  // A bag with a bad offset is empty.
  __device__ Bag of(u32 bag) const {
    i64 begin = start(bag);
    i64 end = start(bag + 1);
    bool bad_begin = (u64)begin > len || (fault.data && bag == 0 && begin != 0);
    if (!bad_begin && begin <= end && (u64)end <= len) return {(u32)begin, (u32)end};
    if (fault.data) report_fault(fault.data, bad_begin ? begin : end, bad_begin ? bag : bag + 1);
    return {0, 0};
  }

  // The bag that holds `position`, or else NO_INDEX.
  __device__ u32 find(u32 position) const {
    // Where bags are alike, this guess is right.
    u32 low = (u64)position * count / len;
    if (low < count && start(low) <= position && position < start(low + 1)) return low;
    low = 0;
    u32 high = count;
    while (low < high) {
      u32 middle = (low + high) / 2;
      if (start(middle + 1) <= position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < count && start(low) <= position ? low : NO_INDEX;
  }
};
