// A case's KV cache: its tensors, and what a run must make of them, written from fulmen.h.
#pragma once

#include <string>
#include <vector>

#include "conformance/attention.hpp"

namespace fulmen::conformance {

// Makes k, k_tail, v and the tensors that say where the keys lie. Pages are shuffled, entries of
// the table that no sequence uses hold garbage, and so do all slots but those of the old keys.
void make_cache(Attention& attention);

// Makes new_k, new_k_tail, new_v, new_offsets and the rotary tensors.
void make_new_tokens(Attention& attention);

// The place of key j of a sequence in k or v. Its head and column are 0.
Index find_key(const Attention& attention, int sequence, int j);

// The keys of each sequence in k, with its tail, or in v, as [sequences, keys, heads, dim].
Values gather_keys(const Attention& attention, bool of_v);

// `q` holds q with its tail.
void rotate_queries(const Attention& attention, Values& q);

// Whether the run has put the right values in the appended slots, and changed no other byte of the
// cache. Returns the first breach, or "".
std::string compare_caches(const Attention& before, const Attention& after);

// The bit of the status word that the case's fault must set. It is 0 if there is none, or if it is
// a bad page that the run has no need of.
int32_t required_status(const Attention& attention);

}  // namespace fulmen::conformance
