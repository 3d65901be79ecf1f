#include "gpu/decode/decoder.hpp"

#include "problem/error.hpp"

namespace fulmen::decode {

int32_t most_queries(const Problem&, const gpu::DeviceProperties&) { return 0; }

Decoder::Decoder(const Problem&, const gpu::DeviceProperties&, int32_t) {
  fail(FULMEN_UNSUPPORTED, "the decode kernels take no problem yet.");
}

size_t Decoder::workspace_bytes() const { return 0; }
void Decoder::load(const gpu::DeviceScope&) const {}
void Decoder::launch(const Operands&, const fulmen_arguments&, void*, uint32_t*) const {}

}  // namespace fulmen::decode
