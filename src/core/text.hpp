// Building messages.
#pragma once

#include <array>
#include <cstdint>
#include <locale>
#include <sstream>
#include <string>

#include "foveal/error.hpp"

namespace foveal {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // Kernel source is built here too: no digit grouping.
  (text << ... << parts);
  return text.str();
}

template <class Range>
std::string join(const Range& items, const char* separator = ", ") {
  std::string text;
  const char* before = "";
  for (const auto& item : items) {
    text += concat(before, item);
    before = separator;
  }
  return text;
}

inline std::string bracketed(const std::array<int64_t, 4>& values) {
  return concat("[", join(values), "]");
}

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

}  // namespace foveal
