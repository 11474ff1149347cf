// The device headers, built into the library by cmake/embed_sources.cmake.
#pragma once

#include <span>

namespace foveal::cuda {

struct EmbeddedSource {
  const char* name;  ///< As an #include spells it.
  const char* text;
};

[[nodiscard]] std::span<const EmbeddedSource> embedded_sources();

/// SHA-256 of every name and text, in hexadecimal.
[[nodiscard]] const char* embedded_sources_digest();

}  // namespace foveal::cuda
