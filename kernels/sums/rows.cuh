// The small kernels around the score sums: each row's terms before, and the parts' total after. The
// gradient of the sinks needs only these.
#pragma once

#include "common/grid.cuh"
#include "common/records.cuh"
#include "sums/target.cuh"

namespace fulmen::sums {

// The sum over each run of `lanes` lanes, a power of two.
FULMEN_INLINE float sum_over_lanes(float x, int lanes) {
  for (int bit = 1; bit < lanes; bit *= 2) x += ptx::exchange(x, bit);
  return x;
}

// dO . O of the row `first` + lane, if that bit of `rows` is set. Eight lanes share each row.
template <Element kElement>
FULMEN_INLINE float product_of_row(const RowParameters& p, int32_t batch, int32_t first,
                                   int32_t head, uint32_t rows) {
  constexpr int kVector = 16 / bytes_of(kElement);
  constexpr int kInFlight = 4;
  const int member = ptx::lane() % 8;
  float mine = 0.0F;
  ROLLED
  for (int round = 0; round < 8; round += kInFlight) {
    const int top = ptx::lane() - member + round;
    float sums[kInFlight] = {};
    ROLLED
    for (int column = member * kVector; column < p.out.dim; column += 8 * kVector) {
      uint4 a[kInFlight] = {};
      uint4 b[kInFlight] = {};
      UNROLLED
      for (int i = 0; i < kInFlight; ++i) {
        if ((rows >> (top + i) & 1) == 0) continue;
        const auto load = [&](const Rows& tensor) {
          return *reinterpret_cast<const uint4*>(
              tensor.at<Stored<kElement>>(batch, first + top + i, head) + column);
        };
        a[i] = load(p.out);
        b[i] = load(p.dout);
      }
      UNROLLED
      for (int i = 0; i < kInFlight; ++i) {
        sums[i] = dot<kElement>(a[i].y, b[i].y, dot<kElement>(a[i].x, b[i].x, sums[i]));
        sums[i] = dot<kElement>(a[i].w, b[i].w, dot<kElement>(a[i].z, b[i].z, sums[i]));
      }
    }
    UNROLLED
    for (int i = 0; i < kInFlight; ++i) {
      const float sum = sum_over_lanes(sums[i], 8);
      if (member == round + i) mine = sum;
    }
  }
  return mine;
}

FULMEN_INLINE RowTerms terms_of(const RowParameters& p, int32_t batch, int32_t token, int32_t head,
                                bool exists) {
  const RowTerms empty{0.0F, ptx::infinity(), 0.0F};
  if (!exists) return empty;
  const auto read = [&](const RowValues& values, float absent) {
    return values.data ? values.at(batch, token, head) : absent;
  };
  const bool from_lse = p.statistics.max.data == nullptr;
  const float max = read(from_lse ? p.statistics.lse : p.statistics.max, 0.0F);
  const float sum = read(p.statistics.sum, 1.0F);
  const float dlse = read(p.dlse, 0.0F);
  if (from_lse ? fabsf(max) == ptx::infinity() : sum == 0.0F) return empty;
  return {max, ptx::log2(sum), -dlse};
}

// A warp takes 32 rows of one head at a time.
extern "C" __global__ __launch_bounds__(kUtilityThreads, 2) void fulmen_row_terms(
    const __grid_constant__ RowParameters p) {
  const int32_t tokens = p.queries.tokens;
  const int32_t groups = ceil_div(tokens, 32);
  const int64_t jobs = int64_t{p.batch} * groups * p.heads;
  for (int64_t job = thread_in_grid() / 32; job < jobs; job += threads_in_grid() / 32) {
    int64_t rest = job;
    const int32_t head = take_digit(rest, p.heads);
    const int32_t first = take_digit(rest, groups) * 32;
    const auto batch = static_cast<int32_t>(rest);
    const int32_t token = first + ptx::lane();
    RowTerms terms =
        terms_of(p, batch, token, head, token < tokens && is_covered(p.queries, batch, token));
    const uint32_t rows = ptx::ballot(terms.log_sum != ptx::infinity());
    if (p.element == Element::kFloat16) {
      terms.delta += product_of_row<Element::kFloat16>(p, batch, first, head, rows);
    } else if (p.element == Element::kBfloat16) {
      terms.delta += product_of_row<Element::kBfloat16>(p, batch, first, head, rows);
    } else {
      terms.delta += product_of_row<Element::kFloat32>(p, batch, first, head, rows);
    }
    if (token < tokens) p.terms[(int64_t{batch} * p.heads + head) * tokens + token] = terms;
  }
}

// A block sums one part of one head's rows.
extern "C" __global__ __launch_bounds__(kUtilityThreads, 4) void fulmen_sum_sinks(
    const __grid_constant__ SinkParameters p) {
  __shared__ float of_warps[kUtilityThreads / 32];
  const auto head = static_cast<int32_t>(blockIdx.x / p.parts);
  const auto part = static_cast<int32_t>(blockIdx.x % p.parts);
  const float sink = p.sinks[head * p.sink_stride];
  float sum = 0.0F;
  for (int64_t row = part * kUtilityThreads + threadIdx.x; row < int64_t{p.batch} * p.tokens;
       row += p.parts * kUtilityThreads) {
    const RowTerms terms = p.terms[(row / p.tokens * p.heads + head) * p.tokens + row % p.tokens];
    if (terms.log_sum == ptx::infinity()) continue;
    sum = fmaf(-terms.delta, ptx::exp2(fmaf(sink - terms.max, kLog2E, -terms.log_sum)), sum);
  }
  sum = sum_over_lanes(sum, 32);
  if (ptx::lane() == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = sum_over_lanes(of_warps[threadIdx.x % (kUtilityThreads / 32)], kUtilityThreads / 32);
  if (threadIdx.x == 0) store(p.to, offset_in(p.to, part, 0, head, 0, 0), sum);
}

extern "C" __global__ __launch_bounds__(kUtilityThreads, 4) void fulmen_add_parts(
    const __grid_constant__ AddParameters p) {
  const int member = ptx::lane() % p.lanes;
  for (int64_t first = thread_in_grid() - ptx::lane(); first < p.elements * p.lanes;
       first += threads_in_grid()) {
    int64_t rest = (first + ptx::lane()) / p.lanes;
    const bool exists = rest < p.elements;
    float sum = 0.0F;
    for (int part = member; part < (exists ? p.count : 0); part += p.lanes) {
      sum += p.parts[part * p.elements + rest];
    }
    sum = sum_over_lanes(sum, p.lanes);
    if (!exists || member != 0) continue;
    const int32_t key = take_digit(rest, p.to.extents[kKeys]);
    const int32_t query = take_digit(rest, p.to.extents[kQueries]);
    const int32_t head = take_digit(rest, p.to.extents[kHeads]);
    store(p.to, offset_in(p.to, 0, static_cast<int32_t>(rest), head, query, key), sum);
  }
}

}  // namespace fulmen::sums
