// Hopper's warpgroup matrix products: d[64 x N] += a[64 x 16] b[16 x N], asynchronous, N a multiple of 16.
#pragma once

#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace ds_ops::ptx {

// An operand in shared memory: panels whose rows are 128 bytes, swizzled as TMA writes them.
class SharedOperand {
 public:
  // `panel_bytes` matters only to a transposed b, whose N runs across the panels.
  __device__ SharedOperand(const void* start, int panel_bytes)
      : low_(shared_address(start) / 16 + (panel_bytes / 16 << 16)) {}

  __device__ uint64_t descriptor(int offset_bytes) const {
    constexpr uint64_t kEightRows = 1024 / 16, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRows << 32 | (low_ + offset_bytes / 16);
  }

 private:
  uint32_t low_;
};

// Comes between any other access to a product's registers and the product.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving work on these registers across the fences and waits above.
template <int N>
__device__ inline void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
__device__ inline void pin(uint32_t (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int kRegisters>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The instruction names every accumulator, so each N needs its own operand list.
// clang-format off
#define DS_OPS_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define DS_OPS_NAMES_32 DS_OPS_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DS_OPS_NAMES_48 DS_OPS_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define DS_OPS_NAMES_64 DS_OPS_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define DS_OPS_NAMES_80 DS_OPS_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define DS_OPS_NAMES_96 DS_OPS_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define DS_OPS_NAMES_112 DS_OPS_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define DS_OPS_NAMES_128 DS_OPS_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define DS_OPS_NAMES_144 DS_OPS_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define DS_OPS_NAMES_160 DS_OPS_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define DS_OPS_NAMES_176 DS_OPS_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define DS_OPS_NAMES_192 DS_OPS_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define DS_OPS_NAMES_208 DS_OPS_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define DS_OPS_NAMES_224 DS_OPS_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define DS_OPS_NAMES_240 DS_OPS_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define DS_OPS_NAMES_256 DS_OPS_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define DS_OPS_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define DS_OPS_VALUES_16 DS_OPS_EIGHT(0)
#define DS_OPS_VALUES_32 DS_OPS_VALUES_16, DS_OPS_EIGHT(8)
#define DS_OPS_VALUES_48 DS_OPS_VALUES_32, DS_OPS_EIGHT(16)
#define DS_OPS_VALUES_64 DS_OPS_VALUES_48, DS_OPS_EIGHT(24)
#define DS_OPS_VALUES_80 DS_OPS_VALUES_64, DS_OPS_EIGHT(32)
#define DS_OPS_VALUES_96 DS_OPS_VALUES_80, DS_OPS_EIGHT(40)
#define DS_OPS_VALUES_112 DS_OPS_VALUES_96, DS_OPS_EIGHT(48)
#define DS_OPS_VALUES_128 DS_OPS_VALUES_112, DS_OPS_EIGHT(56)
#define DS_OPS_VALUES_144 DS_OPS_VALUES_128, DS_OPS_EIGHT(64)
#define DS_OPS_VALUES_160 DS_OPS_VALUES_144, DS_OPS_EIGHT(72)
#define DS_OPS_VALUES_176 DS_OPS_VALUES_160, DS_OPS_EIGHT(80)
#define DS_OPS_VALUES_192 DS_OPS_VALUES_176, DS_OPS_EIGHT(88)
#define DS_OPS_VALUES_208 DS_OPS_VALUES_192, DS_OPS_EIGHT(96)
#define DS_OPS_VALUES_224 DS_OPS_VALUES_208, DS_OPS_EIGHT(104)
#define DS_OPS_VALUES_240 DS_OPS_VALUES_224, DS_OPS_EIGHT(112)
#define DS_OPS_VALUES_256 DS_OPS_VALUES_240, DS_OPS_EIGHT(120)

#define DS_OPS_PRODUCT(n, depth, type, add, operands, transposes, ...)                                    \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " add ", 0;\n"                                         \
               "wgmma.mma_async.sync.aligned.m64n" #n "k" #depth ".f32." type "." type                    \
               " {" DS_OPS_NAMES_##n "}, " operands ", add, 1, 1" transposes "; }"                        \
               : DS_OPS_VALUES_##n : __VA_ARGS__)

#define DS_OPS_TYPED_PRODUCT(n, ...)                                                                      \
  if constexpr (std::is_same_v<T, half>) DS_OPS_PRODUCT(n, 16, "f16", __VA_ARGS__);                       \
  else DS_OPS_PRODUCT(n, 16, "bf16", __VA_ARGS__)

// wgmma(d, a, b, add): a is a descriptor, b is stored as [N x 16], and without `add` d is overwritten. FP8 has a depth
//   of 32, and its sums keep only about 14 bits.
// wgmma_from_registers(d, a, b, add): the same, where a is four registers.
// wgmma_transposed(d, a, b): a is four registers, and b is stored as [16 x N].
#define DS_OPS_WGMMA(n, i0, i1, i2, i3, i4, i5)                                                           \
  template <typename T>                                                                                   \
  __device__ inline void wgmma(float (&d)[n / 2], uint64_t a, uint64_t b, bool add) {                     \
    if constexpr (sizeof(T) == 1)                                                                         \
      DS_OPS_PRODUCT(n, 32, "e4m3", i2, i0 ", " i1, "", "l"(a), "l"(b), "r"(int(add)));                   \
    else DS_OPS_TYPED_PRODUCT(n, i2, i0 ", " i1, ", 0, 0", "l"(a), "l"(b), "r"(int(add)));                \
  }                                                                                                       \
  template <typename T>                                                                                   \
  __device__ inline void wgmma_from_registers(float (&d)[n / 2], const uint32_t* a, uint64_t b, bool add) { \
    DS_OPS_TYPED_PRODUCT(n, i5, "{" i0 ", " i1 ", " i2 ", " i3 "}, " i4, ", 0",                           \
                         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)));              \
  }                                                                                                       \
  template <typename T>                                                                                   \
  __device__ inline void wgmma_transposed(float (&d)[n / 2], const uint32_t* a, uint64_t b) {             \
    DS_OPS_TYPED_PRODUCT(n, "1", "{" i0 ", " i1 ", " i2 ", " i3 "}, " i4, ", 1",                          \
                         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                             \
  }

DS_OPS_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13")
DS_OPS_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21")
DS_OPS_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29")
DS_OPS_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37")
DS_OPS_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45")
DS_OPS_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53")
DS_OPS_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61")
DS_OPS_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69")
DS_OPS_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77")
DS_OPS_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85")
DS_OPS_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93")
DS_OPS_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101")
DS_OPS_WGMMA(208, "%104", "%105", "%106", "%107", "%108", "%109")
DS_OPS_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117")
DS_OPS_WGMMA(240, "%120", "%121", "%122", "%123", "%124", "%125")
DS_OPS_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133")
// clang-format on

}  // namespace ds_ops::ptx
