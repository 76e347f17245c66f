// The command line that the trainers share.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace trainer {

inline constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

/// A trainer sets its own defaults before it makes a `command_line`.
struct options {
  std::uint64_t ranks = 0;  ///< 0: chosen from the GPUs or cores.
  std::string device;       ///< "cpu" or "cuda"; `launch` fills it in.
  std::string data;
  std::uint64_t batch_size = 512;
  std::uint64_t epochs = 5;
  std::uint64_t max_steps = no_limit;
  std::string optimizer = "adam";
  double learning_rate = 1e-3;
  std::uint64_t seed = 0;
  bool no_shuffle = false;
  std::string init;
  std::string save;
  std::string checkpoint;
  std::uint64_t checkpoint_every = 0;  ///< 0: only at the end.
  std::uint64_t keep_checkpoints = 2;
  std::uint64_t commit_every = 10;
  bool json = false;
  bool threads = false;

  bool survives = true;               ///< No flag: it commits its state, and so can go on without a rank.
  bool weights_are_folders = false;   ///< No flag: --init and --save name folders.
  std::uint64_t ranks_divide = 0;     ///< No flag: where set, the default number of ranks divides it.
  std::uint64_t ranks_multiple = 1;   ///< No flag: the default number of ranks is a multiple of it.
  std::uint64_t ranks_per_share = 1;  ///< No flag: so many ranks work on the same samples.
  std::uint64_t servers = 0;          ///< No flag: so many further ranks take no samples.
  /// No flag: the name and value of each flag on which the ranks must agree. `command_line::parse` fills it in.
  std::vector<std::pair<std::string, std::string>> agreed_flags;
};

/// The shared flags, and a trainer's own. It borrows the variables, and keeps CLI11 to one translation unit.
class command_line {
 public:
  command_line(const std::string& name, const std::string& description, options& shared);
  command_line(const command_line&) = delete;
  command_line& operator=(const command_line&) = delete;
  ~command_line();

  void flag(const std::string& name, bool& value, const std::string& help);
  void whole(const std::string& name, std::uint64_t& value, std::uint64_t least, std::uint64_t most,
             const std::string& help);
  /// One or more of them, with commas between.
  void wholes(const std::string& name, std::vector<std::uint64_t>& values, std::uint64_t least, std::uint64_t most,
              const std::string& help);
  /// A finite number above 0, or from 0 on.
  void real(const std::string& name, double& value, bool zero_allowed, const std::string& help);
  /// Any text but the empty one, or one of `choices`.
  void text(const std::string& name, std::string& value, const std::string& help,
            const std::vector<std::string>& choices = {});
  void exclude(const std::string& name, const std::string& other);
  /// Lets ranks give this flag different values, as hosts may for a path.
  void may_differ(const std::string& name);

  /// Returns false after printing the help. Throws std::invalid_argument for a bad flag.
  bool parse(int argc, char** argv);
  bool given(const std::string& name) const;

 private:
  struct parser;
  std::unique_ptr<parser> parser_;
};

}  // namespace trainer
