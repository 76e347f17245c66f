// Moves a rank's frames to and from every other, in order. It never stops reading, so a send waits only for a rank
// that is stopped or starved; what such a rank has not taken is copied and parked, and the sender goes on.
//
// A thread that expects a frame polls for it, for a short while. The rest of the time a listener sleeps at the
// doorbell.
#pragma once

#include <sched.h>

#include <atomic>
#include <ctime>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "lockstep/detail/remote/network_link.hpp"
#include "lockstep/detail/remote/shm_link.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe. An error in a link or a frame fails the job.
class mailbox {
 public:
  /// On every member, and blocks. `between_hosts` is that of the group that `members` was split from.
  LOCKSTEP_DETAIL_COLD mailbox(group& members, network* between_hosts, std::size_t largest_bytes,
                               frame_receiver& receiver)
      : group_(members),
        monitor_(members.monitor()),
        largest_bytes_(largest_bytes),
        receiver_(receiver),
        hosts_(find_hosts(members)),
        routes_(static_cast<std::size_t>(members.size())) {
    if (hosts_.hosts() == 1) {
      local_ = std::make_unique<shm_link>(members);
      return;
    }
    require_network(between_hosts);
    local_ = std::make_unique<shm_link>(*members.split(hosts_.local()[0], 0, {}, purpose::remote_calls));
    network_ = std::make_unique<network_link>(between_hosts->split(members), hosts_, members.size());
  }

  /// Frames so far, each counted before it leaves and after it has been handed over.
  std::uint64_t sent() const noexcept { return sent_.load(); }
  std::uint64_t received() const noexcept { return received_.load(); }

  /// Returns once the pieces have been read, and waits no longer than `most_seconds` for the peer to take them.
  void send(int peer, span<piece> frame, double most_seconds) noexcept {
    guarded([&] {
      route& to = route_to(peer);
      const std::lock_guard lock(to.sending);
      ++sent_;
      unsent_bytes rest(frame);
      pacing waited{most_seconds};
      // Only between frames may the notes join the stream.
      bool has_moved = to.has_backlog.load(std::memory_order_relaxed) && flush(peer);
      while (true) {
        has_moved |= to.parked.empty() ? write(peer, rest) : write_parked(peer);
        if (rest.left() == 0) return;
        if (!goes_on(to, waited, std::exchange(has_moved, false))) return park(to, rest);
      }
    });
  }

  /// A small frame, which some thread sends soon. It neither waits nor polls, so a receiver may call it.
  void post_note(int peer, std::string_view frame) noexcept {
    guarded([&] {
      route& to = route_to(peer);
      const std::lock_guard lock(to.noting);
      ++sent_;
      to.notes += frame;
      set_backlog(to, true);
    });
    local_->own_bell().ring();
  }

  /// While it is on, senders leave the listener asleep, so its thread must keep polling.
  class attention {
   public:
    explicit attention(mailbox& own) noexcept : mailbox_(own) {}
    attention(const attention&) = delete;
    attention& operator=(const attention&) = delete;
    ~attention() { end(); }

    void begin() noexcept {
      if (!std::exchange(is_on_, true)) others_ = mailbox_.local_->own_bell().pollers.fetch_add(1);
    }

    void end() noexcept {
      if (!std::exchange(is_on_, false)) return;
      doorbell& bell = mailbox_.local_->own_bell();
      bell.pollers.fetch_sub(1);
      if (mailbox_.has_rung()) mailbox_.read(std::unique_lock(mailbox_.reading_));
      mailbox_.flush_all();
      if (mailbox_.backlogs_.load() != 0) bell.rings.advance();
    }

    /// Polls until `done()`, or until nothing has moved for `seconds`. Returns whether it is done.
    template <class Done>
    bool poll_until(const Done& done, double seconds) noexcept {
      begin();
      if (others_ >= most_pollers) return done();
      const bool is_crowded = mailbox_.group_.membership().oversubscribed();
      // The thread that this one waits for may share its core.
      const int polls_between_yields = is_crowded || mailbox_.network_ ? 1 : 128;
      for (double give_up = 0;; ::sched_yield()) {
        for (int turn = 0; turn < polls_between_yields; ++turn) {
          if (done()) return true;
          mailbox_.poll() ? static_cast<void>(give_up = 0) : shm::relax();
        }
        if (done()) return true;
        const double now = monotonic_seconds();
        if (give_up == 0) give_up = now + (is_crowded ? std::min(seconds, 50e-6) : seconds);
        if (now > give_up) return false;
      }
    }

   private:
    static constexpr std::uint32_t most_pollers = 2;

    mailbox& mailbox_;
    bool is_on_ = false;
    std::uint32_t others_ = 0;
  };

