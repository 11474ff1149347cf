// Turns the faults that keeping a cache's books can find into errors.
#pragma once

#include "common/cache_ledger.hpp"

namespace foveal::cache {

/// How messages name a call with Books, and one with Places.
inline constexpr const char* kOperation = "KVCache";
inline constexpr const char* kOwnersOperation = "appending to a cache";

/// For a CPU, before anything is written.
void check_owners_books(const ClaimPass& pass);

/// A CPU reports at once, and so leaves no refusal behind.
void report(LedgerHead& head);

}  // namespace foveal::cache
