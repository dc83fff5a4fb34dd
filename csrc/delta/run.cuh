// Where a sequence's tokens and a head's channels lie. Bounds and slots come from the device, so each is checked before
// it becomes an address.
#pragma once

#include "delta_params.h"
#include "layers/row.cuh"

namespace ds_ops {

constexpr int kHeadChannels = 3 * kDeltaSize;  // a value head's q, k and v
constexpr int kMatrixSize = kDeltaSize * kDeltaSize;
constexpr float kLengthEps = 1e-6f, kQueryScale = 0.08838834764831845f;  // the second is 1 / sqrt(kDeltaSize)

// The tokens that one sequence brings.
struct Run {
  int first, count;
  int source, target;
  bool is_new;  // it starts from zeros
  bool is_broken;
};

// In a ragged batch the tokens past the last bound count as one more sequence, which is broken.
__host__ __device__ inline int sequences(const DeltaParams& p) { return p.batch + (p.bounds.data != nullptr); }

// It reads from L2, since a step also asks while earlier kernels run.
__device__ inline Run run_of(const DeltaParams& p, int sequence) {
  const auto read = [](const Table<int>& table, int row, int column = 0) {
    return __ldcg(table.data + row * table.row + column * table.column);
  };
  const int batch = min(sequence, p.batch - 1);
  Run run{batch * p.sequence_tokens, p.sequence_tokens, batch, batch};
  if (p.bounds.data) {
    run.first = sequence ? min(max(read(p.bounds, sequence), 0), p.tokens) : 0;
    run.count = min(max(sequence < p.batch ? read(p.bounds, sequence + 1) : p.tokens, run.first), p.tokens) - run.first;
  }
  if (p.accepted.data) run.count = min(run.count, read(p.accepted, batch));
  if (p.routes.data) run.source = read(p.routes, 0, batch), run.target = read(p.routes, 1, batch);
  const int length = p.lengths.data ? read(p.lengths, batch) : p.length;
  run.is_new = length == 0;
  run.is_broken = sequence >= p.batch || length < 0 || max(unsigned(run.source), unsigned(run.target)) >= p.slots;
  return run;
}

// One value head's part of the projection, the weights and the states.
class ValueHead {
 public:
  enum Part { kQ, kK, kV, kZ };

  __device__ ValueHead(const DeltaParams& p, int head)
      : p_(p), group_(p.value_heads / p.key_heads), head(head), key_head(head / group_) {}

  __device__ bool leads_group() const { return member() == 0; }
  __device__ bool ends_group() const { return member() == group_ - 1; }

  __device__ const Element* input(int token, int part) const {
    const int grouped = key_head * (2 + 2 * group_) + (part < kV ? part : 2 + (part - kV) * group_ + member());
    return row(token) + (p_.by_key_head ? grouped : vector(part)) * kDeltaSize;
  }

  __device__ Element b(int token) const { return gates(token)[0]; }
  __device__ Element a(int token) const { return gates(token)[p_.by_key_head ? group_ : p_.value_heads]; }

  __device__ Element* out(int token) const {
    return static_cast<Element*>(p_.out) + (int64_t(token) * p_.value_heads + head) * kDeltaSize;
  }

  __device__ const Element* filters(int part) const {
    return static_cast<const Element*>(p_.filters) + vector(part) * kDeltaSize * kTaps;
  }

  __device__ float* matrix(int slot) const { return states().matrices + state_number(slot) * kMatrixSize; }

  __device__ Element* history(int slot) const {
    return static_cast<Element*>(states().history) + state_number(slot) * kHeadChannels * kTaps;
  }

 private:
  __device__ int member() const { return head - key_head * group_; }
  __device__ int64_t state_number(int slot) const { return int64_t(slot) * p_.value_heads + head; }
  __device__ DeltaStates states() const { return p_.place ? *p_.place : p_.states; }

  __device__ const Element* row(int token) const {
    return static_cast<const Element*>(p_.projected) + int64_t(token) * p_.width;
  }

  // Its number, where all of q come first, then all of k, and so on.
  __device__ int vector(int part) const {
    return part < kV ? part * p_.key_heads + key_head : 2 * p_.key_heads + (part - kV) * p_.value_heads + head;
  }

  __device__ const Element* gates(int token) const {
    return row(token) + p_.width - 2 * p_.value_heads + head + (p_.by_key_head ? key_head * group_ : 0);
  }

  const DeltaParams& p_;
  const int group_;

 public:
  const int head, key_head;
};

// How much of its matrix a head forgets at a token.
class Decay {
 public:
  __device__ Decay(const DeltaParams& p, int head)
      : rate_(-expf(static_cast<const Element*>(p.decay_log)[head])),
        bias_(static_cast<const Element*>(p.decay_bias)[head]) {}

  __device__ float logarithm(float a) const { return rate_ * (fmaxf(a + bias_, 0) + log1pf(expf(-fabsf(a + bias_)))); }

 private:
  const float rate_, bias_;
};

// Elements that move as one.
template <int kCount>
struct alignas(kCount * sizeof(Element) < 16 ? kCount * sizeof(Element) : 16) Elements {
  Element values[kCount];

  __device__ static Elements at(const Element* first) { return *reinterpret_cast<const Elements*>(first); }
  __device__ void store(Element* first) const { *reinterpret_cast<Elements*>(first) = *this; }
  __device__ float operator[](int i) const { return values[i]; }
};

}  // namespace ds_ops
