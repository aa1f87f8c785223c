// One level of the bitmap dedup; see dedup.rs.
struct alignas(8) Word {
  u32 bits;
  u32 before;

  __device__ u32 rank(u32 bit) const { return before + __popc(bits & ((1u << bit) - 1)); }
};

struct Level {
  Span<const u64> keys;
  Span<Word> words;
  Span<const u64> parents;
  Span<u64> found;
  Span<u32> inverse;
  Span<u32> totals;  // by block
  u64 shift;

  __device__ Word& word(u64 i, u64 key) const {
    return words[parents.data ? inverse[i] : key >> shift >> 5];
  }
  __device__ u32 bit(u64 key) const { return key >> shift & 31; }
  // Each block takes one stretch of the words.
  __device__ u64 stretch() const { return (words.len() + gridDim.x - 1) / gridDim.x; }
};

KERNEL mark_keys(Level op) {
  u64 i = thread_index();
  if (i >= op.keys.len()) return;
  u64 key = op.keys[i];
  op.found[i] = NO_KEY;
  if (key == NO_KEY) return;
  u32* bits = &op.word(i, key).bits;
  u32 mask = 1u << op.bit(key);
  // Reading first keeps a hot key from queueing thousands of atomics on one word.
  if (!(*bits & mask)) atomicOr(bits, mask);
}

KERNEL count_marks(Level op) {
  u64 begin = blockIdx.x * op.stretch();
  u64 end = min(begin + op.stretch(), op.words.len());
  u32 count = 0;
  for (u64 w = begin + threadIdx.x; w < end; w += THREADS) count += __popc(op.words[w].bits);
  u32 total;
  block_prefix(count, total);
  if (threadIdx.x == 0) op.totals[blockIdx.x] = total;
}

// Lists the marked prefixes in order, and tells each word how many lie before it.
KERNEL list_marks(Level op) {
  u64 begin = blockIdx.x * op.stretch();
  u64 end = min(begin + op.stretch(), op.words.len());
  u32 count = 0;
  for (u32 block = threadIdx.x; block < blockIdx.x; block += THREADS) count += op.totals[block];
  u32 before;
  block_prefix(count, before);

  u32 total;
  for (u64 first = begin; first < end; first += THREADS, before += total) {
    u64 w = first + threadIdx.x;
    u32 bits = w < end ? op.words[w].bits : 0;
    u32 next = before + block_prefix(__popc(bits), total);
    if (bits == 0) continue;
    op.words[w].before = next;
    u64 prefix = (op.parents.data ? op.parents[w] : w) << 5;
    for (; bits; bits &= bits - 1) op.found[next++] = prefix | (__ffs(bits) - 1);
  }
}

KERNEL rank_keys(Level op) {
  u64 i = thread_index();
  if (i >= op.keys.len()) return;
  u64 key = op.keys[i];
  // Copying the word reads both of its halves in one load.
  op.inverse[i] = key == NO_KEY ? NO_INDEX : Word(op.word(i, key)).rank(op.bit(key));
}
