// A gated delta net for prompts, on tensor cores, in four launches. `convolve` and `prepare` take all chunks at once,
// `scan` carries the matrices from each chunk to the next, and `finish` applies the gated norm and keeps the history.
#include <algorithm>

#include "delta/convolve.cuh"
#include "delta/prepare.cuh"
#include "delta/scan.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kFinishersOnSm = 4, kFinishThreads = 128;

__device__ inline void keep_history(const Chunk& chunk) {
  for (int channel = threadIdx.x; channel < kHeadChannels; channel += kFinishThreads) {
    Elements<kTaps> last;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int token = chunk.first + chunk.count - kTaps + tap;  // a run with chunks has more tokens than taps
      last.values[tap] = chunk.head.input(token, channel / kDeltaSize)[channel % kDeltaSize];
    }
    last.store(chunk.head.history(chunk.run.target) + channel * kTaps);
  }
}

__global__ void __launch_bounds__(kFinishThreads, kFinishersOnSm) finish(const __grid_constant__ DeltaParams p) {
  constexpr int kRowsAtOnce = kFinishThreads / kRowLanes, kOwnRows = 4;
  const int channel = threadIdx.x % kRowLanes * 8;
  const auto weight = Elements<8>::at(static_cast<const Element*>(p.norm_weight) + channel);
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  for_own_chunks(p, [&](const Chunk& chunk) {
#pragma unroll 1
    for (int first_row = threadIdx.x / kRowLanes; first_row < kChunkTokens; first_row += kOwnRows * kRowsAtOnce) {
      Elements<8> results[kOwnRows] = {}, gates[kOwnRows] = {};
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        if (const int row = first_row + i * kRowsAtOnce; row < chunk.count) {
          results[i] = Elements<8>::at(chunk.head.out(chunk.first + row) + channel);
          gates[i] = Elements<8>::at(chunk.head.input(chunk.first + row, ValueHead::kZ) + channel);
        }
      }
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        float squares = 0;
#pragma unroll
        for (int j = 0; j < 8; ++j) squares = fmaf(results[i][j], results[i][j], squares);
        const float factor = kQueryScale * rsqrtf(row_sum(squares) * (kQueryScale * kQueryScale / kDeltaSize) + p.eps);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          results[i].values[j] = results[i][j] * factor * weight[j] * quick_silu(gates[i][j]);
        }
        const int row = first_row + i * kRowsAtOnce;
        if (row < chunk.count) results[i].store(chunk.head.out(chunk.first + row) + channel);
      }
    }
    if (chunk.start + chunk.count == chunk.run.count) keep_history(chunk);
  });
}

void launch_chunks(const DeltaParams& p) {
  const int multiprocessors = device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
  const int64_t runs = std::min(p.batch, p.tokens / p.step_tokens);
  const int64_t chunks = (p.tokens / kChunkTokens + runs) * p.value_heads;
  check_work_count(chunks);
  const auto blocks = [&](int64_t items, int on_sm) { return std::min<int64_t>(items, on_sm * multiprocessors); };
  const int stages = std::min<int>(shared_room<scan>(p.device) / sizeof(ScanStage), kMostStages);
  launch<convolve>({blocks(chunks, kConvolversOnSm), kChunkThreads}, p);
  launch<prepare>({blocks(chunks, kPreparersOnSm), kChunkThreads, sizeof(PrepareMemory), /*shares_sm=*/true}, p);
  launch<scan>({blocks(2 * runs * p.value_heads, 1), kChunkThreads + kLoaders, int(stages * sizeof(ScanStage))}, p,
               stages);
  launch<finish>({blocks(chunks, kFinishersOnSm), kFinishThreads}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::DeltaParams* p) {
  return run_launcher(ds_ops::launch_chunks, *p);
}
