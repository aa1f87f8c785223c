// Reads the values of a row whether it is plain or encoded; see encoding.rs and values.rs.
// Compiled for each FROM, FROM_ENCODING and LANES (values per packet).
enum Encoding { Plain, Fp8, Int8, Int4 };

// The bytes at the end of an encoded row.
template <Encoding>
struct alignas(8) Scaling {
  float scale;
  float bias;
};
template <>
struct Scaling<Fp8> {
  float scale;
};

// LANES neighbouring values of a row, as they were loaded. A packet of zero bytes holds zeros.
template <Encoding ENCODING>
struct PacketOf {
  static constexpr u32 CODE_BITS = ENCODING == Int4 ? 4 : 8;
  typedef typename Bits<(LANES * CODE_BITS + 7) / 8>::type Codes;
  typedef typename Bits<sizeof(Scaling<ENCODING>)>::type ScalingBits;
  Codes codes;
  ScalingBits scaling_bits;

  // The packet number `column` of a row.
  template <Keep KEEP>
  static __device__ PacketOf load(u64 row, u32 column, u32 row_bytes) {
    PacketOf packet = {load_row<KEEP>((const Codes*)(row + column * LANES * CODE_BITS / 8)),
                       load_row<KEEP>((const ScalingBits*)(row + row_bytes) - 1)};
    if constexpr (ENCODING == Int4 && LANES == 1) packet.codes >>= column % 2 * 4;
    return packet;
  }

  __device__ float exact(u32 lane) const { return (*this)[lane]; }

  __device__ float operator[](u32 lane) const {
    auto scaling = reinterpret<Scaling<ENCODING>>(scaling_bits);
    u32 word;
    if constexpr (sizeof(Codes) == 8) {
      word = lane < 4 ? codes.x : codes.y;
    } else {
      word = codes;
    }
    u32 code = word >> lane * CODE_BITS % 32 & (1 << CODE_BITS) - 1;
    if constexpr (ENCODING == Fp8) {
      return widen_finite(F8E4M3{(U8)code}) * scaling.scale;
    } else {
      return (float)code * scaling.scale + scaling.bias;
    }
  }
};

template <>
struct PacketOf<Plain> {
  typedef Vector<FROM, LANES> Elements;
  typedef Bits<sizeof(Elements)>::type Loaded;
  Loaded loaded;

  template <Keep KEEP>
  static __device__ PacketOf load(u64 row, u32 column, u32) {
    return {load_row<KEEP>((const Loaded*)row + column)};
  }

  // A value in its own type, and as f32.
  __device__ FROM exact(u32 lane) const { return reinterpret<Elements>(loaded).lane[lane]; }
  __device__ float operator[](u32 lane) const { return convert<float>(exact(lane)); }
};

typedef PacketOf<FROM_ENCODING> Packet;
