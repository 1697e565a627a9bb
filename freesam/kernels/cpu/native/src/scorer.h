// The dot products of a tile of queries with some vectors: a head's keys, or a table of positions.
#pragma once

#include "tiles.h"

namespace freesam {

template <class Kind>
struct Scorer {
  int64_t size, words = round_up(size, larger(Kind::ROWS, Kind::DEPTH)) / Kind::CHANNELS;
  float limit = IS_INT8<Kind> ? 127 : limit_for(words * Kind::CHANNELS);
  Rows vectors, query_rows;
  Columns queries;

  Scorer(Arena& arena, int64_t size, int64_t count)
      : size(size),
        vectors(arena, round_up(count, Kind::ROWS), words),
        query_rows(arena, QUERIES, round_up(words, LANES)) {
    queries.words = arena.take<int32_t>(words * QUERIES);
  }

  // vector(i) is null for one of zeros.
  template <class Source>
  void set_vectors(int64_t count, Source vector) {
    pack(vectors, count, round_up(count, Kind::ROWS), vector, 1);
  }

  // query(lane) gives each of the first `lanes` queries.
  template <class Source>
  void set_queries(int64_t lanes, Source query, float factor = 1) {
    pack(query_rows, lanes, QUERIES, query, factor);
    to_columns<Kind>(query_rows, QUERIES, words, queries);
  }

  // For `count` vectors from `first` on, into `to` [count][QUERIES], as `multiply` gives them.
  void score(int64_t first, int64_t count, float* to) const {
    multiply<Kind>(vectors, first, round_up(count, Kind::ROWS), queries, words, to);
  }

 private:
  template <class Source>
  void pack(const Rows& to, int64_t count, int64_t padded, Source vector, float factor) {
    for (int64_t row = 0; row < padded; row++) {
      const float* from = row < count ? vector(row) : nullptr;
      pack_row<Kind>(from, from ? size : 0, limit, to, row, words, factor);
    }
  }
};

}  // namespace freesam
