#include "conformance/check.hpp"

#include <optional>
#include <stdexcept>

#include "conformance/cache.hpp"
#include "conformance/invariance.hpp"
#include "conformance/moved.hpp"
#include "conformance/reference.hpp"
#include "fulmen/fulmen.hpp"
#include "problem/error.hpp"

namespace fulmen::conformance {
namespace {

void require_none(const std::string& breach) { require(breach.empty(), breach); }

void require_same_bits(const Attention& a, const Attention& b, const char* otherwise) {
  for (const Field& field : fields()) {
    require(a.*field.array == b.*field.array, concat(otherwise, " ", field.name));
  }
}

void require_same_inputs(const Attention& before, const Attention& after, fulmen_pass pass) {
  const bool appends = after.new_k.is_present();
  for (const Field& field : fields()) {
    const bool is_cache = field.array == &Attention::k || field.array == &Attention::k_tail ||
                          field.array == &Attention::v;
    if (field.is_written_by(pass) || field.role == Field::kGradient || (appends && is_cache)) {
      continue;
    }
    require(before.*field.array == after.*field.array, concat(field.name, " was written"));
  }
  if (appends) require_none(compare_caches(before, after));
  require(pass == FULMEN_FORWARD || before.tile_map == after.tile_map, "the tile map was written");
}

std::vector<std::string> run_passes(Attention& attention, const RunPass& run_pass) {
  std::vector<std::string> kernels;
  for (const fulmen_pass pass : {FULMEN_FORWARD, FULMEN_BACKWARD}) {
    if (pass == FULMEN_BACKWARD && !attention.c.has_backward()) break;
    const Attention before = attention;
    const auto run = [&](Attention& a) { return run_pass(a, pass); };
    const bool moves = attention.c.moves_v || attention.c.moves_out;
    kernels.push_back(moves ? run_moved(attention, run) : run(attention));
    require_same_inputs(before, attention, pass);
  }
  return kernels;
}

void require_refusal(Attention& attention, const RunPass& run_pass) {
  const Attention before = attention;
  try {
    run_pass(attention, FULMEN_FORWARD);
  } catch (const Error& error) {
    require(error.status() == FULMEN_INVALID_ARGUMENT, error.what());
    return require_same_bits(before, attention, "a refused run wrote");
  }
  require(false, "a bad value was not refused");
}

// The results of the sequence with the fault may be anything, so they become those of no sequence.
void require_report(Attention& a) {
  const int32_t bit = required_status(a);
  require((a.status & bit) == bit, concat("the status word is ", a.status, ", without ", bit));
  const Sequence sequence = a.c.sequences().at(a.c.cache.spoilt);
  for (int token = 0; token < sequence.queries; ++token) {
    const int64_t place = sequence.first_query + token;
    a.out.narrowed({sequence.batch, place}, [&] { a.out.fill([](Index /*index*/) { return 0; }); });
    for (int head = 0; head < a.c.heads; ++head) {
      a.lse.set({sequence.batch, head, place}, -kInfinity);
      a.row_max.set({sequence.batch, head, place}, -kInfinity);
      a.row_sum.set({sequence.batch, head, place}, 0);
    }
  }
}

}  // namespace

std::string run_on_cpu(Attention& attention, fulmen_pass pass) {
  pass == FULMEN_FORWARD ? attention.forward() : attention.backward();
  return "cpu";
}

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

std::vector<std::string> check_case(const Case& c, bool on_gpu, const RunPass& run_pass,
                                    const std::function<void(const char*)>& announce) {
  Attention attention(c);
  poison_unused_rows(attention);
  const bool has_fault = c.cache.fault != Fault::kNone;
  if (has_fault && !on_gpu) {
    require_refusal(attention, run_pass);
    return {};
  }
  std::optional<Attention> twin;
  if (c.deterministic) twin = attention;
  const std::optional<Sequence> sequence = c.batch_invariant ? choose_sequence(c) : std::nullopt;
  std::optional<Attention> alone;
  if (sequence) alone = isolate(attention, *sequence);

  std::vector<std::string> kernels = run_passes(attention, run_pass);
  if (!on_gpu || !c.has_work()) kernels.clear();
  if (twin) {
    run_passes(*twin, run_pass);
    require_same_bits(*twin, attention, "a deterministic run did not repeat");
  }
  if (alone) run_pass(*alone, FULMEN_FORWARD);
  announce("the reference");
  if (has_fault) require_report(attention);
  const Device device = on_gpu ? gpu_of(kernels.empty() ? "" : kernels[0]) : Device::kCpu;
  require_none(compare_with_reference(attention, device));
  if (sequence && alone) require_none(compare_with_alone(attention, *sequence, *alone));
  return kernels;
}

}  // namespace fulmen::conformance
