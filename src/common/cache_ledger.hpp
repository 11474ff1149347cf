// The books of a cache: each row's length and pages. They lie on the cache's device, and one team
// of threads changes them, wholly or not at all.
//
// A `Team` has kSize members, which all call these functions. They can sync(), and add() to a
// number that they share, which returns what it held before.
#pragma once

#include "common/key_places.hpp"
#include "common/sequences.hpp"

namespace foveal::cache {

enum class Fault {
  none,
  no_room,
  no_pages,
  no_position,
  bad_row,
  repeated_row,
  bad_offsets,
  bad_length,
  bad_page
};

/// The first words of a ledger. A mark for each row follows, then a word for each page.
struct LedgerHead {
  int used_pages;
  Fault fault;  ///< Until it is cleared, nothing is appended: a sequence never has a gap.
  int sequence;
  int figure;  ///< What was asked for, or found.
};

struct Ledger {
  KeyPlaces places;
  int* lengths;
  LedgerHead* head;
  int room;  ///< The tokens that a row may hold.

  [[nodiscard]] FOVEAL_INLINE int& mark(int row) const {
    return reinterpret_cast<int*>(head + 1)[row];
  }

  /// The pages are a stack, free from head->used_pages on. Each is stored less its place there, so
  /// that zeros are a new ledger.
  [[nodiscard]] FOVEAL_INLINE int page_at(int place) const {
    const int inside = clamped(place, 0, places.pages - 1);
    return clamped(i64(mark(places.rows + inside)) + inside, 0, places.pages - 1);
  }
  FOVEAL_INLINE void put_page(int place, int page) const {
    if (places.is_page(place)) mark(places.rows + place) = page - place;
  }

  [[nodiscard]] FOVEAL_INLINE int pages_for(int tokens) const {
    return places.table.present ? (tokens + (1 << places.page_log2) - 1) >> places.page_log2 : 0;
  }
  [[nodiscard]] FOVEAL_INLINE int& entry(int row, int column) const {
    return *reinterpret_cast<int*>(places.table.at(0, 0, row, column));
  }
  [[nodiscard]] FOVEAL_INLINE int length_of(int row) const {
    return clamped(lengths[row], 0, room);
  }
};

/// What the members of a team share. It starts as zeros.
struct Tally {
  int pages, handed_out, faults;
};

/// The faults of one change.
template <class Team>
class Audit {
 public:
  FOVEAL_INLINE Audit(const Ledger& ledger, int count, Tally& tally, int member)
      : ledger_(ledger), count_(count), tally_(tally), member_(member) {}

  template <class Visit>
  FOVEAL_INLINE void for_own_sequences(Visit visit) const {
    for (int i = member_; i < count_; i += Team::kSize) visit(i, ledger_.places.row_of(i, i));
  }

  /// Calls check(sequence, row) for each sequence that has a row of its own.
  template <class Check>
  FOVEAL_INLINE void check_rows(Check check) const {
    const ElementView& index = ledger_.places.index;
    if (member_ == 0 && ledger_.head->fault != Fault::none) tally_.faults = 1;
    if (index.present) for_own_sequences([&](int i, int row) { Team::set(ledger_.mark(row), i); });
    Team::sync();
    for_own_sequences([&](int i, int row) {
      if (index.present && index.integer(i) != row)
        return object(Fault::bad_row, i, index.integer(i));
      if (index.present && ledger_.mark(row) != i) return object(Fault::repeated_row, i, row);
      check(i, row);
    });
    Team::sync();
  }

  FOVEAL_INLINE void object(Fault fault, int sequence, i64 figure) const {
    if (Team::add(tally_.faults, 1) != 0) return;
    ledger_.head->fault = fault;
    ledger_.head->sequence = sequence;
    ledger_.head->figure = clamped(figure, -0x7FFFFFFF, 0x7FFFFFFF);
  }

 private:
  const Ledger& ledger_;
  int count_;
  Tally& tally_;
  int member_;
};

/// Where the new tokens of a sequence go.
struct Claim {
  int first_key;   ///< -1 if the call was refused.
  int first_page;  ///< In the stack, of those that it gains. -1 if the table has them already.
};

/// The books of a cache whose owner keeps them. Its Ledger has only `places` and `room`.
struct OwnersBooks {
  ElementView lengths, starts;  ///< [sequences]
  int new_keys;
  int last_turned;  ///< The longest that a sequence may be for the rotary tables to reach.
};

struct ClaimPass {
  Ledger ledger;
  Sequences sequences;  ///< Their queries are the new tokens.
  Claim* claims;
  ElementView key_lengths;  ///< int32
  OwnersBooks owners;

  [[nodiscard]] FOVEAL_INLINE bool has_ledger() const { return !owners.lengths.present; }

  FOVEAL_INLINE void grant(int sequence, Claim claim, int key_length) const {
    claims[sequence] = claim;
    *reinterpret_cast<int*>(key_lengths.at(0, 0, 0, sequence)) = key_length;
  }

