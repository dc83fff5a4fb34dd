// How the Hopper projections fetch weights and tokens with TMA: in boxes whose rows are 128 bytes.
#pragma once

#include "layers/codes.cuh"
#include "layers/weight_parts.cuh"
#include "runtime/tensor_map.cuh"

namespace ds_ops {

constexpr int kRowBytes = 128, kChunk = kRowBytes / sizeof(Element), kMmaDepth = 16;
constexpr int kBarrierBytes = 1024;  // before the stages: a multiple of the swizzle's period

// A tile's rows of the weights or of the tokens. TMA is slow to fill in rows that a tensor lacks, so the last tile's
// box starts early, and the rows that it shares with the tile before are dropped.
struct Span {
  int first, shared;

  __device__ Span(int tile, int rows, int all_rows)
      : first(tile * rows), shared(min(max(first + rows - all_rows, 0), first)) {}
  __device__ int box() const { return first - shared; }
};

// Columns and stride count units of 16 bits.
inline CUtensorMap rows_map(const void* data, int rows, int columns, int64_t stride, int box_rows) {
  return encode_tensor_map<2>(data, {cuuint64_t(columns), cuuint64_t(rows)}, {stride * sizeof(Element)},
                              {kChunk, cuuint32_t(box_rows)}, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

// One map for each part. A gated projection has one part, whose scaled weights come second.
inline void map_weights(const ProjectParams& p, int box_rows, CUtensorMap (&maps)[kMostWeightParts]) {
  for (int i = 0; i < p.part_count; ++i) {
    maps[i] = rows_map(p.parts[i].weight, p.parts[i].outputs, columns_of(p.inputs), p.stride, box_rows);
  }
  if (p.gated) maps[1] = rows_map(p.parts[0].scaled_weight, p.outputs, columns_of(p.inputs), p.stride, box_rows);
}

}  // namespace ds_ops
