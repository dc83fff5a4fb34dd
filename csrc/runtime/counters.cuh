// Zeroed counters in device memory, through which the blocks of one launch meet.
//
// A kernel leaves its counters at zero, so no launch pays for a memset. Launches that may run at the same time must
// not share them: each stream has its own, and so has each stream of each captured graph, until that graph is freed.
#pragma once

#include <pthread.h>

#include <map>
#include <tuple>

#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kCounters = 4096;

class CounterPool {
 public:
  static unsigned* counters_for(const Params& p) {
    cudaStreamCaptureStatus status;
    unsigned long long capture = 0;
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(p.stream), &status, &capture, &graph));
    const bool capturing = status == cudaStreamCaptureStatusActive;
    const Owner owner{p.device, p.stream, capturing, capturing ? capture : 0};

    CounterPool& pool = instance();
    unsigned* counters = nullptr;
    {
      const Lock lock;
      if (const auto found = pool.owned_.find(owner); found != pool.owned_.end()) return found->second;
      if (const auto spare = pool.spare_.extract(p.device)) counters = spare.mapped();
    }
    if (!counters) counters = allocate();
    if (capturing) give_back_with(graph, owner);
    const Lock lock;
    const auto [entry, is_first] = pool.owned_.emplace(owner, counters);
    if (!is_first) pool.spare_.emplace(p.device, counters);
    return entry->second;
  }

 private:
  using Owner = std::tuple<int, void*, bool, unsigned long long>;  // device, stream, is a capture, the capture's id

  struct Lock {
    Lock() { pthread_mutex_lock(&instance().mutex_); }
    ~Lock() { pthread_mutex_unlock(&instance().mutex_); }
  };

  // Never destroyed: a graph may be freed during exit.
  static CounterPool& instance() {
    static CounterPool* pool = new CounterPool;
    return *pool;
  }

  // The relaxed mode and the private stream make this legal during a capture.
  static unsigned* allocate() {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    unsigned* counters = nullptr;
    cudaStream_t stream = nullptr;
    cudaError_t status = cudaMalloc(&counters, kCounters * sizeof(unsigned));
    if (!status) status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    if (!status) status = cudaMemsetAsync(counters, 0, kCounters * sizeof(unsigned), stream);
    if (!status) status = cudaStreamSynchronize(stream);
    if (stream) cudaStreamDestroy(stream);
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail("the GPU has no memory left for a stream's counters: call torch.cuda.empty_cache()");
    }
    check(status);
    return counters;
  }

  static void give_back_with(cudaGraph_t graph, const Owner& owner) {
    cudaUserObject_t object;
    check(cudaUserObjectCreate(&object, new Owner(owner), give_back, 1, cudaUserObjectNoDestructorSync));
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  }

  static void give_back(void* owner_address) {
    const Owner* owner = static_cast<Owner*>(owner_address);
    CounterPool& pool = instance();
    const Lock lock;
    if (auto entry = pool.owned_.extract(*owner)) pool.spare_.emplace(std::get<0>(*owner), entry.mapped());
    delete owner;
  }

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  std::map<Owner, unsigned*> owned_;
  std::multimap<int, unsigned*> spare_;  // by device
};

}  // namespace ds_ops
