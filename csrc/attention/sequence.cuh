// Where a sequence's tokens lie. Lengths come from the device, so each is checked before it becomes an address.
#pragma once

#include "runtime/variant.cuh"

namespace ds_ops {

// One head's vectors, by token. Every kernel addresses Q, new K and V, and the output through this.
template <typename T>
class VectorsOf {
 public:
  VectorsOf() = default;
  __device__ VectorsOf(const Vectors& vectors, int batch, int head)
      : first_(static_cast<T*>(vectors.data) + batch * vectors.batch + head * vectors.head), stride_(vectors.token) {}

  __device__ T* operator[](int token) const { return first_ + token * stride_; }
  __device__ int64_t stride() const { return stride_; }

  __device__ VectorsOf from(int token) const {
    VectorsOf later = *this;
    later.first_ = (*this)[token];
    return later;
  }

 private:
  T* first_;
  int64_t stride_;
};

using HeadVectors = VectorsOf<Element>;

template <typename T>
__device__ const T* entry(const Table<T>& table, int row, int column) {
  return table.data + row * table.row + column * table.column;
}

struct Sequence {
  int batch;
  int first_query, queries;
  int first_key, keys;  // the keys include those that this call appends
  bool broken;          // its lengths are impossible: it has no keys, stores nothing and gives NaN

  __device__ int position(int query) const { return keys - queries + query; }
};

// Latent decode finds its new tokens in the cache, but the lengths do not count them yet.
__host__ __device__ inline int appended_tokens(const Params& p) { return kLatent || p.new_k.data ? p.queries : 0; }

// Volatile, because decode also reads it as a hint while earlier kernels run, and L1 must not keep that value.
__device__ inline int stored_keys(const Params& p, int batch) {
  if (!p.lengths.data) return p.capacity - appended_tokens(p);
  return *static_cast<const volatile int*>(p.lengths.data + batch * p.lengths.row) - unsigned(p.lengths_lead);
}

__device__ inline Sequence batched_sequence(const Params& p, int batch, int stored) {
  const bool broken = stored < 0 || stored > p.capacity - appended_tokens(p);
  return {batch, 0, p.queries, 0, broken ? 0 : stored + appended_tokens(p), broken};
}

__device__ inline Sequence listed_sequence(const Partition::Entry& entry) {
  return {entry.batch, entry.first_query, entry.queries, 0, max(entry.keys, 0), entry.keys < 0};
}

// The last chunk that starts at `place` or before it, by start_of(the tokens before it, its number). There must be one.
template <typename Start>
__device__ int find_chunk(const Params& p, int place, Start start_of) {
  int low = 0, high = p.partition.counts->chunks - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (start_of(p.partition.chunks[middle].tokens_before, middle) <= place) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The first query of packed sequence `index`. Queries past the last sequence count as one more, which is broken.
__device__ inline int packed_boundary(const Params& p, int index) {
  if (index == 0) return 0;
  if (index > p.batch) return p.queries;
  return min(max(p.cu_queries.data[index * p.cu_queries.row], 0), p.queries);
}

__device__ inline Sequence packed_sequence(const Params& p, int index) {
  const int first = packed_boundary(p, index), end = packed_boundary(p, index + 1);
  const int batch = min(index, p.batch - 1);
  const int* queries = p.cu_queries.data + batch * p.cu_queries.row;
  const int* keys = p.cu_keys.data + batch * p.cu_keys.row;
  const int first_key = keys[0], end_key = keys[p.cu_keys.row];
  const bool broken = index == p.batch || queries[0] != first || queries[p.cu_queries.row] != end || first_key < 0 ||
                      end_key < first_key || end_key > p.capacity;
  return {batch, first, end - first, broken ? 0 : first_key, broken ? 0 : end_key - first_key, broken};
}

// kRows adjacent queries of one sequence. Blocks are cut from its end, so that under a causal mask the partial block
// is the cheapest one. That block's `first` is negative.
struct QueryBlock {
  Sequence sequence;
  int first;
};

// Packed sequences are numbered without a prefix sum: sequence i starts at block first_query / kRows + i. That leaves
// gaps, which are blocks with no query. For a ragged batch this is the most that its chunks can have.
template <int kRows>
__host__ __device__ int query_blocks(const Params& p) {
  if constexpr (kRagged) return p.queries / kRows + min(p.batch + 1, p.queries / (p.partition.step_tokens + 1));
  return p.cu_queries.data ? p.queries / kRows + p.batch + 1 : ceil_div(p.queries, kRows);
}

// The blocks of a ragged batch's chunks, numbered as if they alone were packed.
template <int kRows>
__device__ int chunk_blocks(const Params& p) {
  return p.partition.counts->chunk_tokens / kRows + p.partition.counts->chunks;
}

__host__ __device__ inline int batch_rows(const Params& p) { return p.cu_queries.data ? 1 : p.batch; }

template <int kRows>
__device__ QueryBlock query_block(const Params& p, int batch_row, int block) {
  if constexpr (kRagged) {  // `block` is under chunk_blocks()
    const auto start_of = [](int tokens_before, int chunk) { return tokens_before / kRows + chunk; };
    const int chunk = find_chunk(p, block, start_of);
    const Partition::Entry entry = p.partition.chunks[chunk];
    return {listed_sequence(entry), entry.queries - (block - start_of(entry.tokens_before, chunk) + 1) * kRows};
  }
  if (!p.cu_queries.data) {
    return {batched_sequence(p, batch_row, stored_keys(p, batch_row)), p.queries - (block + 1) * kRows};
  }
  int low = 0, high = p.batch;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (packed_boundary(p, middle) / kRows + middle <= block) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const Sequence sequence = packed_sequence(p, low);
  return {sequence, sequence.queries - (block - (sequence.first_query / kRows + low) + 1) * kRows};
}

}  // namespace ds_ops
