// Resizes a sharded table: the ranks agree on a plan, and then move one array at a time by it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/rows/resize_plan.hpp"
#include "lockstep/detail/rows/row_exchange.hpp"

namespace lockstep::detail {

/// What a rank tells the others in a resize.
struct resize_header {
  row_header table;
  std::uint64_t appended;
  std::uint64_t survivors;
  std::uint64_t clones;
};

/// What a rank tells the others before an array moves.
struct move_header {
  std::uint64_t width;  ///< 0 from a rank that has no rows before or after, and so cannot know.
  std::uint64_t type;
  std::uint64_t zeroes_clones;
  // The greater of the rows that it sends and that it receives.
  std::uint64_t survivors;
  std::uint64_t clones;
};

/// sparse.hpp gives the contract of each call.
template <class Device>
class row_resizer {
 public:
  using stream_type = typename Device::stream_type;

  explicit row_resizer(row_exchange<Device>& exchange) noexcept : exchange_(exchange) {}

  const resize_plan& resize(const tensor_view& copies, std::uint64_t appended, stream_type stream, call_site site) {
    require_moved("resize");
    require_copies(copies);
    exchange_.run(stream, site, [&] { plan_ = agree_on_plan(copies, appended); });
    const resize_plan& now = *plan_;
    extent().rows = now.rows();
    extent().awaits_move = now.moves_rows();
    results_.clear();
    return now;
  }

  void move(const tensor_view& from, const tensor_view& to, bool zeroes_clones, stream_type stream, call_site site) {
    const resize_plan& now = plan("move_rows");
    const move_header own{width_of(now, from, to), static_cast<std::uint64_t>((to.size() != 0 ? to : from).type()),
                          zeroes_clones ? 1U : 0U, std::max(now.survivors().sent_count, now.survivors().received_count),
                          std::max(now.clones().sent_count, now.clones().received_count)};
    exchange_.run(stream, site, [&] {
      refuse_second_move(from);
      const move_header all = agree_on_array(own);
      const std::size_t row_bytes = all.width * size_of(static_cast<dtype>(all.type));
      device().copy(to.data(), from.data(), now.local_in_place() * row_bytes);
      send_along(now.survivors(), all.survivors, from, to, row_bytes);
      if (!zeroes_clones) send_along(now.clones(), all.clones, from, to, row_bytes);
      const std::size_t filled = zeroes_clones ? now.local_survivors() : now.local_with_origin();
      device().fill(static_cast<char*>(to.data()) + filled * row_bytes, 0, (now.local_after() - filled) * row_bytes);
      remember_result(from, to);
    });
    extent().awaits_move = false;
  }

  std::optional<std::uint64_t> old_row(std::size_t local) const {
    const resize_plan& now = plan("old_row");
    if (local >= now.local_after()) {
      exchange_.refuse("has ", counted(now.local_after(), "row"), " on this rank, but old_row got ", local,
                       "; pass a local row");
    }
    return now.origin(local);
  }

  std::optional<std::uint64_t> new_row(std::uint64_t old) const {
    const resize_plan& now = plan("new_row");
    if (old >= now.old_rows()) {
      exchange_.refuse("had ", counted(now.old_rows(), "row"), " before its last resize, but new_row got ", old,
                       "; pass a row as it was numbered then");
    }
    return now.renumbered(old);
  }

  void require_moved(const char* call) const {
    if (!extent().awaits_move) return;
    exchange_.refuse("got a call of ", call,
                     ", but the rows of its last resize have not moved; call move_rows for each of its arrays first");
  }

 private:
  /// Of rows and their numbers, in each direction, beyond a row for each peer.
  static constexpr std::size_t chunk_bytes = std::size_t{4} << 20U;

  Device& device() const noexcept { return exchange_.device(); }
  table_extent& extent() const noexcept { return *exchange_.extent(); }

  const resize_plan& plan(const char* call) const {
    // The sizes differ if a checkpoint has filled the table since.
    if (!plan_ || plan_->rows() != extent().rows)
      exchange_.refuse("got a call of ", call, ", but has not been resized; call resize first");
    return *plan_;
  }

  void require_copies(const tensor_view& copies) const {
    if (!copies.defined()) return;
    if (copies.memory() != memory_kind::host || copies.data() == nullptr) exchange_.require_memory("copies", copies);
    const std::size_t rows = extent().local_rows();
    if (copies.size() == rows && (rows == 0 || (copies.type() == dtype::u8 && is_row_major(copies)))) return;
    exchange_.refuse("got copies of ", describe(copies), ", but has ", counted(rows, "row"),
                     " on this rank; pass one uint8 or boolean for each");
  }

