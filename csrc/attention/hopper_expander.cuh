// On an FP8 cache, the three other warps of the Hopper prefill's producer group turn each tile of codes into the
// model's dtype, before the consumers get it. Tiles of new tokens alone arrive in that dtype, and are only handed on.
//
// They work in place. A row of 128 codes lands in one panel, and becomes the same row of that panel and of the next.
#pragma once

#include "attention/fp8.cuh"
#include "attention/hopper_plan.cuh"
#include "ptx/tma.cuh"

namespace ds_ops {

// A warp takes eight rows at a time, with eight lanes to a row. Half a warp has rows that lie in different banks.
__device__ inline void expand_tile(Panels<kKeys>& tile, int own_warp, ptx::Mbarrier& full, bool has_codes) {
  const int chunk = lane() % 8, own_row = lane() / 8 % 2 * 4 + lane() / 16;
#pragma unroll 1
  for (int first = own_warp * 8; first < kKeys && has_codes; first += kExpanders * 8) {
#pragma unroll
    for (int landed = 0; landed < kPanels; landed += 2) {
      uint2 codes[2][2];
#pragma unroll
      for (int i = 0; i < 4 && landed + i / 2 < kPanels; ++i) {
        const int row = own_row + i % 2 * 2, piece = (i / 2 * 8 + chunk) ^ row * 2;
        codes[i / 2][i % 2] = reinterpret_cast<const uint2*>(tile.panels[landed][first + row])[piece];
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 && landed + i / 2 < kPanels; ++i) {
        const int row = own_row + i % 2 * 2;
        reinterpret_cast<uint4*>(tile.panels[landed + i / 2][first + row])[chunk ^ row] =
            elements_of_codes(codes[i / 2][i % 2]);
      }
    }
  }
  ptx::fence_async_proxy();
  __syncwarp();
  if (lane() == 0) full.arrive();
}

// In the producer's order: V follows one step behind K.
__device__ inline void expand_tiles(Shared& shared, int own_warp) {
  Cursor k_at, v_at;
  for (int flags, earlier = Step::kStop;; earlier = flags, k_at.advance(kStages)) {
    shared.k_coded[k_at.stage].wait(k_at.lap);
    flags = shared.steps[k_at.stage].flags;
    expand_tile(shared.k[k_at.stage], own_warp, shared.k_ring.full[k_at.stage],
                !(flags & (Step::kStop | Step::kIsExpanded)));
    if (!(earlier & Step::kStop)) {
      shared.v_coded[v_at.stage].wait(v_at.lap);
      expand_tile(shared.v[v_at.stage], own_warp, shared.v_ring.full[v_at.stage], !(earlier & Step::kIsExpanded));
      v_at.advance(kStages);
    }
    if (flags & Step::kStop) return;
  }
}

}  // namespace ds_ops
