// Shares a projection's parts out among blocks, so that each block reads one of them.
#pragma once

#include "layer_params.h"
#include "runtime/launch.cuh"
#include "runtime/variant.cuh"

namespace ds_ops {

// A block's part, and its place among the blocks that have the same.
struct OwnPart {
  WeightPart part;
  int number, index, blocks;
};

class PartBlocks {
 public:
  // blocks_of(a part's outputs)
  template <typename Count>
  PartBlocks(const ProjectParams& p, Count blocks_of) {
    for (int i = 0; i < kMostWeightParts; ++i) {
      first_[i + 1] = first_[i] + (i < p.part_count ? blocks_of(p.parts[i].outputs) : 0);
    }
  }

  __host__ __device__ int total() const { return first_[kMostWeightParts]; }

  __device__ OwnPart find(const ProjectParams& p, int block) const {
    int number = 0;
#pragma unroll
    for (int i = 1; i < kMostWeightParts; ++i) number += block >= first_[i];
    return {p.parts[number], number, block - first_[number], first_[number + 1] - first_[number]};
  }

 private:
  int first_[kMostWeightParts + 1] = {};
};

// The shared memory that leaves half of the SM to the next kernel's block, for a kernel that could have `whole`.
//
// When a block that left no room ends, two blocks of the next kernel could take its place. Half of the SMs would then
// read all the weights, and later kernels would inherit the pairs. In a layer, what follows such a block is the output
// projection of attention or of the MLP. So those take just over half of an SM, and the others just under.
inline int half_room(const ProjectParams& p, int whole) {
  constexpr int kUnit = 128;  // the bytes by which an SM hands out shared memory
  const int half = whole - device_attribute<cudaDevAttrMaxSharedMemoryPerMultiprocessor>(p.device) / 2;
  return half + (p.is_output ? kUnit : -kUnit);
}

// The kernels read 16 bytes at a time.
inline void decline_unless_aligned(const ProjectParams& p) {
  uintptr_t offsets = (p.inputs | p.stride | (p.transposed ? p.outputs : 0)) * sizeof(Element);
  for (const void* data : {p.x, p.norm.weight, p.norm.bias}) offsets |= reinterpret_cast<uintptr_t>(data);
  for (const WeightPart& part : p.parts) {
    offsets |= reinterpret_cast<uintptr_t>(part.weight) | reinterpret_cast<uintptr_t>(part.scaled_weight);
  }
  if (offsets % 16) throw Declined();
}

}  // namespace ds_ops
