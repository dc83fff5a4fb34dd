// A norm by itself, of one tensor or of two, such as Q and K. A block takes one wide row, or many narrow ones.
#include <algorithm>

#include "layers/row.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kMostThreads = 512, kThreadsOfNarrowRows = 128;
constexpr int kHeld = 2;  // the pieces that a thread keeps in registers; a row with more is read again

template <bool kWhole>
class Row {
 public:
  using Piece = RowPiece<kWhole>;

  __device__ Row(const NormalizeParams& p, int threads, int first_blocks)
      : p_(p), job_(p.jobs[blockIdx.x >= first_blocks]), threads_(threads), member_(threadIdx.x % threads) {
    const int block = blockIdx.x - (blockIdx.x >= first_blocks ? first_blocks : 0);
    const unsigned number = block * (blockDim.x / threads) + threadIdx.x / threads, rest = number / job_.heads;
    const int head = number % job_.heads, token = rest % p.tokens, batch = rest / p.tokens;
    x_ = static_cast<const Element*>(job_.x.data) + batch * job_.x.batch + token * job_.x.token + head * job_.x.head;
    out_ = static_cast<Element*>(job_.out) + int64_t(number) * p.width;
    width_ = batch < p.batch ? p.width : 0;
    if (number == 0 && job_.norm.weight) {  // while the kernel before this one runs
      for (int index = 0; start(index) < width_; ++index) ptx::prefetch_to_l2(weight() + start(index));
    }
  }

  __device__ void normalize() {
    __shared__ float of_warps[2][kMostThreads / kWarp];
#pragma unroll
    for (int index = 0; index < kHeld; ++index) {
      if (start(index) < width_) held_[index] = Piece::load(x_, start(index), width_);
    }
    const Norm& norm = job_.norm;
#pragma unroll
    for (int index = 0; index < kHeld; ++index) {  // or the row would wait for it after the sums
      if (norm.weight && start(index) < width_) ptx::prefetch_to_l1(weight() + start(index));
    }
    const float sum_scale = p_.sum_scale ? float(*static_cast<const Element*>(p_.sum_scale)) : 1;
    const float share = 1.f / p_.width;
    const float mean = norm.centred ? share * sum(of_warps[0], [](float x) { return x; }) : 0;
    const float squares = sum(of_warps[1], [&](float x) { return (x - mean) * (x - mean); });
    const float factor = rsqrtf(fmaf(squares, share, norm.eps));
    for_own_pieces([&](Piece piece, int start) {
      finish_norm(norm, mean, factor, piece, start, width_);
      if (p_.adds)
        piece.update(Piece::load(out_, start, width_), [=](float x, float y) { return (x + y) * sum_scale; });
      piece.store(out_, start, width_);
    });
  }

 private:
  __device__ const Element* weight() const { return static_cast<const Element*>(job_.norm.weight); }
  __device__ int start(int index) const { return (index * threads_ + member_) * kPiece; }

  template <typename Visitor>
  __device__ void for_own_pieces(Visitor visit) const {
#pragma unroll
    for (int index = 0; index < kHeld; ++index) {
      if (start(index) < width_) visit(held_[index], start(index));
    }
#pragma unroll 1
    for (int index = kHeld; start(index) < width_; ++index) visit(Piece::load(x_, start(index), width_), start(index));
  }

  // The sum of term(x) over the row, in each of its threads. The whole block calls it.
  template <typename Term>
  __device__ float sum(float* of_warps, Term term) const {
    float total = 0;
    for_own_pieces([&](const Piece& piece, int start) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) total += kWhole || start + i < width_ ? term(piece.values[i]) : 0;
    });
#pragma unroll
    for (int distance = kWarp / 2; distance; distance /= 2) {
      if (distance < threads_) total += __shfl_xor_sync(kAllLanes, total, distance);
    }
    if (threads_ <= kWarp) return total;
    if (lane() == 0) of_warps[threadIdx.x / kWarp] = total;
    __syncthreads();
    total = 0;
    for (int i = 0; i < threads_ / kWarp; ++i) total += of_warps[i];
    return total;
  }

  const NormalizeParams& p_;
  const NormJob& job_;
  const int threads_, member_;
  const Element* x_;
  Element* out_;
  int width_;  // 0 for a row past the last
  Piece held_[kHeld];
};

// A row has `threads`: a power of two up to a warp's, or the whole block.
template <bool kWhole>
__global__ void __launch_bounds__(kMostThreads, kWhole ? 3 : 1)
    normalize(const __grid_constant__ NormalizeParams p, int threads, int first_blocks) {
  ptx::let_next_kernel_start();
  Row<kWhole> row(p, threads, first_blocks);
  ptx::wait_for_earlier_kernels();
  row.normalize();
}

bool has_whole_pieces(const NormalizeParams& p) {
  uintptr_t offsets = p.width * sizeof(Element);
  for (const NormJob& job : p.jobs) {
    offsets |= (job.x.batch | job.x.token | job.x.head) * sizeof(Element);
    for (const void* data : std::initializer_list<const void*>{job.x.data, job.out, job.norm.weight, job.norm.bias}) {
      offsets |= reinterpret_cast<uintptr_t>(data);
    }
  }
  return offsets % 16 == 0;
}

void launch_normalize(const NormalizeParams& p) {
  const int wanted = ceil_div(p.width, kHeld * kPiece);
  int threads = std::min(ceil_div(wanted, kWarp) * kWarp, kMostThreads);
  while (threads <= kWarp && threads / 2 >= wanted) threads /= 2;
  const int block_rows = threads <= kWarp ? kThreadsOfNarrowRows / threads : 1;
  const auto blocks_of = [&](const NormJob& job) {
    const int64_t rows = int64_t(p.batch) * p.tokens * job.heads;
    check_work_count(rows);
    return ceil_div<int64_t>(rows, block_rows);
  };
  const int first_blocks = blocks_of(p.jobs[0]);
  const Grid grid{first_blocks + blocks_of(p.jobs[1]), threads * block_rows, 0, /*shares_sm=*/true};
  has_whole_pieces(p) ? launch<normalize<true>>(grid, p, threads, first_blocks)
                      : launch<normalize<false>>(grid, p, threads, first_blocks);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::NormalizeParams* p) {
  return run_launcher(ds_ops::launch_normalize, *p);
}
