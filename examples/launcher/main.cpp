// lockstep-run: starts this host's ranks of a job. It takes torchrun's flags and sets torchrun's variables.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/launch/supervisor.hpp"
#include "lockstep/detail/os/gpu_count.hpp"

namespace {

using lockstep::detail::concat;
using lockstep::detail::launch_plan;
using lockstep::detail::most_ranks;
using lockstep::detail::output_mode;

[[noreturn]] void refuse(const std::string& reason) { throw lockstep::error(lockstep::error_kind::usage, reason); }

/// "--node-rank,--node_rank".
std::string both_spellings(const std::string& flag) {
  std::string underscored = flag;
  std::replace(underscored.begin() + 2, underscored.end(), '-', '_');
  return concat(flag, ",", underscored);
}

int count_ranks(const std::string& wanted) {
  if (wanted == "cpu") return lockstep::detail::count_cores();
  if (wanted == "gpu" || wanted == "auto") {
    const int gpus = lockstep::detail::count_gpus();
    if (gpus == 0 && wanted == "gpu") refuse("--nproc-per-node gpu: this host has no usable NVIDIA GPU");
    return gpus > 0 ? gpus : lockstep::detail::count_cores();
  }
  const long long count = lockstep::detail::parse_integer(wanted).value_or(0);
  if (count < 1 || count > most_ranks) {
    refuse(
        concat("--nproc-per-node must be gpu, cpu, auto or a number from 1 to ", most_ranks, ", not '", wanted, "'"));
  }
  return static_cast<int>(count);
}

/// CLI11 reads 010 as octal, and the numbers in host names have leading zeros.
std::string decimal(const std::string& text) {
  const auto value = lockstep::detail::parse_integer(text);
  return value ? concat(*value) : text;
}

/// torchrun's MIN:MAX, where the two are equal.
std::string fixed_hosts(const std::string& text) {
  const auto bounds = lockstep::detail::split_text(text, ':');
  if (bounds.size() != 2) return decimal(text);
  if (bounds[0] != bounds[1]) refuse(concat("--nnodes ", text, ": a job cannot grow or shrink, so give one number"));
  return decimal(std::string(bounds[0]));
}

class command_line {
 public:
  command_line() {
    app_.prefix_command();
    app_.footer("PROGRAM and its arguments follow the flags. docs/launching.md has more.");
    option("--nproc-per-node", ranks_, "Ranks on this host: a number, gpu, cpu, or auto (GPUs if any, else cores)");
    app_.add_option("--nnodes", plan_.hosts, "Hosts in the job")
        ->transform(fixed_hosts)
        ->check(CLI::Range(1, most_ranks))
        ->capture_default_str();
    option("--node-rank", plan_.host_index, "This host's number, from 0")
        ->transform(decimal)
        ->check(CLI::Range(0, most_ranks - 1));
    option("--master-addr", plan_.master_address, "The name or address of host 0");
    app_.add_option(both_spellings("--master-port"), plan_.master_port, "Its port (29500 for several hosts)")
        ->check(CLI::Range(1, 65535));
    app_.add_flag("--standalone", standalone_, "One host, whatever the master flags say");
    option("--max-restarts", plan_.max_restarts, "Start a failed job again, this often")->check(CLI::Range(0, 1 << 30));
    option("--rdzv-id", plan_.run_id, "A name for the job, the same on every host");
    option("--shutdown-timeout", plan_.shutdown_seconds, "Seconds from a forwarded SIGTERM to SIGKILL")
        ->check(CLI::NonNegativeNumber);
    app_.add_option("--tag", tags_, "Lines to tag with their rank: all, none, or auto (all but rank 0's stdout)")
        ->check(CLI::IsMember({"auto", "all", "none"}))
        ->capture_default_str();
    app_.add_flag(both_spellings("--no-bind"), no_bind_, "Do not give each rank cores of its own");
    app_.add_flag(both_spellings("--no-python"), "Accepted, as torchrun needs it");
  }

  std::string help() const { return app_.help(); }

  launch_plan parse(int argc, char** argv) {
    app_.parse(argc, argv);
    // From argv itself, so that the program's arguments reach it exactly as they were typed.
    const std::vector<std::string> rest = app_.remaining();
    for (const std::string& word : rest) {
      if (word == "--" || word.rfind('-', 0) != 0) break;
      refuse(concat("unknown flag ", word, "; see lockstep-run --help"));
    }
    plan_.arguments.assign(argv + argc - rest.size(), argv + argc);
    if (!plan_.arguments.empty() && plan_.arguments.front() == "--") plan_.arguments.erase(plan_.arguments.begin());
    if (plan_.arguments.empty()) refuse("no program to run; usage: lockstep-run [flags] PROGRAM [arguments]");
    plan_.program = plan_.arguments.front();
    if (plan_.host_index >= plan_.hosts) {
      refuse(concat("--node-rank is ", plan_.host_index, ", but it must be below --nnodes, which is ", plan_.hosts));
    }
    if (standalone_) {
      if (plan_.hosts > 1) refuse("--standalone means one host, but --nnodes asks for more");
      plan_.master_address = launch_plan().master_address;
      plan_.master_port = 0;
    }
    plan_.local_size = count_ranks(ranks_);
    plan_.bind = !no_bind_;
    plan_.output = tags_ == "all"    ? output_mode::all_tagged
                   : tags_ == "none" ? output_mode::untagged
                                     : output_mode::tagged;
    return plan_;
  }

 private:
  template <class Value>
  CLI::Option* option(const std::string& flag, Value& value, const std::string& meaning) {
    return app_.add_option(both_spellings(flag), value, meaning)->capture_default_str();
  }

  CLI::App app_{"Starts the ranks of a lockstep job on this host.", "lockstep-run"};
  launch_plan plan_;
  std::string ranks_ = "auto";
  std::string tags_ = "auto";
  bool standalone_ = false;
  bool no_bind_ = false;
};

}  // namespace

int main(int argc, char** argv) {
  constexpr int bad_usage = 2;
  command_line flags;
  try {
    return lockstep::detail::supervise(flags.parse(argc, argv)).status;
  } catch (const CLI::CallForHelp&) {
    return lockstep::detail::write_fully(STDOUT_FILENO, flags.help()) ? 0 : 1;
  } catch (const lockstep::error& failure) {
    lockstep::detail::print_notice(failure.what());
    return failure.kind() == lockstep::error_kind::usage ? bad_usage : 1;
  } catch (const std::exception& failure) {
    lockstep::detail::print_notice(failure.what());
    return bad_usage;
  }
}
