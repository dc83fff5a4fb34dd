// What the binding hands to attention/latent.cu.
#pragma once

#include "params.h"

namespace ds_ops {

constexpr int kLatentRank = 512, kRotarySize = 64;

// The latents lie where K would, and the rotary keys where V would. `out` is null where nothing is to be folded.
struct LatentParams : Params {
  bool unfolds;  // q holds sums of latents, and `out` gets their values. Nothing is appended
  const void *norm_weight, *up;
  float eps;
  int plain_size, value_size;  // a head's rows of `up`: those of its key, and then those of its value
  bool splits_pairs;
};

}  // namespace ds_ops
