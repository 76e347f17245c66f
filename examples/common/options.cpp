#include "common/options.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace trainer {
namespace {

// CLI11's own conversions take "-1" as a huge count and "010" as 8.
template <class Number>
bool parse_number(const std::string& text, Number& value) {
  const char* const end = text.data() + text.size();
  const auto [stop, failure] = std::from_chars(text.data(), end, value);
  return failure == std::errc() && stop == end;
}

[[noreturn]] void refuse(const std::string& name, const std::string& text, const std::string& wanted) {
  throw std::invalid_argument(name + " takes " + wanted + ", not \"" + text + "\"");
}

}  // namespace

struct command_line::parser {
  explicit parser(options& chosen) : shared(chosen) {}

  CLI::App app;
  options& shared;
  std::map<std::string, std::function<std::string()>> agreed;  ///< Each gives its flag's value.

  CLI::Option* add(const std::string& name, const std::string& help,
                   const std::function<void(const std::string&)>& set) {
    return app.add_option_function<std::string>(name, set, help)->take_last();
  }
};

command_line::command_line(const std::string& name, const std::string& description, options& shared)
    : parser_(std::make_unique<parser>(shared)) {
  parser_->app.name(name);
  parser_->app.description(description);
  whole("--nproc-per-node,--nproc_per_node", shared.ranks, 1, 1024,
        "Ranks to start (default: one per GPU, or else one per core). Under a launcher, the launcher decides");
  flag("--threads", shared.threads, "Make the ranks threads of one process");
  text("--device", shared.device, shared.device.empty() ? "Default: cuda if there is a GPU" : "Where to train",
       {"cpu", "cuda"});
  text("--data", shared.data, "The data set");
  whole("--batch-size", shared.batch_size, 1, std::uint64_t{1} << 40U, "Samples in a step, over all ranks");
  whole("--epochs", shared.epochs, 0, no_limit, "Stop after this many epochs since the start of training");
  whole("--max-steps", shared.max_steps, 0, no_limit, "Stop after this many steps since the start of training");
  text("--optimizer", shared.optimizer, "sgd has no momentum and no decay", {"adam", "sgd"});
  real("--lr", shared.learning_rate, true, "The learning rate");
  whole("--seed", shared.seed, 0, no_limit, "Decides the starting weights and the order of samples");
  flag("--no-shuffle", shared.no_shuffle, "Take the samples in the order of the data set");
  const std::string weights = shared.weights_are_folders ? "Hugging Face folder" : "safetensors file";
  text("--init", shared.init, "Read the starting weights from this " + weights);
  text("--save", shared.save, "Write the final weights to this " + weights);
  text("--checkpoint", shared.checkpoint, "Save the training state in this folder, and resume from it");
  whole("--checkpoint-every", shared.checkpoint_every, 1, no_limit, "Steps between checkpoints (default: at the end)");
  parser_->app.get_option("--checkpoint-every")->needs("--checkpoint");
  whole("--keep-checkpoints", shared.keep_checkpoints, 1, no_limit, "How many checkpoints stay in the folder");
  if (shared.survives) {
    whole("--commit-every", shared.commit_every, 1, no_limit,
          "Steps between commits to memory, from which a job under lockstep-run --min-ranks goes on after a loss");
  }
  flag("--json", shared.json, "Print only JSON lines on stdout");
  // torch.distributed.launch adds this; the job reads the same number from its environment.
  parser_->add("--local-rank,--local_rank", "", [](const std::string&) {})->group("");
  for (const char* own :
       {"--nproc-per-node,--nproc_per_node", "--threads", "--device", "--data", "--init", "--save", "--json"})
    may_differ(own);
  parser_->agreed["--checkpoint"] = [&shared] { return shared.checkpoint.empty() ? "left out" : "given"; };
}

command_line::~command_line() = default;

