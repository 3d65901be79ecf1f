/* Fulmen: exact fused attention, forward and backward.
 *
 * Describe a problem, make a plan from it, ask the plan for its workspace size, and run it as often
 * as you like on any buffers that have the described layouts.
 *
 * Structs that start with `size` grow at their end in later releases. Zero the whole struct, set
 * `size` to its sizeof, and fill in what you need: zero always means "absent" or "the default".
 * A non-zero field that this release does not know is refused, never ignored.
 *
 * Every function may be called from any thread, and one plan may run on several threads at once.
 * None prints or aborts. A call that is refused leaves the caller's buffers as they were.
 */
#ifndef FULMEN_FULMEN_H_
#define FULMEN_FULMEN_H_

#include <stddef.h>
#include <stdint.h>

#define FULMEN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fulmen_status {
  FULMEN_OK = 0,
  FULMEN_INVALID_ARGUMENT = 1, /* The call breaks a rule of this header. */
  FULMEN_UNSUPPORTED = 2,      /* The call is well formed, but no back end takes it. */
  FULMEN_UNAVAILABLE = 3,      /* The driver, NVRTC or the device is missing. */
  FULMEN_OUT_OF_MEMORY = 4,
  FULMEN_DEVICE_ERROR = 5, /* The driver or NVRTC failed. */
  FULMEN_INTERNAL_ERROR = 6
} fulmen_status;

typedef enum fulmen_dtype {
  FULMEN_ABSENT = 0,
  FULMEN_FLOAT16 = 1,
  FULMEN_BFLOAT16 = 2,
  FULMEN_FLOAT32 = 3,
  FULMEN_INT32 = 4
} fulmen_dtype;

typedef enum fulmen_pass { FULMEN_FORWARD = 0, FULMEN_BACKWARD = 1 } fulmen_pass;

typedef enum fulmen_device { FULMEN_CPU = 0, FULMEN_CUDA = 1 } fulmen_device;

/* Where a tensor's elements lie, relative to the pointer that a run is given. Inputs may have any
 * strides, zero and negative ones included. No two elements of an output may share an address. */
typedef struct fulmen_layout {
  int32_t dtype; /* A fulmen_dtype. FULMEN_ABSENT leaves the tensor out. */
  int16_t rank;
  int16_t unaligned; /* Non-zero if the pointer may be off a 16-byte boundary. Only q, k, v, out and
                        their gradients need say so. Every pointer is aligned to its element. */
  int64_t shape[4];
  int64_t strides[4]; /* In elements. */
} fulmen_layout;

/* The diagonal that a bound is measured from. In a sequence of Sq queries and Sk keys it gives
 * query i the position p. */
typedef enum fulmen_anchor {
  FULMEN_UNBOUNDED = 0,
  FULMEN_BOTTOM_RIGHT = 1, /* p = i + Sk - Sq */
  FULMEN_TOP_LEFT = 2      /* p = i */
} fulmen_anchor;

typedef struct fulmen_bound {
  int64_t anchor;   /* A fulmen_anchor. */
  int64_t distance; /* Inclusive, and of either sign. */
} fulmen_bound;

/* B: batch. Sq, Sk: tokens. H: query heads, a multiple of Hk. D, Dv: head dims. N: sequences. */
typedef struct fulmen_problem {
  size_t size;
  int32_t pass;         /* A fulmen_pass. */
  int32_t device;       /* A fulmen_device. Every tensor lives there. */
  int32_t device_index; /* The CUDA device's ordinal. */
  int32_t threads;      /* CPU only: the most threads to use. 0 takes OpenMP's default. */

  fulmen_layout q;   /* [B, Sq, H, D] */
  fulmen_layout k;   /* [B, Sk, Hk, D] */
  fulmen_layout v;   /* [B, Sk, Hk, Dv] */
  fulmen_layout out; /* [B, Sq, H, Dv]. Written by the forward pass, read by the backward pass. */

  /* Softmax statistics: fp32 [B, H, Sq], natural log, lse = row_max + log(row_sum). The forward
   * pass writes those that are present; a row that sees no key gets -inf, -inf and 0. The backward
   * pass reads either row_max and row_sum, which are exact at any size of score, or lse. */
  fulmen_layout lse;
  fulmen_layout row_max;
  fulmen_layout row_sum;

  /* Backward only. Each has the shape and type of the tensor that it is the gradient of. */
  fulmen_layout dout;
  fulmen_layout dlse; /* Optional. */
  fulmen_layout dq;
  fulmen_layout dk;
  fulmen_layout dv;

  /* Packed sequences, with B = 1. Sequence n starts at token offsets[n] and has lengths[n] tokens,
   * or all those up to offsets[n + 1] where lengths is absent. Tokens in no sequence are never
   * read, and their outputs are those of a row that sees no key. */
  fulmen_layout q_offsets; /* int32 [N + 1] */
  fulmen_layout k_offsets; /* int32 [N + 1] */
  fulmen_layout q_lengths; /* int32 [N], optional */
  fulmen_layout k_lengths; /* int32 [N], optional */

  /* The mask: query i sees key j if p - left <= j <= p + right, and begin <= j < end for the
   * query's range. i and j count from the start of their sequence. Causal is right = 0. */
  fulmen_bound left;
  fulmen_bound right;
  fulmen_layout key_ranges; /* int32 [B or 1, 1, Sq or 1, 2] of (begin, end), optional */

  int32_t has_scale; /* If 0, scores are scaled by 1 / sqrt(D). */
  float scale;       /* Finite, of any sign. */

  /* If non-zero, every result repeats bit for bit from run to run, or the problem is refused. It
   * makes a difference only to the backward pass on a GPU, which it slows down. */
  int64_t deterministic;
} fulmen_problem;

