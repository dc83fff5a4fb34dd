// On an FP8 cache, the three other warps of the Hopper prefill's producer group turn each tile of codes into the
// model's dtype, before the consumers get it.
//
// They work in place. A row of 128 codes lands in one panel, and becomes the same row of that panel and of the next.
#pragma once

#include "attention/fp8.cuh"
#include "attention/hopper_plan.cuh"
#include "ptx/tma.cuh"

namespace ds_ops {

// A warp takes eight rows at a time, with eight lanes to a row. Half a warp has rows that lie in different banks.
__device__ inline void expand_tile(Panels<kKeys>& tile, int own_warp, ptx::Mbarrier& full) {
  const int chunk = lane() % 8, own_row = lane() / 8 % 2 * 4 + lane() / 16;
#pragma unroll 1
  for (int first = own_warp * 8; first < kKeys; first += kExpanders * 8) {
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
        const auto [low, high] = codes[i / 2][i % 2];
        reinterpret_cast<uint4*>(tile.panels[landed + i / 2][first + row])[chunk ^ row] = {
            elements_of_codes(low, 0), elements_of_codes(low, 1), elements_of_codes(high, 0),
            elements_of_codes(high, 1)};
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
  for (bool owes_values = false;; owes_values = true, k_at.advance(kStages)) {
    shared.k_coded[k_at.stage].wait(k_at.lap);
    const bool stops = shared.steps[k_at.stage].flags & Step::kStop;
    if (!stops) expand_tile(shared.k[k_at.stage], own_warp, shared.k_ring.full[k_at.stage]);
    if (stops && lane() == 0) shared.k_ring.full[k_at.stage].arrive();
    if (owes_values) {
      shared.v_coded[v_at.stage].wait(v_at.lap);
      expand_tile(shared.v[v_at.stage], own_warp, shared.v_ring.full[v_at.stage]);
      v_at.advance(kStages);
    }
    if (stops) return;
  }
}

}  // namespace ds_ops
