// What the binding hands to a kernel library. Plain data: kernels know nothing of torch.
#pragma once

#include <cstdint>

namespace ds_ops {

// Vectors of D adjacent elements, each on a 16-byte boundary. Strides count elements, and are 0 on an axis of size 1.
struct Vectors {
  void* data;
  int64_t batch, head, token;
};

// Something added to the scores. Keys from `keys` on are hidden.
struct ScoreTerm {
  const void* data;
  int64_t batch, head, query, key;
  int keys;
};

// A small input with one or two axes.
template <typename T>
struct Table {
  const T* data;
  int64_t row, column;
};

// Kernels keep a score in the unit that needs no multiplication: q.k, or the tanh under a softcap.
struct Scoring {
  float to_log2;     // unit -> exponent of 2
  float from_logit;  // scaled score -> unit
  float to_tanh;     // q.k -> the softcap's argument
};

// A logit for each query head, read where the model keeps it.
struct Sinks {
  enum Type { kFloat32, kFloat16, kBfloat16 };
  const void* data;  // null for none
  int64_t head_bytes;
  Type type;
};

struct Rotary {
  const float* inv_freq;
  int pairs;  // 0 for no rotation
  bool interleaved;
  float scale;
  Table<int64_t> positions;  // [B, S]; null means a token's place among the keys
  Table<float> angles;       // [B, S] vectors of `pairs`, in place of positions x frequencies; for append alone
};

// RMS norms of each query and each new key, before the rotary; for decode alone.
struct HeadNorms {
  const void* weights[2];  // of queries and of keys, aligned like `Vectors`; null for no norms
  float eps, offset;
};

// A paged cache: the batch axis of k and v counts pages.
struct Pages {
  Table<int> table;  // [B, capacity / size]
  int count, size;
  unsigned reciprocal;  // token / size is token * reciprocal >> shift, for any token under 2^30
  int shift;
};

// A ragged batch, as partition.cu lists it in device memory. A sequence that brings up to `step_tokens` is a step, for
// the decode kernel. One that brings more is a chunk, for append and a prefill. One that brings none is in no list.
struct Partition {
  struct Counts {
    int steps, chunks, chunk_tokens;
  };

  struct Entry {
    int batch, first_query, queries;
    int keys;           // negative for a broken sequence
    int tokens_before;  // of the earlier chunks
  };

  Counts* counts;
  Entry *steps, *chunks;  // each has room for B + 1
  int step_tokens;
};

// Every kernel's parameters begin with this.
struct Queue {
  int device;
  void* stream;
};

struct Params : Queue {
  Vectors q, k, v, out;
  Vectors new_k, new_v;  // null unless the call appends
  int batch, heads, kv_heads, head_size;
  int group;     // H / Hkv
  int queries;   // S, or the total of packed or ragged sequences
  int capacity;  // the length of k and v along the tokens

  Table<int> lengths;              // [B] keys stored before this call; null means that k and v end up full
  int lengths_lead;                // taken off each length, for a count that includes the new tokens
  Table<int> cu_queries, cu_keys;  // [B + 1]; null unless packed, but a ragged call has the first

  int before, after;  // a query at position p sees keys p - before to p + after
  Scoring scoring;
  Table<float> slopes;  // [B, H]
  ScoreTerm mask, key_bias;
  Rotary rotary;

  // Null, or where k and v lie, as two entries in device memory: a graph then follows a cache that moves. No kernel
  // that may overlap with this one writes them. The Hopper prefill does not read them.
  const Vectors* place;

  void* scratch;

  Pages pages;
  Table<int64_t> ancestors;  // [B, S]: bit j says that a new token follows from new token j, or is it
  Partition partition;
  Table<float> cache_scales[2];  // [Hkv], of an FP8 cache's keys and of its values
  Sinks sinks;
  HeadNorms head_norms;
  Vectors rotary_q;  // for latent decode alone, whose k holds latents and whose v holds rotary keys
};

// The two symbols of a kernel library. A launch returns null, the text of its error, or "" to decline the call.
using LaunchFunction = const char* (*)(const Queue*);
using ScratchFunction = int64_t (*)(int multiprocessors);

}  // namespace ds_ops