  /// Gives each rank's `count` values, one rank after another. Waits for the device.
  template <class T>
  std::vector<T> gather(const T* own, std::size_t count) {
    const std::size_t bytes = count * sizeof(T);
    std::vector<T> all(count * exchange_.ranks());
    const partition parts =
        strided(bytes, static_cast<int>(exchange_.ranks()), all.size() * sizeof(T), received_offsets_);
    char* out = outgoing_.fit(device(), bytes);
    char* in = incoming_.fit(device(), parts.total());
    device().store(out, own, bytes);
    exchange_.comm().all_gather(exchange_.context(), out, {in, parts.total(), dtype::u8}, parts);
    device().load(all.data(), in, parts.total());
    return all;
  }

  resize_plan agree_on_plan(const tensor_view& copies, std::uint64_t appended) {
    const std::size_t rows = extent().local_rows();
    std::vector<std::uint8_t> own;
    resize_header header{exchange_.own_header(), appended, rows, 0};
    if (copies.size() != 0) {
      own.resize(rows);
      copies.memory() == memory_kind::host ? copy_bytes(own.data(), copies.data(), rows)
                                           : device().load(own.data(), copies.data(), rows);
      for (const std::uint8_t count : own) count == 0 ? --header.survivors : header.clones += count - 1U;
    }
    resize_plan next = start_plan(gather(&header, 1));
    if (next.only_appends()) return next;

    // Every rank reads every rank's counts, since it may be asked for the new number of any row.
    own.resize(rows, 1);
    own.resize(exchange_.rows_per_way());
    const std::size_t ranks = exchange_.ranks();
    const std::size_t most = divide_rounding_up(chunk_bytes, ranks);
    for (std::size_t first = 0; first < own.size(); first += most) {
      const std::size_t count = std::min(most, own.size() - first);
      const std::vector<std::uint8_t> all = gather(&own[first], count);
      for (std::size_t i = 0; i < count; ++i) {
        for (std::size_t rank = 0; rank < ranks; ++rank) next.add(rank, first + i, all[rank * count + i]);
      }
    }
    return next;
  }

  resize_plan start_plan(const std::vector<resize_header>& headers) const {
    std::uint64_t survivors = 0;
    std::uint64_t clones = 0;
    const std::uint64_t appended = headers[0].appended;
    for (std::size_t peer = 0; peer < headers.size(); ++peer) {
      exchange_.require_same_form(peer, headers[peer].table, headers[0].table);
      if (headers[peer].appended != appended) {
        exchange_.fail_on_difference(peer, concat("gets ", counted(headers[peer].appended, "appended row")),
                                     concat(appended), "give every rank the count for the whole table");
      }
      survivors += headers[peer].survivors;
      clones += headers[peer].clones;
    }
    const std::uint64_t most = extent().most_rows();
    if (appended > most || survivors + clones > most - appended) {
      exchange_.refuse("cannot have ", survivors + clones, " rows and ", appended,
                       " appended; the size must be at most 2^59");
    }
    return {extent(), survivors, clones, appended};
  }

  /// The elements in a row of the array, or 0 if this rank has no row to tell by.
  std::size_t width_of(const resize_plan& now, const tensor_view& from, const tensor_view& to) const {
    exchange_.require_memory("the array to move", from);
    exchange_.require_memory("the array to fill", to);
    const std::size_t before = now.local_before();
    const std::size_t after = now.local_after();
    const std::size_t width = before != 0 ? from.size() / before : after != 0 ? to.size() / after : 0;
    if (from.size() != before * width || to.size() != after * width || (width == 0 && before + after != 0)) {
      exchange_.refuse("cannot move ", counted(from.size(), "element"), " into ", to.size(), ": this rank had ",
                       counted(before, "row"), " before the resize, and has ", after,
                       " now. Move each array once, into one of local_rows() rows of the same width");
    }
    if ((before != 0 && after != 0 && from.type() != to.type()) || (before != 0 && !is_row_major(from)) ||
        (after != 0 && !is_row_major(to))) {
      exchange_.refuse("cannot move ", describe(from), " into ", describe(to),
                       "; pass arrays of one dtype, one row after another");
    }
    if (after != 0 && to.read_only())
      exchange_.refuse("must move rows into an array that is const; pass one that is not");
    if (argument_checks::overlap(from, to)) {
      exchange_.refuse("cannot move rows between arrays that overlap; give the new array memory of its own");
    }
    return width;
  }