/* Calls task(task_context, worker) once for each worker in [0, workers), on any threads and in any
 * order, and returns when all have. The tasks never wait for one that has not started. */
typedef void (*fulmen_parallel_for)(void* context, int32_t workers,
                                    void (*task)(void* task_context, int32_t worker),
                                    void* task_context);

/* Bits of the status word. */
enum {
  FULMEN_BAD_Q_SEQUENCES = 1, /* q_offsets or q_lengths decrease, overlap or leave the tensor. */
  FULMEN_BAD_K_SEQUENCES = 2
};

/* One pointer for each layout of the problem: null where it is absent, and optionally where it has
 * no elements. Outputs must not overlap inputs, each other or the workspace. */
typedef struct fulmen_arguments {
  size_t size;

  const void* q;
  const void* k;
  const void* v;
  void* out;
  float* lse;
  float* row_max;
  float* row_sum;
  const void* dout;
  const float* dlse;
  void* dq;
  void* dk;
  void* dv;
  const int32_t* q_offsets;
  const int32_t* k_offsets;
  const int32_t* q_lengths;
  const int32_t* k_lengths;
  const int32_t* key_ranges;

  void* workspace; /* On the problem's device, with any contents and any alignment. */
  size_t workspace_bytes;

  /* CUDA only. A run queues its kernels on `stream`, a CUstream, and does not wait for them. It
   * cannot refuse offsets and lengths that only the device can read, as the CPU does: it clamps
   * them into the tensors, and ORs FULMEN_BAD_* into the optional device word `status`.
   * If offsets decrease, the outputs' values are undefined. */
  void* stream;
  int32_t* status;

  /* CPU only, optional: the caller's own threads, in place of OpenMP's. */
  fulmen_parallel_for parallel_for;
  void* parallel_context;
} fulmen_arguments;

/* What a plan will do. The strings live as long as the plan. */
typedef struct fulmen_plan_info {
  size_t size;
  const char* backend;  /* "cpu", "hopper" or "portable" */
  const char* kernel;   /* For people to read; the form may change. */
  const char* repacked; /* The tensors copied through the workspace, as "q, dq", or "". */
  int32_t query_tile;
  int32_t key_tile;
} fulmen_plan_info;

typedef struct fulmen_plan fulmen_plan;

/* The release, as "major.minor.patch". */
FULMEN_API const char* fulmen_version(void);

/* The cause of this thread's last failed call. Valid until its next failed call. */
FULMEN_API const char* fulmen_last_error(void);

/* Validates the problem and chooses its kernels. It compiles nothing, so it also serves to ask
 * whether a problem is supported. */
FULMEN_API fulmen_status fulmen_plan_create(const fulmen_problem* problem, fulmen_plan** plan);

/* Accepts null. Work that the plan has queued on a stream need not have finished. */
FULMEN_API void fulmen_plan_destroy(fulmen_plan* plan);

FULMEN_API fulmen_status fulmen_plan_workspace_bytes(const fulmen_plan* plan, size_t* bytes);

FULMEN_API fulmen_status fulmen_plan_describe(const fulmen_plan* plan, fulmen_plan_info* info);

/* Compiles and loads the plan's GPU kernels, which the first run does otherwise. After it, a run
 * neither compiles nor synchronises. */
FULMEN_API fulmen_status fulmen_plan_prepare(const fulmen_plan* plan);

FULMEN_API fulmen_status fulmen_plan_run(const fulmen_plan* plan,
                                         const fulmen_arguments* arguments);

/* Describes what the library finds on this machine, as "name: value" lines for people to read. It
 * initialises the CUDA driver if there is one. Valid until this thread calls it again. */
FULMEN_API fulmen_status fulmen_system_report(const char** report);

/* Adds a folder in which to look for NVRTC, ahead of the system's. Call it before the first use of
 * a GPU. */
FULMEN_API fulmen_status fulmen_add_nvrtc_folder(const char* folder);

#ifdef __cplusplus
}
#endif

#endif /* FULMEN_FULMEN_H_ */