  /// The listener's work, until `stop_listening`. It calls `tick` about four times a second.
  LOCKSTEP_DETAIL_COLD void listen(const std::function<void()>& tick) noexcept {
    doorbell& bell = local_->own_bell();
    std::uint64_t frames = 0;
    for (double moved_at = monotonic_seconds(), ticked_at = moved_at;;) {
      const std::uint32_t seen = bell.rings.value.load();
      if (!listens_.load()) return;
      const bool has_moved = read(std::unique_lock(reading_)) | flush_all();  // NOLINT(*-bitwise-instead-of-logical)
      if (has_moved) attention(*this).poll_until([this] { return open_frames_ == 0 && backlogs_ == 0; }, 100e-6);
      const double now = monotonic_seconds();
      if (has_moved || std::exchange(frames, sent() + received()) != frames) moved_at = now;
      if (now - ticked_at >= tick_seconds / 2) {
        ticked_at = now;
        guarded(tick);
      }
      // No doorbell tells of a packet on the network, or of room in a ring.
      const double least_nap = bell.pollers.load() != 0 ? 500e-6 : 50e-6;
      const bool must_poll = (network_ || backlogs_.load() != 0) && !monitor_.failed();
      const double nap = must_poll ? std::clamp((now - moved_at) / 16, least_nap, 4e-3) : tick_seconds;
      naps_long_.store(nap > 500e-6);
      bell.rings.sleep_while(seen, static_cast<long>(nap * 1e9));
    }
  }

  void stop_listening() noexcept {
    listens_.store(false);
    local_->own_bell().rings.advance();
  }

  /// Nothing is received afterwards. Unless it `gives_up`, every member calls it, and it blocks.
  LOCKSTEP_DETAIL_COLD void close(bool gives_up) {
    {
      const std::lock_guard lock(reading_);
      is_closed_ = true;
    }
    if (!network_) return;
    if (gives_up) return network_->give_up();
    call made = group_.call_of({purpose::remote_calls, {}}, operation::connect, {nullptr, 0, dtype::u8});
    const group::logged_scope logged(group_, {&made, 1});
    network_->close(group_);
  }

 private:
  static constexpr double tick_seconds = 0.25;
  /// A rank that takes nothing for this long is not waited for.
  static constexpr double patience_seconds = 0.02;

  struct route {
    std::mutex sending;
    std::list<std::string> parked;
    std::size_t parked_done = 0;  ///< Of the first.
    bool is_stalled = false;

    std::mutex noting;
    std::string notes;
    std::atomic<bool> has_backlog{false};  ///< In either.

    frame_parser parser;
  };

  struct pacing {
    double most_seconds;
    double started = 0;
    double moved_at = 0;
  };

  LOCKSTEP_DETAIL_COLD static host_map find_hosts(group& members) {
    if (members.membership().single_host())
      return {std::vector<std::uint64_t>(static_cast<std::size_t>(members.size())), members.rank()};
    const std::string all = members.decide(operation::exchange, {purpose::remote_calls, {}},
                                           wire_writer().put(members.membership().host()).bytes(),
                                           [](const std::vector<std::string>& parts) {
                                             std::vector<std::uint64_t> keys;
                                             keys.reserve(parts.size());
                                             for (const std::string& each : parts)
                                               keys.push_back(wire_reader(each).get<std::uint64_t>());
                                             return wire_writer().put_list(keys).bytes();
                                           });
    return {wire_reader(all).get_list<std::uint64_t>(), members.rank()};
  }

  LOCKSTEP_DETAIL_COLD void require_network(const network* between_hosts) const {
    if (between_hosts != nullptr && between_hosts->allows_threads()) return;
    monitor_.raise(error(error_kind::usage,
                         between_hosts == nullptr
                             ? "a remote::service spans hosts, and NCCL carries no calls; pass it a communicator from "
                               "ucx::connect or mpi::connect, and then the GPUs' communicator"
                             : "a remote::service on several hosts has threads of its own; ask MPI_Init_thread for "
                               "MPI_THREAD_MULTIPLE, or use ucx::connect"));
  }

  template <class Work>
  void guarded(const Work& work) noexcept {
    try {
      work();
    } catch (const std::exception& failure) {
      monitor_.report(fault_of(failure, group_.job_rank().value()));
    }
  }

  route& route_to(int peer) noexcept { return routes_[static_cast<std::size_t>(peer)]; }

  bool has_rung() const noexcept { return local_->own_bell().rings.value.load() != heard_.load(); }

  bool poll() noexcept {
    const bool has_read = (network_ || has_rung()) && read(std::unique_lock(reading_, std::try_to_lock));
    return flush_all() || has_read;
  }

  bool read(const std::unique_lock<std::mutex>& lock) noexcept {
    if (!lock || is_closed_) return false;
    heard_.store(local_->own_bell().rings.value.load());
    bool has_moved = false;
    guarded([&] {
      if (monitor_.failed()) return;
      has_moved =
          local_->read([this](std::size_t peer, std::string_view bytes) { deliver(hosts_.local()[peer], bytes); });
      if (network_) has_moved |= network_->read([this](int peer, std::string_view bytes) { deliver(peer, bytes); });
    });
    return has_moved;
  }

