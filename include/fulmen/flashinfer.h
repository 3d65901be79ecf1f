/* FlashInfer's fmha_varlen_plan and fmha_varlen, for C and C++, on CPUs and NVIDIA GPUs.
 *
 * An item is one tile of queries of one head of one request. The plan deals all items out to
 * workers, and a run gives the results of the items in the list that it gets.
 */
#ifndef FULMEN_FLASHINFER_H_
#define FULMEN_FLASHINFER_H_

#include "fulmen/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  FULMEN_FMHA_TILE = 256,         /* Queries of one item. */
  FULMEN_FMHA_MOST_WORKERS = 256, /* For the plan. A run takes any number. */
  FULMEN_FMHA_BAD_LIST = 1 << 16  /* A bit of the status word. */
};

/* B: requests. Tq, Tk: tokens. H: heads, a multiple of Hk. Zero the struct and set `size`. One call
 * may serve both functions: the plan reads no field from q on. */
typedef struct fulmen_fmha_call {
  size_t size;
  int32_t device; /* A fulmen_device. Every tensor lives there. */
  int32_t device_index;
  void* stream; /* CUDA only: a CUstream. Both functions only queue work, and may be captured. */

  fulmen_tensor qo_segment_offsets; /* int32 [B + 1] */
  fulmen_tensor kv_segment_offsets;
  int32_t num_qo_heads; /* H. A run also takes 0. */
  int32_t causal;       /* If non-zero, aligned bottom-right. */

  /* The list: compact int32. Worker w has the items from work_indptr[w] up to work_indptr[w + 1] of
   * the other three, which have one length. If the last entry of work_indptr is beyond that length,
   * the list did not fit, and stands for every item. So does an absent list, in a run. */
  fulmen_tensor work_indptr; /* [workers + 1] */
  fulmen_tensor qo_tile_indices;
  fulmen_tensor head_indices;
  fulmen_tensor batch_indices;

  fulmen_tensor q;   /* [Tq, H, D], of any type and strides that fulmen.h allows. */
  fulmen_tensor k;   /* [Tk, Hk, D] */
  fulmen_tensor v;   /* [Tk, Hk, Dv] */
  fulmen_tensor out; /* [Tq, H, Dv] */
  fulmen_tensor lse; /* fp32 [Tq, H], to base 2. Optional. */

  /* Set all five: 0 means 0. The first three multiply the scores, and the others the output. */
  double sm_scale;
  double q_scale;
  double k_scale;
  double v_scale;
  double o_scale;

  /* If 0, the rows that the list leaves out keep their values: they wait in the workspace, so
   * nothing else may use `out` during the run. Otherwise they may get any, which spares that room.
   */
  int32_t may_overwrite;
  int32_t threads; /* CPU only, as in fulmen_problem. */

  void* workspace; /* With any contents and alignment. */
  size_t workspace_bytes;
  /* CUDA only, optional, as in fulmen_arguments. An item that does not exist, or a work_indptr that
   * decreases, is an error on the CPU. A GPU passes over it, and sets FULMEN_FMHA_BAD_LIST. */
  int32_t* status;
} fulmen_fmha_call;

/* Writes the list. Heads go upward, within a head the requests, and within a request its tiles from
 * the last to the first. Each item goes to the first of the workers that have the least cost so
 * far. Its cost is the request's keys less, if causal, 256 for each later tile. */
FULMEN_API fulmen_status fulmen_fmha_varlen_plan(const fulmen_fmha_call* call);

/* It depends only on the layouts, the options and the alignment of the pointers. */
FULMEN_API fulmen_status fulmen_fmha_varlen_workspace_bytes(const fulmen_fmha_call* call,
                                                            size_t* bytes);

/* The order of the items, their workers and any repeats make no difference to a result. */
FULMEN_API fulmen_status fulmen_fmha_varlen(const fulmen_fmha_call* call);

/* The cause of this thread's last failure in this header. Valid until its next in any header. */
FULMEN_API const char* fulmen_fmha_last_error(void);

#ifdef __cplusplus
}
#endif

#endif /* FULMEN_FLASHINFER_H_ */
