// The element types and their conversions, by the same rules as cast.rs.
// Inline PTX stands in for cuda_fp16.h, which NVRTC lacks without a toolkit.
struct F16 { unsigned short bits; };
struct BF16 { unsigned short bits; };
struct F8E4M3 { unsigned char bits; };
struct Bool { unsigned char bits; };
typedef float F32;
typedef double F64;
typedef signed char I8;
typedef unsigned char U8;
typedef short I16;
typedef int I32;
typedef i64 I64;

// Each type widens without loss to float, double or i64 ...
template <typename T> __device__ inline i64 widen(T x) { return x; }
__device__ inline i64 widen(Bool x) { return x.bits != 0; }
__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }
__device__ inline float widen(BF16 x) { return __uint_as_float((u32)x.bits << 16); }
__device__ inline float widen(F16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// With its bits in the places of a float's, only the exponent's bias is wrong; see float8.rs.
__device__ inline float widen_finite(F8E4M3 x) {
  return __uint_as_float((int)((u32)x.bits << 24) >> 4 & 0x87f00000) * 0x1p120f;
}
__device__ inline float widen(F8E4M3 x) {
  return (x.bits & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000) : widen_finite(x);
}

// ... and is made from any of those three.
template <typename T> struct Narrow {
  template <typename W> static __device__ T from(W x) { return x != x ? 0 : (T)(i64)x; }
};
template <> struct Narrow<float> {
  template <typename W> static __device__ float from(W x) { return (float)x; }
};
template <> struct Narrow<double> {
  template <typename W> static __device__ double from(W x) { return (double)x; }
};
template <> struct Narrow<Bool> {
  template <typename W> static __device__ Bool from(W x) { return {(unsigned char)(x != 0)}; }
};
template <> struct Narrow<F16> {
  template <typename W> static __device__ F16 from(W x) {
    F16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"((float)x));
    return narrow;
  }
};
template <> struct Narrow<BF16> {
  template <typename W> static __device__ BF16 from(W x) {
    u32 bits = __float_as_uint((float)x);
    u32 quiet_nan = bits >> 16 | 0x40;
    u32 nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return {(unsigned short)(x != x ? quiet_nan : nearest_even)};
  }
};
template <> struct Narrow<F8E4M3> {
  template <typename W> static __device__ F8E4M3 from(W x) {
    u32 sign = __float_as_uint((float)x) >> 24 & 0x80;
    u32 bits = __float_as_uint((float)x) & 0x7fffffff;
    float magnitude = __uint_as_float(bits);
    u32 subnormal = __float_as_uint(magnitude + 0x1p14f) - __float_as_uint(0x1p14f);
    u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return {(unsigned char)(sign | min(magnitude < 0x1p-6f ? subnormal : normal, 0x7fu))};
  }
};

template <typename To, typename From>
__device__ inline To convert(From x) { return Narrow<To>::from(widen(x)); }

// The elements that one thread moves with one instruction.
template <typename T, u32 N>
struct alignas(sizeof(T) * N) Vector { T lane[N]; };

// The built-in type of each size, which the load and store intrinsics take.
template <u32 BYTES> struct Bits;
template <> struct Bits<1> { typedef unsigned char type; };
template <> struct Bits<2> { typedef unsigned short type; };
template <> struct Bits<4> { typedef u32 type; };
template <> struct Bits<8> { typedef uint2 type; };
template <> struct Bits<16> { typedef uint4 type; };

template <typename To, typename From>
__device__ inline To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
