// The shared library's exports. It is built once for each instruction set, and Python loads the best that runs.
#include "attention_backward.h"
#include "cached_attention.h"
#include "delta_rule.h"
#include "dense.h"
#include "head.h"
#include "muon.h"
#include "packed.h"
#include "packed_backward.h"
#include "projection.h"
#include "sampling.h"
#include "update.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

#define KERNEL(name)                                                 \
  EXPORT void* bitnet_##name(xla_abi::Frame* frame) {                \
    return handle(frame, [](Call& call) {                            \
      std::lock_guard<std::mutex> turn(Pool::instance().one_kernel); \
      const TileShapes tiles;                                        \
      name(call);                                                    \
    });                                                              \
  }

KERNEL(projection)
KERNEL(projection_backward)
KERNEL(attention)
KERNEL(attention_backward)
KERNEL(head_losses)
KERNEL(ternarize)
KERNEL(sum_of_squares)
KERNEL(adamw)
KERNEL(orthogonalize)
KERNEL(muon)
KERNEL(packed_projection)
KERNEL(packed_projection_backward)
KERNEL(dense_matmul)
KERNEL(cached_attention)
KERNEL(delta_rule)
KERNEL(choose_tokens)

EXPORT void bitnet_set_threads(long threads) { Pool::instance().threads = threads; }
#ifdef __AMX_TILE__
EXPORT int bitnet_request_tiles() { return request_tiles(); }
#endif
