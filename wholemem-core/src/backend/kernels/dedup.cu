// One level of the bitmap dedup; see dedup.rs.
struct alignas(8) Word {
  u32 bits, before;
  __device__ u32 rank(u32 bit) const { return before + __popc(bits & ((1u << bit) - 1)); }
};

struct Level {
  Span<const u64> keys;
  Span<Word> words;
  Span<const u64> parents;
  Span<u64> found;
  Span<u32> inverse;
  Span<u32> totals;
  u64 shift;

  __device__ Word& word(u64 i, u64 key) const { return words[parents.at ? inverse[i] : key >> shift >> 5]; }
  __device__ u32 bit(u64 key) const { return key >> shift & 31; }
  // Each block takes one stretch of the words.
  __device__ u64 stretch() const { return (words.len + gridDim.x - 1) / gridDim.x; }
};

KERNEL mark_keys(Level op) {
  u64 i = thread_index(), key = i < op.keys.len ? op.keys[i] : NO_KEY;
  if (key == NO_KEY) return;
  u32 *bits = &op.word(i, key).bits, mask = 1u << op.bit(key);
  // Reading first keeps a hot key from queueing thousands of atomics on one word.
  if (!(*bits & mask)) atomicOr(bits, mask);
}

KERNEL count_marks(Level op) {
  u64 begin = blockIdx.x * op.stretch(), end = min(begin + op.stretch(), op.words.len);
  u32 count = 0, total;
  for (u64 w = begin + threadIdx.x; w < end; w += THREADS) count += __popc(op.words[w].bits);
  block_prefix(count, total);
  if (threadIdx.x == 0) op.totals[blockIdx.x] = total;
}

KERNEL list_marks(Level op) {
  u64 begin = blockIdx.x * op.stretch(), end = min(begin + op.stretch(), op.words.len);
  u32 count = 0, before, total;
  for (u32 block = threadIdx.x; block < blockIdx.x; block += THREADS) count += op.totals[block];
  block_prefix(count, before);
  for (u64 first = begin; first < end; first += THREADS, before += total) {
    u64 w = first + threadIdx.x;
    u32 bits = w < end ? op.words[w].bits : 0, next = before + block_prefix(__popc(bits), total);
    if (bits == 0) continue;
    op.words[w].before = next;
    u64 prefix = (op.parents.at ? op.parents[w] : w) << 5;
    for (; bits; bits &= bits - 1) op.found[next++] = prefix | (__ffs(bits) - 1);
  }
}

KERNEL rank_keys(Level op) {
  u64 i = thread_index();
  if (i >= op.keys.len) return;
  u64 key = op.keys[i];
  op.inverse[i] = key == NO_KEY ? NO_INDEX : Word(op.word(i, key)).rank(op.bit(key));
}
