// What the loaders and the math warps of the decode kernel agree on: tile sizes and shared memory.
#pragma once

#include "attention/slices.cuh"
#include "attention/tile.cuh"
#include "latent_params.h"
#include "runtime/pipeline.cuh"

namespace ds_ops {

constexpr int kRows = DS_OPS_ROWS;
constexpr int kTeams = DS_OPS_TEAMS ? 4 : 1;  // of a block
constexpr int kRoleWarps = 4 / kTeams;        // of a team's math warps, and again of its loaders
constexpr int kRoleThreads = kRoleWarps * kWarp, kTeamThreads = 2 * kRoleThreads, kThreads = kTeams * kTeamThreads;

using RotaryTile = TileOf<Element, kRotarySize>;
using ValueTile = std::conditional_t<kLatent, RotaryTile, CacheTile>;

// 8 KB a warp at the usual head sizes. The warps of a wide head's slices all take the same keys.
constexpr int kKeys = kRoleWarps / kSlices * (kHeadSize <= 64 || kFp8Cache || kLatent ? 32 : 16);
constexpr int kMostStages = 3;  // more in flight only lengthens the queues; small devices get fewer
constexpr int kStageBytes = kKeys * (CacheTile::kRowBytes + ValueTile::kRowBytes);
constexpr int kMostTokens = kTree ? 64 : 16;  // MAX_TREE_TOKENS and MAX_DECODE_TOKENS in ds_ops

// Any further length costs each of its segments a load that waits for the tiles in flight. Large batches come on pages,
// or go to teams. More of a ragged batch's entries would cost the smallest Ampere parts a stage.
constexpr int kRememberedLengths =
    (kPaged || kTeams > 1) && !kTree && kHeadSize <= 128 ? (kRagged && kTeams == 1 ? 2 : 4) * kThreads : kThreads;
constexpr int kRememberedPages = kPaged ? 4 * kRoleThreads : 1;

// Queries and new tokens are shared out so that each row stays within a warp, with eight channels to a lane, or for a
// wide head twice eight.
constexpr int kRowLanes = kChunks <= 8 ? 8 : kChunks <= 16 ? 16 : 32;
constexpr int kLaneChunks = ceil_div(kChunks, kRowLanes);
constexpr int kRowsAtOnce = kRoleThreads / kRowLanes;

// What a segment needs beside its keys and values.
struct alignas(128) Header {
  char q[(kRows + kFp8Cache * kRowsAtOnce) * kRowBytes + kLatent * kRows * RotaryTile::kRowBytes];
  float inv_freq[kHeadSize / 2];
  int64_t positions[kMostTokens];

  // New keys and values wait here to be rounded for an FP8 cache, in whose tiles they have no room.
  __device__ Tile unrounded() { return Tile{q}.from_row(kRows); }
  __device__ RotaryTile rotary_q() { return {q + kRows * kRowBytes}; }
};

// A block's copy of what the schedule follows from.
union alignas(16) Sequences {
  int lengths[kRememberedLengths];
  Partition::Entry steps[kRagged ? kRememberedLengths : 1];
};

// A team's. Its stages of K and V follow it.
struct alignas(128) Shared {
  Header headers[2];
  Ring<2> header_ring;
  Ring<kMostStages> tile_ring;
  float2 totals[kRoleWarps * 16];  // at a segment's end: the reference and the sum of each warp's rows
  bool merges[2];                  // whether this team merges the item of its last segment, and that of its first
  int new_pages[2][kPaged ? kMostTokens : 1];  // with each header, those of its new tokens
  float cache_scales[2][2];                    // and those of its keys and values
  int pages[kRememberedPages];                 // the loaders' stretch of one sequence's block table
  std::conditional_t<(kSlices > 1), PartialScores<kKeys>, char> partial_scores;

  __device__ CacheTile k(int stage) { return {reinterpret_cast<char*>(this + 1) + stage * kStageBytes}; }
  __device__ ValueTile v(int stage) { return {k(stage).from_row(kKeys).start}; }
};

constexpr int kSequencesBytes = ceil_div(sizeof(Sequences), alignof(Shared)) * alignof(Shared);

// Where a team's memory starts, and for kTeams where the block's ends.
__host__ __device__ constexpr int bytes_before(int team, int stages) {
  return kSequencesBytes + team * (sizeof(Shared) + stages * kStageBytes);
}

static_assert(bytes_before(kTeams, 1) <= 99 * 1024, "the smallest Ampere parts must have room for one stage");

// All math warps come before all loaders, so that each of an SM's four schedulers has one of either.
__device__ inline int team_in_block() { return kTeams > 1 ? threadIdx.x / kWarp % kTeams : 0; }
__device__ inline int own_team() { return team_in_block() * gridDim.x + blockIdx.x; }
__device__ inline unsigned team_member() {
  return kTeams > 1 ? threadIdx.x / (kThreads / 2) * kWarp + lane() : threadIdx.x;
}

__device__ inline int team_barrier() { return kTeams > 1 ? 1 + team_in_block() : 0; }
__device__ inline void meet_team() { ptx::sync(team_barrier(), kTeamThreads); }

__device__ inline void meet_role(bool is_loader) {
  if constexpr (kRoleWarps == 1) return __syncwarp();
  ptx::sync(1 + is_loader, kRoleThreads);
}

__device__ inline int own_row() { return threadIdx.x % kRoleThreads / kRowLanes; }
__device__ inline int own_chunk() { return threadIdx.x % kRowLanes; }

// Of the new keys and values, which take turns, the one in the unrounded row own_row(). They are counted from the end,
// so that they fall to other warps than the first queries do.
__device__ inline int own_new_vector() { return kRowsAtOnce - 1 - own_row(); }

}  // namespace ds_ops
