// The rotary embedding, eight channels at a time, in float32 and rounded once.
#pragma once

#include "attention/sequence.cuh"

namespace ds_ops {

struct alignas(16) Octet {
  Element channels[8];
};

__device__ inline Octet& octet_at(Element* address) { return *reinterpret_cast<Octet*>(address); }

// Eight channels, and the channel that each is paired with.
struct PairedOctet {
  Octet own, partners;
};

// The channel that a rotated channel is paired with.
__device__ inline int partner_of(const Rotary& rotary, int channel) {
  if (rotary.interleaved) return channel ^ 1;
  return channel < rotary.pairs ? channel + rotary.pairs : channel - rotary.pairs;
}

// `vector + channel` is a channel's address.
template <typename Vector>
__device__ PairedOctet load_paired(const Rotary& rotary, Vector vector, int first) {
  PairedOctet octet{octet_at(vector + first), {}};
  if (first >= 2 * rotary.pairs) return octet;
  if (!rotary.interleaved && rotary.pairs % 8 == 0) {
    octet.partners = octet_at(vector + partner_of(rotary, first));
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i < 2 * rotary.pairs) octet.partners.channels[i] = *(vector + partner_of(rotary, first + i));
    }
  }
  return octet;
}

// The turn of channels first to first + 7 for one token. Apart from load_paired(), so that the loads of both are in
// flight together, and so that one turn can serve many heads.
class OctetTurn {
 public:
  __device__ OctetTurn(const Rotary& rotary, const Sequence& sequence, int query, int first)
      : turned_(2 * rotary.pairs - first) {
    if (turned_ <= 0) return;
    const Table<int64_t>& given = rotary.positions;
    const int64_t position =
        given.data ? given.data[sequence.batch * given.row + query * given.column] : sequence.position(query);
    float frequencies[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int channel = first + i, pair = rotary.interleaved ? channel / 2 : min(channel, partner_of(rotary, channel));
      frequencies[i] = i < turned_ ? rotary.inv_freq[pair] : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sine_and_cosine(__fmul_rn(float(position), frequencies[i]), sin_[i], cos_[i]);
      cos_[i] *= rotary.scale;
      sin_[i] *= partner_of(rotary, first + i) > first + i ? -rotary.scale : rotary.scale;
    }
  }

  __device__ Octet operator()(const PairedOctet& octet) const {
    Octet result = octet.own;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < turned_) {
        result.channels[i] = fmaf(float(octet.own.channels[i]), cos_[i], float(octet.partners.channels[i]) * sin_[i]);
      }
    }
    return result;
  }

 private:
  __device__ static void sine_and_cosine(float angle, float& sine, float& cosine) {
    if constexpr (kIsFloat32) {
      sincosf(angle, &sine, &cosine);
    } else {
      // The fast instructions are accurate near zero only. 2 pi in two parts takes the whole turns off without loss.
      constexpr float kTwoPi = 2 * M_PI, kTwoPiRest = 2 * M_PI - double(kTwoPi);
      const float turns = rintf(angle * float(0.5 / M_PI));
      __sincosf(fmaf(-turns, kTwoPiRest, fmaf(-turns, kTwoPi, angle)), &sine, &cosine);
    }
  }

  int turned_;  // how many of the eight channels rotate
  float cos_[8], sin_[8];
};

}  // namespace ds_ops
