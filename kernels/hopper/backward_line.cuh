// The key tiles that add to one tile of dQ form a line. The first stores the sums, those after it
// add to them, and the last reads them and writes dQ.
//
// In the order of the keys, a key tile waits only for one with an earlier ticket. In that of
// arrival, it waits only for work that is under way. Either way, some block can always go on.
#pragma once

#include "hopper/backward_items.cuh"

namespace fulmen::hopper::backward {

enum class Role : int32_t { kNothing, kAlone, kFirst, kMiddle, kLast };

// What the loader tells the warps that deal with a step's dQ. With no line, only `record` is set.
struct Share {
  Role role;
  int32_t record;
  int32_t needed;  // The shares that must have landed before this one.
  int32_t head;
  int32_t first_query;

  FULMEN_INLINE Role uniform_role() const {
    return static_cast<Role>(ptx::uniform(static_cast<int>(role)));
  }
};
constexpr int kShareStages = 4;

// Takes the item's place in the line of those that add to a step's dQ. The whole warp calls it.
FULMEN_INLINE void take_place(Share& share, const BackwardParameters& p, const Item& item,
                              const Step& step, bool by_key) {
  share.record = step.record(p, item);
  if constexpr (!kInLine) return;
  share.head = step.place(item).head;
  share.first_query = step.place(item).token;
  RecordHeader& header = record_at(p, share.record).front.header;
  const int visitors = header.visitors;
  // Ranges and maps can leave a tile in the middle of an item's walk without a key of it.
  const bool has_holes = kConfig.ranges || (kFeatures.mapped && !kSkips);
  const bool sees =
      !has_holes || !intersect(header.any, {item.first_key, item.first_key + kKeyTile}).empty();
  int earlier = -1;
  if (sees && by_key) earlier = item.first_key / kKeyTile - header.any.begin / kKeyTile;
  if (sees && !by_key && ptx::lane() == 0) earlier = take_number(header.arrivals);
  earlier = ptx::uniform(earlier);
  const bool is_last = earlier == visitors - 1;
  share.needed = shares_needed(p, earlier, is_last);
  // More come than were counted only if offsets decrease, or the tile map holds garbage.
  share.role = earlier < 0 || earlier >= visitors ? Role::kNothing
               : earlier == 0                     ? (is_last ? Role::kAlone : Role::kFirst)
                                                  : (is_last ? Role::kLast : Role::kMiddle);
}

}  // namespace fulmen::hopper::backward
