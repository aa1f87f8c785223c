// What the kernels that build a graph share with those that sample it; see graph/lists.rs.

// The same array for each batch of a wave. A launch has a row of blocks for each batch.
template <typename T>
struct PerBatch {
  Span<T> values;
  u64 len;

  __device__ T* own() const { return values.data + blockIdx.y * len; }
};

struct Edge {
  u64 source;
  u64 id;
};

struct EntryFormat {
  u64 source_words;
  u64 id_words;

  __device__ u64 words() const { return source_words + id_words; }

  // `absent` gives the fields that an entry leaves out.
  __device__ Edge read(const u32* entries, u64 index, Edge absent) const {
    if (source_words == 1 && id_words == 1) {
      uint2 pair = ((const uint2*)entries)[index];
      return {pair.x, pair.y};
    }
    const u32* entry = entries + index * words();
    return {read_field(entry, source_words, absent.source),
            read_field(entry + source_words, id_words, absent.id)};
  }

  __device__ void write(u32* entries, u64 index, Edge edge) const {
    u32* entry = entries + index * words();
    for (u64 word = 0; word < source_words; word++) *entry++ = edge.source >> 32 * word;
    for (u64 word = 0; word < id_words; word++) *entry++ = edge.id >> 32 * word;
  }

  __device__ static u64 read_field(const u32* field, u64 words, u64 absent) {
    if (words == 0) return absent;
    return words == 1 ? field[0] : field[0] | (u64)field[1] << 32;
  }
};
