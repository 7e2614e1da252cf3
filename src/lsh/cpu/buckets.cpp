#include "lsh/cpu/buckets.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>

namespace warpgather::lsh {
namespace {

constexpr int kMostDigitBits = 11;

struct Coded {
  int32_t code;
  int32_t token;
};

// A stable radix sort of the tokens that have a bucket, to and fro between the halves of `room`.
std::span<const Coded> sorted_by_code(std::span<const int32_t> codes, int64_t capacity,
                                      Coded* room) {
  Coded* items = room;
  Coded* spare = room + codes.size();
  size_t count = 0;
  for (size_t token = 0; token < codes.size(); ++token) {
    items[count] = {codes[token], static_cast<int32_t>(token)};
    count += static_cast<size_t>(codes[token] != kNoBucket);
  }
  const auto bits = static_cast<int>(std::bit_width<uint64_t>((capacity - 1) | 1));
  const auto digit_bits = static_cast<int>(ceil_div(bits, ceil_div(bits, kMostDigitBits)));
  const int32_t digits = 1 << digit_bits;
  for (int shift = 0; shift < bits; shift += digit_bits) {
    const auto digit = [&](const Coded& item) { return item.code >> shift & (digits - 1); };
    std::array<int32_t, size_t{1} << kMostDigitBits> storage;
    const std::span places(storage.data(), digits);
    std::ranges::fill(places, 0);
    for (const Coded& item : std::span(items, count)) ++places[digit(item)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
    for (const Coded& item : std::span(items, count)) spare[places[digit(item)]++] = item;
    std::swap(items, spare);
  }
  return {items, count};
}

// The run of equal codes that starts at `first`.
Run run_at(std::span<const Coded> items, int32_t first) {
  size_t end = first + 1;
  while (end < items.size() && items[end].code == items[first].code) ++end;
  return {.first = first, .count = static_cast<int32_t>(end) - first};
}

}  // namespace

int64_t match_scratch_bytes(const Problem& problem) {
  return int64_t{2} * problem.all_tokens() * static_cast<int64_t>(sizeof(Coded));
}

int64_t most_matches(const Problem& problem) {
  return std::min<int64_t>(
      {problem.capacity, problem.parties[kQueries].tokens, problem.parties[kKeys].tokens});
}

int32_t match_buckets(const Problem& problem, int32_t* const (&codes)[2], Match* matches,
                      std::byte* scratch) {
  std::array<std::span<const Coded>, 2> sorted;
  auto* room = reinterpret_cast<Coded*>(scratch);
  for (const int side : {kQueries, kKeys}) {
    const size_t tokens = problem.parties[side].tokens;
    sorted[side] = sorted_by_code({codes[side], tokens}, problem.capacity, room);
    std::ranges::transform(sorted[side], codes[side], &Coded::token);
    room += 2 * tokens;
  }

  const auto [queries, keys] = sorted;
  int32_t count = 0;
  for (int32_t query = 0, key = 0; query < std::ssize(queries) && key < std::ssize(keys);) {
    if (queries[query].code < keys[key].code) {
      ++query;
    } else if (queries[query].code > keys[key].code) {
      ++key;
    } else {
      const Match& match = matches[count++] = {{run_at(queries, query), run_at(keys, key)}};
      query += match.runs[kQueries].count;
      key += match.runs[kKeys].count;
    }
  }
  return count;
}

}  // namespace warpgather::lsh