  /// Its queries become NaN, which shows only if each of them sees a key.
  FOVEAL_INLINE void refuse(int sequence, int old) const {
    grant(sequence, {-1, 0},
          smaller(larger(old, sequences.at(sequence).mask.queries), ledger.room));
  }
};

struct Objection {
  Fault fault = Fault::none;
  i64 figure = 0;
};

/// To appending to a sequence in the owner's books.
FOVEAL_INLINE Objection objection_to(const ClaimPass& pass, int sequence) {
  const OwnersBooks& books = pass.owners;
  const KeyPlaces& places = pass.ledger.places;
  const int row = places.row_of(sequence, sequence);
  if (places.index.present && places.index.integer(sequence) != row)
    return {Fault::bad_row, places.index.integer(sequence)};
  const i64 old = books.lengths.integer(sequence);
  if (old < 0 || old > pass.ledger.room) return {Fault::bad_length, old};
  const i64 end = old + books.new_keys;
  if (end > pass.ledger.room) return {Fault::no_room, end};
  if (old > books.last_turned) return {Fault::no_position, old};
  const i64 start = books.starts.present ? books.starts.integer(sequence) : 0;
  if (start < 0 || start > end) return {Fault::bad_offsets, start};
  const int key = places.first_without_page(row, int(old), int(end));
  return key == end ? Objection{} : Objection{Fault::bad_page, places.entry_of(row, key)};
}

template <class Team>
FOVEAL_INLINE void follow_owners_books(const ClaimPass& pass, int member) {
  const OwnersBooks& books = pass.owners;
  for (int i = member; i < pass.sequences.count; i += Team::kSize) {
    if (objection_to(pass, i).fault != Fault::none) {
      pass.refuse(i, 0);
      continue;
    }
    const int old = int(books.lengths.integer(i));
    const int start = books.starts.present ? int(books.starts.integer(i)) : 0;
    pass.grant(i, {old, -1}, old + books.new_keys - start);
  }
}

template <class Team>
FOVEAL_INLINE void keep_books(const ClaimPass& pass, Tally& tally, int member) {
  if (!pass.has_ledger()) return follow_owners_books<Team>(pass, member);
  const Ledger& ledger = pass.ledger;
  const Sequences& sequences = pass.sequences;
  const Audit<Team> audit(ledger, int(sequences.count), tally, member);
  const int used = ledger.head->used_pages;
  audit.check_rows([&](int i, int row) {
    const int old = ledger.lengths[row], added = sequences.at(i).mask.queries;
    const ElementView& offsets = sequences.query_offsets;
    if (offsets.present && offsets.integer(i) + added != offsets.integer(i + 1))
      return audit.object(Fault::bad_offsets, i, offsets.integer(i + 1));
    if (offsets.present && offsets.integer(i) != sequences.at(i).first_query)
      return audit.object(Fault::bad_offsets, i, offsets.integer(i));
    if (old != ledger.length_of(row)) return audit.object(Fault::bad_length, i, old);
    if (added > ledger.room - old) return audit.object(Fault::no_room, i, i64(old) + added);
    if (old > 0 && ledger.places.first_without_page(row, old - 1, old) != old)
      return audit.object(Fault::bad_page, i, ledger.places.entry_of(row, old - 1));
    Team::add(tally.pages, ledger.pages_for(old + added) - ledger.pages_for(old));
  });
  if (member == 0 && tally.pages > ledger.places.pages - used)
    audit.object(Fault::no_pages, 0, tally.pages);
  Team::sync();

  const bool refused = tally.faults != 0;
  audit.for_own_sequences([&](int i, int row) {
    const int old = ledger.length_of(row);
    if (refused) return pass.refuse(i, old);
    const int length = old + sequences.at(i).mask.queries;
    const int gained = ledger.pages_for(length) - ledger.pages_for(old);
    pass.grant(i, {old, used + Team::add(tally.handed_out, gained)}, length);
    ledger.lengths[row] = length;
  });
  if (member == 0 && !refused) ledger.head->used_pages = used + tally.pages;
}

struct TruncationPass {
  Ledger ledger;
  int count;
  ElementView kept;  ///< The most tokens that each sequence keeps.
};

template <class Team>
FOVEAL_INLINE void keep_books(const TruncationPass& pass, Tally& tally, int member) {
  const Ledger& ledger = pass.ledger;
  const Audit<Team> audit(ledger, pass.count, tally, member);
  const int used = ledger.head->used_pages;
  const auto kept = [&](int i, int row) {
    return clamped(pass.kept.integer(i), 0, ledger.length_of(row));
  };
  audit.check_rows([&](int i, int row) {
    if (pass.kept.integer(i) < 0) return audit.object(Fault::bad_length, i, pass.kept.integer(i));
    for (int column = ledger.pages_for(kept(i, row));
         column < ledger.pages_for(ledger.length_of(row)); ++column) {
      const int page = ledger.entry(row, column);
      if (!ledger.places.is_page(page)) return audit.object(Fault::bad_page, i, page);
    }
  });
  if (tally.faults != 0) return;

  audit.for_own_sequences([&](int i, int row) {
    const int length = kept(i, row);
    const int first = ledger.pages_for(length), end = ledger.pages_for(ledger.length_of(row));
    const int place = used - Team::add(tally.pages, end - first) - end;
    for (int column = first; column < end; ++column) {
      ledger.put_page(place + column, ledger.entry(row, column));
      ledger.entry(row, column) = -1;
    }
    ledger.lengths[row] = length;
  });
  Team::sync();
  if (member == 0) ledger.head->used_pages = used - tally.pages;
}

}  // namespace foveal::cache
