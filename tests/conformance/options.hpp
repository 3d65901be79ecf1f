// A command line of NAME=VALUE words, of which the last of a name holds. A mistake in one throws
// std::invalid_argument.
#pragma once

#include <map>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace fulmen::conformance {

class Options {
 public:
  Options(int count, char** words) {
    for (const std::string word : std::vector(words + 1, words + count)) {
      const size_t sign = word.find('=');
      if (sign == std::string::npos) throw std::invalid_argument(word + " is not NAME=VALUE");
      unread_[word.substr(0, sign)] = word.substr(sign + 1);
    }
  }

  template <class T>
  std::vector<T> list(const std::string& name) {
    const auto option = unread_.extract(name);
    std::vector<T> values;
    std::istringstream items(option.empty() ? "" : option.mapped() + ",");
    for (std::string item; std::getline(items, item, ',');) {
      std::istringstream text(item);
      if (T value{}; text >> value && text.peek() == EOF) {
        values.push_back(value);
      } else {
        throw std::invalid_argument(name + " cannot be '" + option.mapped() + "'");
      }
    }
    return values;
  }

  template <class T>
  std::optional<T> one(const std::string& name) {
    const std::vector<T> values = list<T>(name);
    if (values.size() > 1) throw std::invalid_argument(name + " takes one value");
    return values.empty() ? std::nullopt : std::optional<T>(values[0]);
  }

  int count(const std::string& name, int otherwise) {
    const int value = one<int>(name).value_or(otherwise);
    if (value < 0) throw std::invalid_argument(name + " cannot be negative");
    return value;
  }

  void finish() const {
    if (!unread_.empty()) throw std::invalid_argument("unknown option " + unread_.begin()->first);
  }

 private:
  std::map<std::string, std::string> unread_;
};

}  // namespace fulmen::conformance
