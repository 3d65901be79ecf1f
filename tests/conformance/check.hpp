// All that a problem must pass.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "conformance/attention.hpp"

namespace fulmen::conformance {

// Runs one pass, and returns its kernel's name.
using RunPass = std::function<std::string(Attention&, fulmen_pass)>;

std::string run_on_cpu(Attention& attention, fulmen_pass pass);

void require(bool holds, const std::string& otherwise);

// Throws at the first fault. Returns the names of the GPU kernels that had work to do. `announce`
// is told when a slow step of its own starts.
std::vector<std::string> check_case(
    const Case& c, bool on_gpu, const RunPass& run_pass,
    const std::function<void(const char*)>& announce = [](const char* /*step*/) {});

}  // namespace fulmen::conformance
