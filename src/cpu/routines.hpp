// The boundary between the launcher and the code that is compiled once per instruction set. Only
// plain data crosses it: an inline function emitted on both sides could be linked in its wider
// form.
#pragma once

#include <cstddef>

#include "common/dropout.hpp"
#include "common/mask_summary.hpp"
#include "common/score_terms.hpp"
#include "common/sequences.hpp"
#include "common/stored_tokens.hpp"
#include "cpu/stored_head.hpp"
#include "foveal/attention.hpp"

namespace foveal::cpu {

struct ByteStrides {
  i64 batch, head, token, element;
};

/// What the backward pass adds to a call.
struct Gradients {
  DType dtype;  ///< Of the inputs' gradients.
  DType output_dtype;
  ByteStrides query_strides, key_strides, value_strides, output_strides;
  std::byte* query;
  std::byte* key;
  std::byte* value;
  const std::byte* output;
  const float* lse;        ///< Null if there is none.
  ElementView mask, bias;  ///< Added to, if they are wanted.
  float* score_amax;       ///< Null if it is not wanted.
  float* sink_terms;       ///< Each row's dS at its sink, laid out as the log-sum-exp. May be null.
  bool merged;
};

/// One attention call. The addresses are null while it is being planned.
struct Call {
  DType dtype, output_dtype;
  int dim, value_dim;
  i64 kv_heads;  ///< Of one batch item.
  i64 group;     ///< Query heads for each K/V head.
  int queries;   ///< Of the tensor.
  double scale;
  ScoreTerms terms;
  Dropout dropout;
  MaskSummary mask_summary;  ///< Without an address if the caller gave none.
  ByteStrides query_strides, key_strides, value_strides, output_strides;
  const std::byte* query;
  const std::byte* key;
  const std::byte* value;
  std::byte* output;
  float* lse;
  float* peaks;
  /// Where present, the address and the strides above are those of records. Only staging stores.
  StoredHead stored_query, stored_key, stored_value, stored_output;
  Gradients gradients;
  StoredCache cache;  ///< The places, types and coefficients of K and V.
};

/// One K/V head of one sequence.
struct Head {
  i64 sequence_index;  ///< -1 for packed queries that belong to none. They have no keys.
  i64 kv_head;
  Sequence sequence;
  int lead = 0;  ///< Keys at the start of the sequence that only fill its first tile, unseen.
};

/// A head, and the memory with which one thread works on it.
struct HeadTask {
  const Call& call;
  const Head& head;
  std::byte* packed;   ///< The head's statistics and tiles, shared between threads.
  std::byte* scratch;  ///< The thread's own.
};

/// The most panels that one call of `attend` takes.
inline constexpr int kMaxBlockPanels = 4;

struct Geometry {
  bool needs_statistics;  ///< If not, `survey` and `summarise` do nothing.
  int key_tiles;
  i64 panels;            ///< A panel is the query rows that pass through the registers together.
  size_t packed_bytes;   ///< Never less for more keys.
  size_t scratch_bytes;  ///< The same for every head of a call.
};

/// The stages that prepare a head's K and V in either pass, in order.
struct Packing {
  void (*survey)(const HeadTask&, int tile);
  void (*summarise)(const HeadTask&);
  void (*pack)(const HeadTask&, int tile);
};

/// The stages of one kernel, in order. Calls within a stage are independent of each other, and no
/// result depends on how the panels are divided among calls.
struct Routines {
  Geometry (*geometry)(const Call&, const Head&);
  Packing packing;
  void (*attend)(const HeadTask&, i64 first_panel, int panels);
};

/// The stages that write one operand's words.
struct StagingRoutines {
  Geometry (*geometry)(const Call&, const Head&);
  Packing packing;
};

class Turn;

/// The stages of a backward kernel, in order. A block has kMaxBlockPanels panels, or the last ones.
struct BackwardRoutines {
  Geometry (*geometry)(const Call&, const Head&);
  Packing packing;
  /// Writes the block's gradients of Q, and in its turn adds to all others.
  void (*differentiate)(const HeadTask&, i64 block, Turn&);
  /// Writes the tile's gradients of K and V.
  void (*finish)(const HeadTask&, int tile);
};

/// The backward kernels whose other products are in one format, by that of their scores.
struct BackwardSet {
  const BackwardRoutines* exact;
  const BackwardRoutines* balanced;
};

struct RoutineSet {
  const Routines* fast;
  const Routines* balanced;
  const Routines* exact;
  const Routines* exact_bfloat16;  ///< With BF16 dot products; null if there are none.
  const Routines* decode;
  BackwardSet backward, backward_bfloat16;
  StagingRoutines staging;
};

namespace portable {
extern const RoutineSet kRoutines;
}
namespace avx2 {
extern const RoutineSet kRoutines;
}
namespace avx512 {
extern const RoutineSet kRoutines;
}
namespace amx {
extern const RoutineSet kTileRoutines;  ///< What it leaves null is AVX-512's.
}

}  // namespace foveal::cpu