void command_line::flag(const std::string& name, bool& value, const std::string& help) {
  parser_->app.add_flag_callback(name, [&value] { value = true; }, help);
  parser_->agreed[name] = [&value] { return value ? "given" : "left out"; };
}

void command_line::whole(const std::string& name, std::uint64_t& value, std::uint64_t least, std::uint64_t most,
                         const std::string& help) {
  CLI::Option* option = parser_->add(name, help, [name, &value, least, most](const std::string& text) {
    if (parse_number(text, value) && value >= least && value <= most) return;
    refuse(name.substr(0, name.find(',')), text,
           "a whole number from " + std::to_string(least) + (most == no_limit ? " on" : " to " + std::to_string(most)));
  });
  parser_->agreed[name] = [&value] { return value == no_limit ? "left out" : std::to_string(value); };
  option->type_name("N");
  if (value >= least && value != no_limit) option->default_str(std::to_string(value));
}

void command_line::wholes(const std::string& name, std::vector<std::uint64_t>& values, std::uint64_t least,
                          std::uint64_t most, const std::string& help) {
  CLI::Option* option = parser_->add(name, help, [name, &values, least, most](const std::string& text) {
    values.clear();
    for (std::size_t begin = 0; begin <= text.size();) {
      const std::size_t end = std::min(text.find(',', begin), text.size());
      std::uint64_t& value = values.emplace_back();
      if (!parse_number(CLI::detail::trim_copy(text.substr(begin, end - begin)), value) || value < least ||
          value > most) {
        refuse(name, text,
               "whole numbers from " + std::to_string(least) + " to " + std::to_string(most) + ", with commas between");
      }
      begin = end + 1;
    }
  });
  parser_->agreed[name] = [&values] { return CLI::detail::join(values); };
  option->type_name("A,B,...")->default_str(CLI::detail::join(values));
}

void command_line::real(const std::string& name, double& value, bool zero_allowed, const std::string& help) {
  CLI::Option* option = parser_->add(name, help, [name, &value, zero_allowed](const std::string& text) {
    const bool fits = parse_number(text, value) && value <= static_cast<double>(std::numeric_limits<float>::max());
    if (fits && (value > 0 || (zero_allowed && value == 0))) return;
    refuse(name, text, zero_allowed ? "a finite number from 0 on" : "a finite number above 0");
  });
  parser_->agreed[name] = [&value] {
    std::array<char, 32> digits{};
    return std::string(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  };
  option->type_name("X");
  if (value > 0) option->default_str(CLI::detail::to_string(value));
}

void command_line::text(const std::string& name, std::string& value, const std::string& help,
                        const std::vector<std::string>& choices) {
  std::string listed;
  for (const std::string& choice : choices) listed += (listed.empty() ? "" : "|") + choice;
  CLI::Option* option = parser_->add(name, help, [name, &value, choices, listed](const std::string& text) {
    if (text.empty() || (!choices.empty() && std::find(choices.begin(), choices.end(), text) == choices.end())) {
      refuse(name, text, choices.empty() ? "a value" : listed);
    }
    value = text;
  });
  parser_->agreed[name] = [&value] { return value.empty() ? "left out" : value; };
  option->type_name(choices.empty() ? "TEXT" : listed)->default_str(value);
}

void command_line::exclude(const std::string& name, const std::string& other) {
  parser_->app.get_option(name)->excludes(other);
}

void command_line::may_differ(const std::string& name) { parser_->agreed.erase(name); }

bool command_line::parse(int argc, char** argv) {
  try {
    parser_->app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::fputs(parser_->app.help().c_str(), stdout);
    return false;
  } catch (const CLI::ParseError& failure) {
    throw std::invalid_argument(std::string(failure.what()) + " (--help lists the flags)");
  }
  for (const auto& [name, value] : parser_->agreed) parser_->shared.agreed_flags.emplace_back(name, value());
  return true;
}

bool command_line::given(const std::string& name) const { return parser_->app.count(name) != 0; }

}  // namespace trainer
