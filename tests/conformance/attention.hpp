// Gives a case its tensors, and runs it through the C ABI.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "conformance/array.hpp"
#include "conformance/case.hpp"

namespace fulmen::conformance {

// The tensors of one case: inputs random, outputs NaN.
struct Attention {
  explicit Attention(Case description);

  // q = 0 and v[j] = j + 1, so that an output row is the mean of j + 1 over the keys that it sees.
  void make_ramp();

  fulmen_problem problem(fulmen_pass pass) const;
  fulmen_arguments arguments(fulmen_pass pass);

  // For building the tile map: a forward pass without the band, or anything else that the map does
  // not depend on, and only the pointers that building needs.
  fulmen_problem map_problem() const;
  fulmen_arguments map_arguments();

  // On the CPU. The forward pass builds the tile map, if the case has one.
  void forward();
  void backward();
  void run_both();

  // The first channel of each row of out.
  Values first_channel() const;
  std::vector<Values> results() const;

  Case c;
  fulmen_parallel_for parallel_for = nullptr;
  Array q, k, v, dout, dlse;  // With v_in_k, v is absent.
  Array out, lse, row_max, row_sum, dq, dk, dv;
  Array q_offsets, k_offsets, q_lengths, k_lengths, key_ranges;
  Array hidden_queries, mask, blocks, block_bits;
  Array alibi_slopes, bias, bias2, relative_bias, position_offsets, sinks;
  Array dropout_seed, dropout_mask;
  Array weights, dbias, dbias2, drelative_bias, dsinks;
  Array q_tail, k_tail, dq_tail, dk_tail;
  Array q_scales, k_scales, v_scales, dout_scales;
  Array recent_mask, cache_lengths, cache_starts, page_table, page_offsets;
  Array new_k, new_k_tail, new_v, new_offsets, rotary_cos, rotary_sin, rotary_positions;
  Array rotary_rates, k_slot_scales, v_slot_scales;  // With v_in_k, the last is absent too.
  Array v_offsets, out_offsets;                      // Only while run_moved() runs.
  std::vector<uint8_t> tile_map;
  int32_t status = 0;  // As a GPU left it, if the case has a fault.
};

// One tensor, and its places in the C structs.
struct Field {
  enum Role { kMask, kInput, kSaved, kForwardResult, kBackwardInput, kGradient };

  bool is_written_by(fulmen_pass pass) const {
    return pass == FULMEN_FORWARD ? role == kSaved || role == kForwardResult : role == kGradient;
  }
  char* pointer(const fulmen_arguments& arguments) const;
  void point(fulmen_arguments& arguments, void* data) const;

  const char* name;
  Array Attention::*array;
  fulmen_layout fulmen_problem::*layout;
  size_t pointer_offset;
  int rank;
  Role role;
};

std::span<const Field> fields();

// Runs on a misaligned workspace full of NaN, and throws if the library refuses or leaves it.
void run(const fulmen_problem& problem, fulmen_arguments arguments);

// The values of FULMEN_CPU_ISA that this processor must take.
std::vector<std::string> instruction_sets();

}  // namespace fulmen::conformance
