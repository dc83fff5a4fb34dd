// The host side that every kernel library shares: errors, the device, the launch.
//
// No kernel includes <string>, or a header that does, such as <mutex>: it adds a fifth to the time of a build.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <new>

#include "params.h"

#define DS_OPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace ds_ops {

struct Failure {
  char message[256];
};

[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fail(const char* format, ...) {
  Failure failure;
  va_list values;
  va_start(values, format);
  vsnprintf(failure.message, sizeof failure.message, format, values);
  va_end(values);
  throw failure;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("CUDA error in a ds_ops launch: %s", cudaGetErrorString(status));
}

inline void check_work_count(int64_t count) {
  if (count <= INT_MAX / 2) return;
  fail("a launch takes %d tiles, and this call needs %ld: split the batch", INT_MAX / 2, count);
}

// Fetched at run time, so that nothing links libcuda.
template <typename Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  if (!function) fail("the CUDA driver lacks %s: update the driver", name);
  return reinterpret_cast<Function*>(function);
}

// Remembers the last answer, since every launch asks.
template <cudaDeviceAttr kAttribute>
int device_attribute(int device) {
  thread_local int known_device = -1, value;
  if (device != known_device) check(cudaDeviceGetAttribute(&value, kAttribute, device));
  known_device = device;
  return value;
}

// Restores the thread's context rather than its device number, which would create a context on an unused device.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    static const auto get_device = driver_function<decltype(cuCtxGetDevice)>("cuCtxGetDevice");
    static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static const auto set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    if (CUdevice current; get_device(&current) == CUDA_SUCCESS && current == device) return;
    restore_ = set_context;
    get_context(&previous_);
    check(cudaSetDevice(device));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (restore_) restore_(previous_);
  }

 private:
  decltype(cuCtxSetCurrent)* restore_ = nullptr;
  CUcontext previous_ = nullptr;
};

// A launcher throws this for a call that its caller should make in another way.
struct Declined {};

// The body of ds_ops_launch: no exception may cross the library's C interface.
template <typename Parameters>
const char* run_launcher(void (*launcher)(const Parameters&), const Parameters& p) {
  thread_local Failure last;
  try {
    const DeviceGuard guard(p.device);
    launcher(p);
    return nullptr;
  } catch (Declined) {
    return "";
  } catch (const Failure& failure) {
    last = failure;
    return last.message;
  } catch (const std::bad_alloc&) {
    return "the host has no memory left for a ds_ops launch";
  }
}

constexpr bool kIsHopperOrLater = __CUDA_ARCH_LIST__ >= 900;

#ifdef DS_OPS_SHARED_KB  // of the card that a test has this one stand in for
constexpr int kMostSharedBytes = DS_OPS_SHARED_KB * 1024;
#else
constexpr int kMostSharedBytes = INT_MAX;
#endif

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  bool shares_sm = false;  // with the next kernel, for whose block the SM must keep all its shared memory
  int cluster = 1;
};

// The most dynamic shared memory that a block of the kernel can have.
template <auto kKernel>
int shared_room(int device) {
  static const int fixed = [] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kKernel));
    return attributes.sharedSizeBytes;
  }();
  return std::min(device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(device), kMostSharedBytes) - fixed;
}

// The most blocks, as a power of two, that a cluster of the kernel can have if each fills its SM. A slice of a GPU may
// allow fewer than the whole.
template <auto kKernel>
int largest_cluster(int device, int threads, int wanted) {
  if constexpr (!kIsHopperOrLater) return 1;
  thread_local int known_device = -1, most;
  if (device != known_device) {
    const cudaLaunchConfig_t config{dim3(wanted), dim3(threads), size_t(shared_room<kKernel>(device))};
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, config.dynamicSmemBytes));
    check(cudaOccupancyMaxPotentialClusterSize(&most, kKernel, &config));
    known_device = device;
  }
  while (wanted > std::max(most, 1)) wanted /= 2;
  return wanted;
}

// The blocks that run at once, in clusters of a size, if each fills its SM. Clusters do not span groups of SMs, and
// those groups differ from one card to the next.
template <auto kKernel, int kMostBlocks>
int blocks_in_clusters(int device, int size) {
  thread_local int known_device = -1, blocks[kMostBlocks + 1];
  for (int own = 1; own <= kMostBlocks && device != known_device; ++own) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {unsigned(own), 1, 1};
    const cudaLaunchConfig_t config{dim3(own), dim3(32), size_t(shared_room<kKernel>(device)), nullptr, &attribute, 1};
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, config.dynamicSmemBytes));
    check(cudaOccupancyMaxActiveClusters(&blocks[own], kKernel, &config));
    blocks[own] *= own;
  }
  known_device = device;
  return blocks[size];
}

// From Hopper on, the kernel may start while the one before it ends. It must call ptx::wait_for_earlier_kernels()
// before it writes global memory or relies on what it reads there.
template <auto kKernel, typename Parameters, typename... Arguments>
void launch(const Grid& grid, const Parameters& p, const Arguments&... arguments) {
  check_work_count(grid.blocks);
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t device_bit = p.device < 64 ? uint64_t(1) << p.device : 0;
  if (!(prepared_devices & device_bit)) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_room<kKernel>(p.device)));
    const int carveout = grid.shares_sm ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault;
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout));
    prepared_devices |= device_bit;
  }
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(p.stream);
  config.attrs = attributes;
  config.numAttrs = kIsHopperOrLater ? 1 + (grid.cluster > 1) : 0;
  check(cudaLaunchKernelEx(&config, kKernel, p, arguments...));
}

}  // namespace ds_ops
