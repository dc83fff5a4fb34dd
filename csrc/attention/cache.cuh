// Where the cache keeps a token. A contiguous cache has one page for each sequence, and needs no table.
#pragma once

#include "attention/sequence.cuh"
#include "ptx/copy.cuh"

namespace ds_ops {

constexpr int kNoPage = -1;

__device__ inline int page_index(const Params& p, int token) {
  return uint64_t(unsigned(token)) * p.pages.reciprocal >> p.pages.shift;
}

__device__ inline int row_in_page(const Params& p, int token) {
  return kPaged ? token - page_index(p, token) * p.pages.size : token;
}

__device__ inline const int* table_entry(const Params& p, int batch, int token) {
  return entry(p.pages.table, batch, page_index(p, token));
}

// The page of a token that is `wanted`, as the table has it: it may be any number.
__device__ inline int page_of(const Params& p, int batch, int token, bool wanted = true) {
  if constexpr (!kPaged) return batch;
  int page = kNoPage;
  ptx::load_if(wanted, table_entry(p, batch, token), page);
  return page;
}

__device__ inline bool is_page(const Params& p, int page) { return !kPaged || unsigned(page) < p.pages.count; }

__device__ inline Vectors cached(const Params& p, bool values) {
  if (!p.place) return values ? p.v : p.k;
  const int64_t* fields = reinterpret_cast<const int64_t*>(p.place + values);
  return {reinterpret_cast<void*>(__ldg(fields)), __ldg(fields + 1), __ldg(fields + 2), __ldg(fields + 3)};
}

__device__ inline Vectors cached_keys(const Params& p) { return cached(p, false); }
__device__ inline Vectors cached_values(const Params& p) { return cached(p, true); }

// One sequence's keys or values of one head.
class CachedHead {
 public:
  CachedHead() = default;
  __device__ CachedHead(const Vectors& cache, int batch, int head)
      : first_page_(cache, kPaged ? 0 : batch, head), page_bytes_(kPaged ? cache.batch * sizeof(Stored) : 0) {}

  // In a contiguous cache.
  __device__ Stored* at(int token) const { return first_page_[token]; }

  // The page must pass is_page(). A paged cache's strides have 32 bits, which makes this two instructions.
  __device__ Stored* at(const Params& p, int page, int token) const {
    if constexpr (!kPaged) return at(token);
    const unsigned row_bytes = stride() * sizeof(Stored), row = row_in_page(p, token);
    char* const start = reinterpret_cast<char*>(first_page_[0]) + uint64_t(unsigned(page)) * page_bytes_;
    return reinterpret_cast<Stored*>(start + uint64_t(row) * row_bytes);
  }

  __device__ int64_t stride() const { return first_page_.stride(); }

 private:
  VectorsOf<Stored> first_page_;
  unsigned page_bytes_;
};

}  // namespace ds_ops
