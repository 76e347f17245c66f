// Which thread moves a rank's frames, and when. One that expects a frame polls for it, for a short while. The rest of
// the time a listener sleeps at the doorbell. So reading never stops, and no answer is stuck behind a call.
#pragma once

#include <sched.h>

#include <atomic>
#include <ctime>
#include <functional>
#include <mutex>
#include <vector>

#include "lockstep/detail/remote/outbox.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe. An error in a link or a frame fails the job.
class mailbox final : private frame_receiver {
 public:
  /// On every member, and blocks.
  LOCKSTEP_DETAIL_COLD mailbox(group& members, network* between_hosts, std::size_t largest_bytes,
                               frame_receiver& receiver)
      : group_(members),
        largest_bytes_(largest_bytes),
        receiver_(receiver),
        links_(members, between_hosts),
        outbox_(links_, members.size()),
        parsers_(static_cast<std::size_t>(members.size())) {}

  /// Frames so far, each counted before it leaves and after it has been handed over.
  std::uint64_t sent() const noexcept { return outbox_.frames(); }
  std::uint64_t received() const noexcept { return received_.load(); }
  std::size_t parked_bytes(int peer) const noexcept { return outbox_.parked_bytes(peer); }

  /// Returns once the pieces have been read. It waits only while the peer keeps taking them, and for `most_seconds`.
  void send(int peer, span<piece> frame, double most_seconds) noexcept {
    guarded([&] {
      outbox_.send(peer, frame, [&, started = 0.0, moved_at = 0.0](bool has_moved, std::size_t left) mutable {
        const double now = monotonic_seconds();
        if (started == 0) started = moved_at = now;
        if (has_moved) moved_at = now;
        // A receiver allocates the whole of a tensor before it takes any.
        const double patience = 0.02 + static_cast<double>(left) / 250e6;
        if (now - moved_at > patience || now - started > most_seconds || group_.monitor().failed()) return false;
        wait_for_room(now - moved_at);
        return true;
      });
    });
  }

  /// A small frame, which some thread sends soon. It neither waits nor polls, so a receiver may call it.
  void post_note(int peer, std::string_view frame) noexcept {
    guarded([&] { outbox_.post_note(peer, frame); });
    links_.bell().ring();
  }

  /// Between `begin` and `end` senders leave the listener asleep, so the thread must keep polling.
  class poller {
   public:
    explicit poller(mailbox& own) noexcept : mailbox_(own) {}
    poller(const poller&) = delete;
    poller& operator=(const poller&) = delete;
    ~poller() { end(); }

    void begin() noexcept {
      if (!std::exchange(is_on_, true)) others_ = mailbox_.links_.bell().pollers.fetch_add(1);
    }

    void end() noexcept {
      if (!std::exchange(is_on_, false)) return;
      doorbell& bell = mailbox_.links_.bell();
      bell.pollers.fetch_sub(1);
      if (mailbox_.has_rung()) mailbox_.read(std::unique_lock(mailbox_.reading_));
      mailbox_.flush();
      if (mailbox_.outbox_.has_backlog()) bell.rings.advance();
    }

