// The one exception type of the library. The C ABI turns it into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "fulmen/fulmen.h"

namespace fulmen {

class Failure : public std::runtime_error {
 public:
  Failure(fulmen_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  fulmen_status status() const { return status_; }

 private:
  fulmen_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(fulmen_status status,
                                                       const Parts&... parts) {
  throw Failure(status, concat(parts...));
}

}  // namespace fulmen
