#include "core/cache_faults.hpp"

#include <bit>

#include "core/text.hpp"
#include "foveal/cache.hpp"

namespace foveal::cache {

void check_owners_books(const ClaimPass& pass) {
  for (int i = 0; i < pass.sequences.count; ++i) {
    const Objection objection = objection_to(pass, i);
    const auto refuse = [&](ErrorCode code, const char* before, const auto&... after) {
      fail(code, kOwnersOperation, ": sequence ", i, before, objection.figure, after...,
           " The cache is as it was.");
    };
    using enum ErrorCode;
    switch (objection.fault) {
      case Fault::none:
        break;
      case Fault::no_room:
        return refuse(cache_full, " would have ", " tokens, but has room for ", pass.ledger.room,
                      ". Use a larger cache.");
      case Fault::no_position:
        return refuse(invalid_argument, " has ",
                      " tokens, and its new ones lie past the rotary tables. Pass longer ones.");
      case Fault::bad_row:
        return refuse(invalid_argument, " has row ", ". Name one that the cache has.");
      case Fault::bad_offsets:
        return refuse(invalid_argument, " starts at ", ". Keep that between 0 and its length.");
      case Fault::bad_page:
        return refuse(invalid_argument, " has page ", ". Name a page for every new token.");
      default:
        return refuse(invalid_argument, " has a length of ", ". Keep it between 0 and ",
                      pass.ledger.room, ".");
    }
  }
}

void report(LedgerHead& head) {
  const auto status = std::bit_cast<Status>(head);
  head = {head.used_pages};
  check(status);
}

void check(const Status& status) {
  const auto head = std::bit_cast<LedgerHead>(status);
  const auto refuse = [&](ErrorCode code, const auto&... parts) {
    fail(code, kOperation, ": ", parts..., " The cache is as it was before that call.");
  };
  const int sequence = head.sequence, figure = head.figure;
  using enum ErrorCode;
  switch (head.fault) {
    case Fault::none:
      return;
    case Fault::no_room:
      return refuse(cache_full, "sequence ", sequence, " of a call would have ", figure,
                    " tokens, beyond max_tokens. Truncate it, or use a larger cache.");
    case Fault::no_pages:
      return refuse(cache_full, "a call needs ", figure, " more pages than the ", head.used_pages,
                    " in use, and so many are not free. Truncate a sequence, or use more pages.");
    case Fault::bad_row:
      return refuse(invalid_argument, "sequences[", sequence, "] is ", figure,
                    ". Name one that the cache has.");
    case Fault::repeated_row:
      return refuse(invalid_argument, "sequences holds ", figure,
                    " twice. Name each at most once.");
    case Fault::bad_offsets:
      return refuse(invalid_argument, "cu_seqlens holds ", figure, " for sequence ", sequence,
                    ". Pass offsets that do not fall, and lie within the tokens.");
    case Fault::bad_length:
      return refuse(invalid_argument, "the length of sequence ", sequence, " of a call is ", figure,
                    ". Keep lengths between 0 and max_tokens.");
    case Fault::bad_page:
      return refuse(invalid_argument, "sequence ", sequence, " of a call has page ", figure,
                    ", which the cache lacks. Do not write to its page_table.");
    case Fault::no_position:
      break;
  }
  refuse(invalid_argument, "the ledger is damaged. Use a new cache.");
}

}  // namespace foveal::cache