    /// Polls until `done()`, or until nothing has moved for `seconds`. Returns whether it is done.
    template <class Done>
    bool until(const Done& done, double seconds) noexcept {
      begin();
      if (others_ >= most_pollers) return done();
      const bool is_crowded = mailbox_.group_.membership().oversubscribed();
      // The thread that this one waits for may share its core.
      const int polls_between_yields = is_crowded || mailbox_.links_.needs_polling() ? 1 : 128;
      for (double give_up = 0;; ::sched_yield()) {
        for (int poll = 0; poll < polls_between_yields; ++poll) {
          if (done()) return true;
          const bool has_read = mailbox_.try_to_read();
          mailbox_.flush() || has_read ? static_cast<void>(give_up = 0) : shm::relax();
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

  /// The listener's work, until `stop_listening`. It calls `tick` at least four times a second.
  LOCKSTEP_DETAIL_COLD void listen(const std::function<void()>& tick) noexcept {
    constexpr double tick_seconds = 0.25;
    doorbell& bell = links_.bell();
    // A look at the network costs about a microsecond for each rank.
    const double longest_nap = std::max(4e-3, 200e-6 * group_.size());
    std::uint64_t frames = 0;
    for (double moved_at = monotonic_seconds(), ticked_at = moved_at;;) {
      const std::uint32_t seen = bell.rings.value.load();
      if (!listens_.load()) return;
      const bool has_read = read(std::unique_lock(reading_));
      const bool has_moved = flush() || has_read;
      if (has_moved) poller(*this).until([this] { return open_frames_ == 0 && !outbox_.has_backlog(); }, 100e-6);
      const double now = monotonic_seconds();
      if (const std::uint64_t all = sent() + received(); std::exchange(frames, all) != all || has_moved) moved_at = now;
      if (now - ticked_at >= tick_seconds / 2) {
        ticked_at = now;
        guarded(tick);
      }
      // No doorbell tells of room in a ring either.
      const bool must_poll = (links_.needs_polling() || outbox_.has_backlog()) && !group_.monitor().failed();
      const double least_nap = bell.pollers.load() != 0 ? 500e-6 : 50e-6;
      const double nap = must_poll ? std::clamp((now - moved_at) / 16, least_nap, longest_nap) : tick_seconds;
      links_.ring_at_next_packet(nap > 500e-6);
      bell.rings.sleep_while(seen, static_cast<long>(std::min(nap, tick_seconds) * 1e9));
    }
  }

  void stop_listening() noexcept {
    listens_.store(false);
    links_.bell().rings.advance();
  }

  /// Nothing is received afterwards. Unless it `gives_up`, every member calls it, and it blocks.
  LOCKSTEP_DETAIL_COLD void close(bool gives_up) {
    {
      const std::lock_guard lock(reading_);
      is_closed_ = true;
    }
    links_.close(gives_up);
  }

 private:
  template <class Work>
  void guarded(const Work& work) noexcept {
    try {
      work();
    } catch (const std::exception& failure) {
      group_.monitor().report(fault_of(failure, group_.job_rank().value()));
    }
  }

  bool has_rung() const noexcept { return links_.bell().rings.value.load() != heard_.load(); }

  bool flush() noexcept {
    bool has_moved = false;
    guarded([&] { has_moved = outbox_.flush(); });
    return has_moved;
  }

  bool try_to_read() noexcept {
    return (links_.needs_polling() || has_rung()) && read(std::unique_lock(reading_, std::try_to_lock));
  }

  bool read(const std::unique_lock<std::mutex>& lock) noexcept {
    if (!lock) return false;
    heard_.store(links_.bell().rings.value.load());
    bool has_moved = false;
    guarded([&] {
      has_moved = !is_closed_ && links_.read([this](int peer, std::string_view bytes) { parse(peer, bytes); });
    });
    return has_moved;
  }

  void parse(int peer, std::string_view bytes) {
    frame_parser& parser = parsers_[static_cast<std::size_t>(peer)];
    const bool was_inside = parser.is_inside_frame();
    try {
      parser.feed(bytes, peer, largest_bytes_, *this);
    } catch (const error& failure) {
      throw error(failure.kind(), group_.job_rank(peer),
                  concat("rank ", group_.job_rank().value(), " cannot read its remote calls: ", failure.what()));
    }
    if (was_inside != parser.is_inside_frame()) open_frames_ += was_inside ? -1 : 1;
  }

  void open_frame(int sender, const frame_header& header, std::string_view body, std::vector<place>& bulk) override {
    receiver_.open_frame(sender, header, body, bulk);
  }
  void close_frame(int sender, const frame_header& header) override {
    receiver_.close_frame(sender, header);
    ++received_;
  }

  void wait_for_room(double seconds_so_far) noexcept {
    // The peer may be sending to this rank just as eagerly.
    if (try_to_read()) return;
    if (seconds_so_far > 200e-6) {
      const timespec nap{0, 20'000};
      ::nanosleep(&nap, nullptr);
    } else if (seconds_so_far > 5e-6 || group_.membership().oversubscribed()) {
      ::sched_yield();
    }
  }

  group& group_;
  const std::size_t largest_bytes_;
  frame_receiver& receiver_;
  links links_;
  outbox outbox_;

  std::mutex reading_;
  std::vector<frame_parser> parsers_;
  bool is_closed_ = false;
  std::atomic<std::uint32_t> heard_{0};  ///< The doorbell's count when the last reading began.
  std::atomic<int> open_frames_{0};
  std::atomic<std::uint64_t> received_{0};
  std::atomic<bool> listens_{true};
};

}  // namespace lockstep::detail::rpc
