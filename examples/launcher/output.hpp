// Where each rank's stdout and stderr go: tags, and torchrun's log files.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/launch/launch_plan.hpp"

namespace launcher {

using lockstep::detail::concat;
using lockstep::detail::launch_settings;
using lockstep::detail::output_route;
using lockstep::detail::parse_integer;
using lockstep::detail::rank_stream;
using lockstep::detail::split_text;

/// The value of --redirects or --tee.
class stream_choice {
 public:
  stream_choice(const launch_settings& settings, const char* name) {
    const std::string text = settings.text(name);
    if (text.empty()) return;
    for (const std::string_view item : split_text(text, ',')) {
      const auto parts = split_text(item, ':');
      const bool is_for_all = parts.size() == 1 && item == text;
      const long long rank = is_for_all ? every_rank : parse_integer(parts.front()).value_or(-1);
      const long long streams = parse_integer(parts.back()).value_or(-1);
      if ((!is_for_all && (parts.size() != 2 || rank < 0)) || streams < 0 || streams > 3) {
        settings.refuse(name, "it must be 0, 1 (stdout), 2 (stderr) or 3 (both), or a list by local rank, as 0:1,1:3");
      }
      entries_.push_back({rank, streams});
    }
  }

  bool takes(const rank_stream& output) const {
    return std::any_of(entries_.begin(), entries_.end(), [&](const entry& each) {
      return (each.local_rank == every_rank || each.local_rank == output.local_rank) &&
             (each.streams & (output.stream == STDOUT_FILENO ? 1 : 2)) != 0;
    });
  }

 private:
  static constexpr long long every_rank = -1;

  struct entry {
    long long local_rank;
    long long streams;
  };

  std::vector<entry> entries_;
};

class output_plan {
 public:
  output_plan(const launch_settings& settings, const lockstep::detail::host_plan& hosts)
      : tags_(settings.text("tag")),
        role_(hosts.role),
        run_id_(hosts.run_id.empty() ? "none" : hosts.run_id.substr(0, 100)),
        root_(settings.text("log-dir")),
        redirects_(settings, "redirects"),
        tee_(settings, "tee") {
    if (!tags_.empty() && tags_ != "auto" && tags_ != "all" && tags_ != "none") {
      settings.refuse("tag", "it must be auto, all or none");
    }
    std::replace(run_id_.begin(), run_id_.end(), '/', '_');
    const std::string filter = settings.text("local-ranks-filter");
    for (const std::string_view word : split_text(filter, ',')) {
      const long long rank = parse_integer(word).value_or(-1);
      if (rank >= 0) shown_.push_back(rank);
      if (rank < 0 && !filter.empty()) settings.refuse("local-ranks-filter", "it must be a list of ranks, such as 0,1");
    }
    // Now, so that a bad path does not wait for the other hosts.
    if (!root_.empty() && root_ != discard) make_folder(root_);
  }

  std::optional<output_route> operator()(const rank_stream& output) {
    output_route route;
    const bool is_copied = tee_.takes(output);
    if (is_copied || redirects_.takes(output)) route.log = open_log(output);
    route.is_shown = (is_copied || !route.log) &&
                     (shown_.empty() || std::find(shown_.begin(), shown_.end(), output.local_rank) != shown_.end());
    // Rank 0's stdout is the job's result, and its progress bars need the terminal.
    const bool leads = output.rank == 0 && tags_ != "all";
    if (leads && route.is_shown && !route.log && ::isatty(output.stream) != 0) return std::nullopt;
    if (is_copied && tags_.empty()) {
      route.tag = concat("[", role_, output.local_rank, "]:");
    } else if (tags_ != "none" && (!leads || output.stream != STDOUT_FILENO)) {
      route.tag = concat("[rank ", output.rank, "] ");
    }
    return route;
  }

 private:
  static constexpr const char* discard = "/dev/null";

  [[noreturn]] static void fail(const std::string& path, int code) {
    throw lockstep::error(
        lockstep::error_kind::launch,
        concat("cannot write logs to ", path, ": ", lockstep::detail::errno_text(code), "; choose another --log-dir"));
  }

  static void make_folder(const std::string& path) {
    std::error_code failure;
    std::filesystem::create_directories(path, failure);
    if (failure) fail(path, failure.value());
  }

  /// Each launcher has a folder of its own, since hosts may share the disk.
  const std::string& run_folder() {
    if (!folder_.empty()) return folder_;
    std::string path =
        concat(root_.empty() ? (std::filesystem::temp_directory_path() / "lockstep_").string() : root_ + "/", run_id_,
               "_XXXXXX");
    if (::mkdtemp(path.data()) == nullptr) fail(path, errno);
    if (root_.empty()) lockstep::detail::print_notice("the ranks' logs are in " + path);
    return folder_ = path;
  }

  lockstep::detail::unique_fd open_log(const rank_stream& output) {
    std::string path = discard;
    if (root_ != discard) {
      path = concat(run_folder(), "/attempt_", output.restarts, "/", output.first_local_rank);
      make_folder(path);
      path += output.stream == STDOUT_FILENO ? "/stdout.log" : "/stderr.log";
    }
    const int log = ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (log < 0) fail(path, errno);
    return lockstep::detail::unique_fd(log);
  }

  std::string tags_;
  std::string role_;
  std::string run_id_;
  std::string root_;
  std::string folder_;
  stream_choice redirects_;
  stream_choice tee_;
  std::vector<long long> shown_;  ///< Empty for all.
};

}  // namespace launcher