  /// Counts the frames on their way to the receiver.
  struct counting_receiver final : frame_receiver {
    explicit counting_receiver(mailbox& owner) noexcept : own(owner) {}
    void open_frame(int sender, const frame_header& header, std::string_view body, std::vector<place>& bulk) override {
      own.receiver_.open_frame(sender, header, body, bulk);
    }
    void close_frame(int sender, const frame_header& header) override {
      own.receiver_.close_frame(sender, header);
      ++own.received_;
    }
    mailbox& own;
  };

  void deliver(int peer, std::string_view bytes) {
    frame_parser& parser = route_to(peer).parser;
    const bool was_inside = parser.is_inside_frame();
    try {
      counting_receiver counted(*this);
      parser.feed(bytes, peer, largest_bytes_, counted);
    } catch (const error& failure) {
      throw error(failure.kind(), group_.job_rank(peer),
                  concat("rank ", group_.job_rank().value(), " cannot read its remote calls: ", failure.what()));
    }
    if (was_inside != parser.is_inside_frame()) open_frames_ += was_inside ? -1 : 1;
  }

  // These four need the route's `sending`.
  bool write(int peer, unsent_bytes& rest) {
    if (monitor_.failed()) return false;
    if (const int local = hosts_.local_rank(peer); local >= 0)
      return local_->write(static_cast<std::size_t>(local), rest);
    const bool has_moved = network_->write(peer, rest);
    if (has_moved && naps_long_.exchange(false)) local_->own_bell().rings.advance();
    return has_moved;
  }

  bool write_parked(int peer) {
    route& to = route_to(peer);
    bool has_moved = false;
    for (; !to.parked.empty(); to.parked.pop_front(), to.parked_done = 0) {
      const std::string& first = to.parked.front();
      piece left{first.data() + to.parked_done, first.size() - to.parked_done};
      unsent_bytes rest({&left, 1});
      has_moved |= write(peer, rest);
      to.parked_done = first.size() - rest.left();
      if (rest.left() != 0) break;
    }
    if (has_moved) to.is_stalled = false;
    return has_moved;
  }

  bool flush(int peer) {
    route& to = route_to(peer);
    bool has_moved = write_parked(peer);
    if (!to.parked.empty()) return has_moved;
    std::unique_lock lock(to.noting);
    if (!to.notes.empty()) {
      to.parked.push_back(std::exchange(to.notes, {}));
      lock.unlock();
      has_moved |= write_parked(peer);
      lock.lock();
    }
    set_backlog(to, !to.parked.empty() || !to.notes.empty());
    return has_moved;
  }

  LOCKSTEP_DETAIL_COLD void park(route& to, unsent_bytes& rest) {
    if (monitor_.failed()) return;
    std::string& copy = to.parked.emplace_back(rest.left(), '\0');
    rest.take(copy.data(), copy.size());
    to.is_stalled = true;
    const std::lock_guard lock(to.noting);
    set_backlog(to, true);
    local_->own_bell().rings.advance();
  }

  /// With the route's `noting`.
  void set_backlog(route& to, bool has_any) noexcept {
    if (to.has_backlog.exchange(has_any) != has_any) backlogs_ += has_any ? 1 : -1;
  }

  bool flush_all() noexcept {
    bool has_moved = false;
    for (int peer = 0; backlogs_.load() != 0 && peer < group_.size(); ++peer) {
      if (!route_to(peer).has_backlog.load()) continue;
      const std::unique_lock lock(route_to(peer).sending, std::try_to_lock);
      if (lock) guarded([&] { has_moved |= flush(peer); });
    }
    return has_moved;
  }

  /// Waits a moment for room, and says whether to try again.
  bool goes_on(const route& to, pacing& waited, bool has_moved) noexcept {
    const double now = monotonic_seconds();
    if (waited.started == 0) waited.started = now;
    if (has_moved || waited.moved_at == 0) waited.moved_at = now;
    const double stuck = now - waited.moved_at;
    if (to.is_stalled || stuck > patience_seconds || now - waited.started > waited.most_seconds || monitor_.failed())
      return false;
    // The peer may be sending to this rank just as eagerly.
    if ((network_ || has_rung()) && read(std::unique_lock(reading_, std::try_to_lock))) return true;
    if (stuck > 200e-6) {
      const timespec nap{0, 20'000};
      ::nanosleep(&nap, nullptr);
    } else if (stuck > 5e-6 || group_.membership().oversubscribed()) {
      ::sched_yield();
    }
    return true;
  }

  group& group_;
  monitor& monitor_;
  const std::size_t largest_bytes_;
  frame_receiver& receiver_;
  const host_map hosts_;
  std::unique_ptr<shm_link> local_;
  std::unique_ptr<network_link> network_;
  std::vector<route> routes_;

  std::mutex reading_;
  bool is_closed_ = false;
  std::atomic<std::uint32_t> heard_{0};  ///< The doorbell's count when the last reading began.
  std::atomic<int> open_frames_{0};
  std::atomic<int> backlogs_{0};
  std::atomic<std::uint64_t> sent_{0};
  std::atomic<std::uint64_t> received_{0};
  std::atomic<bool> listens_{true};
  std::atomic<bool> naps_long_{false};
};

}  // namespace lockstep::detail::rpc
