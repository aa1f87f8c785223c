// Encodes rows, by the same rules as encode.rs. A warp takes each row.
// Compiled for each TO_ENCODING, and what packet.cuh needs, with one lane.
struct EncodeArgs {
  RowMap from;
  RowMap to;
  Span<u64> refused;
  u64 count;
  u32 dim;
  u32 from_bytes;
  u32 to_bytes;
};

constexpr float TOP_CODE = TO_ENCODING == Fp8 ? 448 : TO_ENCODING == Int8 ? 255 : 15;

struct Range {
  float scale;
  float bias;
  bool encodable;
};

__device__ inline float value_at(const EncodeArgs& op, u64 row, u32 column) {
  return row == ZEROS ? 0 : Packet::load<NONE>(row, column, op.from_bytes)[0];
}

__device__ Range find_range(const EncodeArgs& op, u64 row) {
  float least = value_at(op, row, 0);
  float greatest = least;
  bool finite = true;
  for (u32 column = threadIdx.x % WARP; column < op.dim; column += WARP) {
    float value = value_at(op, row, column);
    least = fminf(least, value);
    greatest = fmaxf(greatest, value);
    finite &= isfinite(value);
  }
  for (u32 step = 1; step < WARP; step *= 2) {
    least = fminf(least, __shfl_xor_sync(ALL_LANES, least, step));
    greatest = fmaxf(greatest, __shfl_xor_sync(ALL_LANES, greatest, step));
  }
  // Adding zero makes either zero the positive one.
  float bias = TO_ENCODING == Fp8 ? 0 : least + 0.0f;
  float reach = TO_ENCODING == Fp8 ? fmaxf(-least, greatest) : greatest - least;
  float scale = fabsf(reach) / TOP_CODE;
  return {scale, bias, __all_sync(ALL_LANES, finite) && isfinite(TOP_CODE * scale + bias)};
}

__device__ inline u32 code_of(float value, Range range) {
  if (range.scale == 0) return 0;
  if (TO_ENCODING == Fp8) {
    return convert<F8E4M3>(fminf(fmaxf(value / range.scale, -TOP_CODE), TOP_CODE)).bits;
  }
  return __float2uint_rn(fminf((value - range.bias) / range.scale, TOP_CODE));
}

KERNEL check_encodable(const __grid_constant__ EncodeArgs op) {
  u64 i = thread_index() / WARP;
  if (i >= op.count) return;
  if (!find_range(op, op.from.address(i)).encodable) op.refused[0] = 1;
}

KERNEL encode_rows(const __grid_constant__ EncodeArgs op) {
  for (u64 i = thread_index() / WARP; i < op.count; i += (u64)gridDim.x * WARPS) {
    u64 from = op.from.address(i);
    u64 to = op.to.address(i);
    if (from == SKIP || to <= ZEROS) continue;
    Range range = find_range(op, from);
    auto code = [&](u32 column) {
      return column < op.dim ? code_of(value_at(op, from, column), range) : 0;
    };
    u32 scaling_at = op.to_bytes - sizeof(Scaling<TO_ENCODING>);
    for (u32 byte = threadIdx.x % WARP; byte < scaling_at; byte += WARP) {
      ((U8*)to)[byte] = TO_ENCODING == Int4 ? code(2 * byte) | code(2 * byte + 1) << 4 : code(byte);
    }
    if (threadIdx.x % WARP == 0) {
      float* scaling = (float*)(to + scaling_at);
      scaling[0] = range.scale;
      if (TO_ENCODING != Fp8) scaling[1] = range.bias;
    }
  }
}