  /// The array's form, and the most rows that any rank handles.
  move_header agree_on_array(const move_header& own) {
    const std::vector<move_header> headers = gather(&own, 1);
    const auto form = [](const move_header& h) { return concat(h.width, " x ", name_of(static_cast<dtype>(h.type))); };
    const auto mode = [](const move_header& h) { return h.zeroes_clones != 0 ? "new_rows::zero" : "new_rows::copied"; };
    const char* const fix = "move the same arrays in the same order on every rank";
    // Rank 0 has a row if any rank has.
    move_header all = headers[0];
    for (std::size_t peer = 1; peer < headers.size(); ++peer) {
      const move_header& each = headers[peer];
      if (each.width != 0 && (each.width != all.width || each.type != all.type))
        exchange_.fail_on_difference(peer, "moves rows of " + form(each), form(all), fix);
      if (each.zeroes_clones != all.zeroes_clones)
        exchange_.fail_on_difference(peer, concat("moves an array with ", mode(each)), concat("with ", mode(all)), fix);
      all.survivors = std::max(all.survivors, each.survivors);
      all.clones = std::max(all.clones, each.clones);
    }
    return all;
  }

  /// Each round carries the same share of every pair's rows, so no rank's buffers outgrow a chunk, however skewed the
  /// route.
  void send_along(const row_route& route, std::uint64_t busiest, const tensor_view& from, const tensor_view& to,
                  std::size_t row_bytes) {
    const std::uint64_t rows_per_round = divide_rounding_up(chunk_bytes, row_bytes + sizeof(std::uint64_t));
    const std::uint64_t rounds = divide_rounding_up(busiest, rows_per_round);
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const auto take_share = [&](const rows_by_peer& lists, std::vector<std::size_t>& offsets) {
        offsets.assign(1, 0);
        for (const std::vector<std::uint64_t>& list : lists) {
          const std::size_t begin = share_begin(list.size(), round, rounds);
          const std::size_t end = share_begin(list.size(), round + 1, rounds);
          numbers_.insert(numbers_.end(), list.data() + begin, list.data() + end);
          offsets.push_back(offsets.back() + (end - begin) * row_bytes);
        }
        return partition(offsets);
      };
      numbers_.clear();
      const partition sent = take_share(route.sent, sent_offsets_);
      const std::size_t sent_rows = numbers_.size();
      const partition received = take_share(route.received, received_offsets_);

      auto* numbers = device_numbers_.template fit<std::uint64_t>(device(), numbers_.size());
      char* out = outgoing_.fit(device(), sent.total());
      char* in = incoming_.fit(device(), received.total());
      device().store(numbers, numbers_.data(), numbers_.size() * sizeof *numbers);
      exchange_.engine().copy({from.data(), numbers, out, nullptr, sent_rows, row_bytes});
      exchange_.comm().all_to_all(exchange_.context(), {out, sent.total(), dtype::u8}, sent,
                                  {in, received.total(), dtype::u8}, received);
      exchange_.engine().copy({in, nullptr, to.data(), numbers + sent_rows, numbers_.size() - sent_rows, row_bytes});
    }
  }

  /// Waits for the device.
  std::uint64_t checksum(const tensor_view& array) {
    const slice whole = slice_of(array);
    auto* on_device = device_numbers_.template fit<std::uint64_t>(device(), 1);
    device().checksum(only(whole), on_device);
    std::uint64_t sum = 0;
    device().load(&sum, on_device, sizeof sum);
    return sum;
  }

  /// Where the rank has as many rows as before, sizes cannot show that an array is moved twice. An address alone would
  /// not either, as it may have been freed and used again.
  void remember_result(const tensor_view& from, const tensor_view& to) {
    if (from.size() != to.size() || to.size() == 0) return;
    const std::uint64_t sum = checksum(to);
    if (sum != checksum(from)) results_.insert(results_.end(), {reinterpret_cast<std::uintptr_t>(to.data()), sum});
  }

  void refuse_second_move(const tensor_view& from) {
    for (std::size_t i = 0; i < results_.size(); i += 2) {
      if (results_[i] != reinterpret_cast<std::uintptr_t>(from.data()) || results_[i + 1] != checksum(from)) continue;
      exchange_.refuse("got an array that has been moved since the last resize; move each array once");
    }
  }

  row_exchange<Device>& exchange_;
  std::optional<resize_plan> plan_;
  std::vector<std::uint64_t> results_;  // an address and a checksum for each array moved under this plan
  std::vector<std::uint64_t> numbers_;  // of one round's rows: those sent, then those received
  std::vector<std::size_t> sent_offsets_;
  std::vector<std::size_t> received_offsets_;
  growing_buffer<Device> device_numbers_;
  growing_buffer<Device> outgoing_;
  growing_buffer<Device> incoming_;
};

}  // namespace lockstep::detail
