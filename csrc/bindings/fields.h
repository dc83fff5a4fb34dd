// Where each field lies in the named tuples of ds_ops/options.py. tests/ops/test_fields.py holds every struct here
// against the tuple of its name.
#pragma once

namespace ds_ops {

struct OperandsField {
  enum { kQ, kKCache, kVCache, kK, kV, kCacheLengths, kCuSeqlensQ, kCuSeqlensK, kPlace };
};

struct CacheScalesField {
  enum { kKeys, kValues };
};

struct OptionsField {
  enum {
    kScale,
    kCausal,
    kWindow,
    kSoftcap,
    kAlibiSlopes,
    kMask,
    kKeyBias,
    kAncestors,
    kBlockTable,
    kCacheScales,
    kSinks
  };
};

struct RotationField {
  enum { kInvFreq, kInterleaved, kScale, kPositions, kNorms };
};

struct NormField {
  enum { kCentred, kWeight, kBias, kEps, kOffset };
};

struct QuantizedWeightField {
  enum { kFormat, kShape, kCodes, kScales, kGroup, kScaleRows, kOrder, kRoundsTokens };
};

struct ProjectionField {
  enum { kWeights, kBiases, kActivation, kGated, kIsOutput, kByInput, kGateLast, kFollowing };
};

struct ProgressField {
  enum { kChoice, kTokens, kPositions, kLengths, kFinished, kMarks, kLog, kStreams };
};

struct TreeField {
  enum {
    kTokens,
    kPositions,
    kSlots,
    kAncestors,
    kChances,
    kOffers,
    kOfferChances,
    kHistory,
    kFinalLengths,
    kPath,
    kRounds,
    kLog
  };
};

}  // namespace ds_ops
