// The pattern that dropout draws. Counts must lie within five standard deviations of their means.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "api/support.hpp"
#include "common/dropout.h"

namespace fulmen::test {
namespace {

using Bits = std::vector<uint8_t>;

constexpr fulmen_pattern kSquare{sizeof kSquare, 0.5, 7, 0, 0, 0, 0, 256, 256};

template <class Field>
fulmen_pattern with(Field fulmen_pattern::*field, std::type_identity_t<Field> value,
                    fulmen_pattern pattern = kSquare) {
  pattern.*field = value;
  return pattern;
}

Bits draw(const fulmen_pattern& pattern) {
  Bits kept(static_cast<size_t>(pattern.queries) * pattern.keys, 9);
  check(fulmen_dropout_pattern(&pattern, kept.data()));
  return kept;
}

void expect_share(size_t count, size_t trials, double probability) {
  const auto n = static_cast<double>(trials);
  EXPECT_NEAR(static_cast<double>(count), n * probability,
              5 * std::sqrt(n * probability * (1 - probability)));
}

// Independent fair bits agree half of the time.
void expect_independent(const Bits& a, const Bits& b) {
  size_t equal = 0;
  for (size_t i = 0; i < a.size(); ++i) equal += a[i] == b[i] ? 1 : 0;
  expect_share(equal, a.size(), 0.5);
}

// Philox4x32 with 7 rounds, on a counter and a key of 0.
constexpr std::array<uint32_t, 4> kKnownAnswer{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48};

TEST(Pattern, PhiloxGivesItsKnownAnswer) {
  uint32_t x[4] = {};
  philox(x, 0, 0);
  EXPECT_THAT(x, testing::ElementsAreArray(kKnownAnswer));
}

// A saved seed must give the same pattern in every release. At one half, a weight is kept if the
// top bit of its byte is set.
TEST(Pattern, TheFirstGroupIsTheKnownAnswer) {
  const Bits kept = draw({sizeof kSquare, 0.5, 0, 0, 0, 0, 0, 16, 16});
  constexpr std::array kPositions{0, 1, 8, 9};
  for (int i = 0; i < 4; ++i) {
    for (int j = 0; j < 4; ++j) {
      EXPECT_EQ(kept.at(kPositions.at(i) * 16 + kPositions.at(j)),
                kKnownAnswer.at(j) >> (8 * i + 7) & 1);
    }
  }
}

// Rounding to a 256th would put each but the ends over five standard deviations out.
TEST(Pattern, TheRateIsTheProbability) {
  for (const double dropout : {0.0, 0.0005, 0.002, 0.0995, 0.9005, 0.9985, 1.0}) {
    const Bits kept = draw({sizeof kSquare, dropout, 3, 0, 0, 0, 0, 1024, 1024});
    SCOPED_TRACE(dropout);
    expect_share(std::count(kept.begin(), kept.end(), 1), kept.size(), 1 - dropout);
  }
}

TEST(Pattern, EveryBitOfTheHeadTheSeedAndTheOffsetGivesAnother) {
  const fulmen_pattern small{sizeof kSquare, 0.5, 0, 0, 0, 0, 0, 32, 64};
  const Bits first = draw(small);
  for (int bit = 0; bit < 63; ++bit) {
    SCOPED_TRACE(bit);
    expect_independent(first, draw(with(&fulmen_pattern::head, int64_t{1} << bit, small)));
    expect_independent(first, draw(with(&fulmen_pattern::seed, uint64_t{1} << bit, small)));
    expect_independent(first, draw(with(&fulmen_pattern::seed_offset, uint64_t{1} << bit, small)));
  }
}

TEST(Pattern, TheNextOffsetIsNotTheNextHeadOrSeed) {
  const Bits next = draw(with(&fulmen_pattern::seed_offset, 1));
  expect_independent(next, draw(with(&fulmen_pattern::head, 1)));
  expect_independent(next, draw(with(&fulmen_pattern::seed, 8)));
}

// Steps of 1, 8 and 9 stay inside one Philox block, whose weights share the rounding of the rate.
TEST(Pattern, NeighboursAreIndependent) {
  const fulmen_pattern square = with(&fulmen_pattern::dropout, 0.502);
  const Bits first = draw(square);
  for (const int down : {0, 1, 2, 8, 16}) {
    for (const int across : {0, 1, 2, 9, 16}) {
      if (down + across == 0) continue;
      expect_independent(first, draw(with(&fulmen_pattern::first_query, down,
                                          with(&fulmen_pattern::first_key, across, square))));
    }
  }
}

TEST(Pattern, ARectangleIsPartOfTheWhole) {
  const Bits whole = draw(kSquare);
  const Bits part = draw({sizeof kSquare, 0.5, 7, 0, 0, 13, 27, 5, 41});
  for (size_t i = 0; i < part.size(); ++i) {
    ASSERT_EQ(part[i], whole[(13 + i / 41) * 256 + 27 + i % 41]);
  }
}

// A head of 65,536 x 65,536 has 2^32 scores, where a 32-bit count of them starts again.
TEST(Pattern, NothingRepeatsAfterTwoToTheThirtyTwoScores) {
  for (const int corner : {0, 65536 - 256}) {
    const fulmen_pattern square =
        with(&fulmen_pattern::first_query, corner, with(&fulmen_pattern::first_key, corner));
    const Bits first = draw(square);
    expect_independent(first, draw(with(&fulmen_pattern::head, 1, square)));
    expect_independent(first, draw(with(&fulmen_pattern::first_query, corner + 65536, square)));
    expect_independent(first, draw(with(&fulmen_pattern::first_key, corner + 65536, square)));
  }
}

TEST(Pattern, ABadRequestIsRefusedAndNothingIsWritten) {
  Bits kept(size_t{256} * 256, 9);
  const auto drawing = [&](const fulmen_pattern& pattern) {
    return [&kept, pattern] { check(fulmen_dropout_pattern(&pattern, kept.data())); };
  };
  EXPECT_THAT(drawing(with(&fulmen_pattern::dropout, kNan)), Refuses("dropout is nan"));
  EXPECT_THAT(drawing(with(&fulmen_pattern::head, -1)), Refuses("head is -1"));
  EXPECT_THAT(drawing(with(&fulmen_pattern::keys, -1)), Refuses("has -1 keys"));
  EXPECT_THAT(drawing(with(&fulmen_pattern::first_query, INT32_MAX)), Refuses("256 queries from"));
  EXPECT_THAT(drawing(with(&fulmen_pattern::size, 0)), Refuses("pattern->size is 0"));
  EXPECT_EQ(kept, Bits(kept.size(), 9));
  EXPECT_THAT([] { check(fulmen_dropout_pattern(&kSquare, nullptr)); }, Refuses("kept is null"));
}

}  // namespace
}  // namespace fulmen::test
