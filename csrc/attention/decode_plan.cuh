// What the loaders and the math warps of the decode kernel agree on: tile sizes and shared memory.
#pragma once

#include "attention/pipeline.cuh"
#include "attention/tile.cuh"

namespace ds_ops {

#ifndef TUNE_STAGES
#define TUNE_STAGES 3
#endif
#ifndef TUNE_KEYS
#define TUNE_KEYS (kHeadSize <= 64 ? 128 : 64)
#endif
#ifdef TUNE_TRACE
__device__ unsigned long long trace[64][132][16];
__shared__ unsigned long long marks[16];
#define MARK(i) if (threadIdx.x % 128 == 0) { unsigned long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); marks[i] = t; }
#else
#define MARK(i)
#endif
constexpr int kRows = DS_OPS_ROWS;
constexpr int kKeys = TUNE_KEYS;  // 32 KB a stage at the usual head sizes
constexpr int kMostStages = TUNE_STAGES;  // fewer where the device has less shared memory
constexpr int kStageBytes = 2 * kKeys * kRowBytes;
constexpr int kMostTokens = 16;  // MAX_DECODE_TOKENS in ds_ops/ops/kernels.py
constexpr int kRememberedLengths = 1024;

constexpr int kRoleWarps = 4;  // of math warps, and again of loaders
constexpr int kRoleThreads = kRoleWarps * kWarp;
constexpr int kThreads = 2 * kRoleThreads;

// What a segment needs beside its keys and values.
struct alignas(128) Header {
  char q[kRows * kRowBytes];
  float inv_freq[kHeadSize / 2];
  int64_t positions[kMostTokens];
};

// The stages of K and V follow it.
struct alignas(128) Shared {
  Header headers[2];
  Ring<2> header_ring;
  Ring<kMostStages> tile_ring;
  float2 totals[kRoleWarps * 16];  // at a segment's end: the reference and the sum of each warp's rows
  bool merges[2];  // whether this block merges the item of its last segment, and that of its first
  int lengths[kRememberedLengths];

  __device__ Tile k(int stage) { return {reinterpret_cast<char*>(this + 1) + stage * kStageBytes}; }
  __device__ Tile v(int stage) { return k(stage).from_row(kKeys); }
};

// Queries and new tokens are shared out so that each row stays within a warp, with eight channels to a lane.
constexpr int kRowLanes = kChunks <= 8 ? 8 : kChunks <= 16 ? 16 : 32;
constexpr int kRowsAtOnce = kRoleThreads / kRowLanes;

__device__ inline int own_row() { return threadIdx.x % kRoleThreads / kRowLanes; }
__device__ inline int own_chunk() { return threadIdx.x % kRowLanes; }

}  // namespace ds_ops
