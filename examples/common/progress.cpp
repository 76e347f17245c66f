#include "common/progress.hpp"

#include <unistd.h>

#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <variant>

namespace trainer {
namespace {

void write_line(std::FILE* stream, std::string text) {
  if (text.empty() || text.back() != '\n') text += '\n';
  std::fputs(text.c_str(), stream);
  std::fflush(stream);
}

std::string as_json(const figures& line) {
  nlohmann::ordered_json object;
  for (const auto& figure : line) std::visit([&](auto value) { object[figure.first] = value; }, figure.second);
  return object.dump();
}

std::string as_text(const figures& line) {
  std::string text;
  for (const auto& [name, value] : line) {
    std::array<char, 32> digits{};
    if (const double* real = std::get_if<double>(&value)) {
      std::snprintf(digits.data(), digits.size(), std::isnan(*real) ? "-" : "%#.4g", *real);
    } else {
      std::snprintf(digits.data(), digits.size(), "%llu", static_cast<unsigned long long>(std::get<0>(value)));
    }
    text.append(text.empty() ? "" : "  ").append(name).append(" ").append(digits.data());
  }
  return text;
}

}  // namespace

progress::progress(const lockstep::job& job, const options& shared)
    : prints_(job.rank() == 0), json_(shared.json), on_terminal_(prints_ && ::isatty(STDERR_FILENO) != 0) {}

progress::~progress() { erase_bar(); }

void progress::advance(std::uint64_t epoch, std::uint64_t samples_done, std::uint64_t samples) {
  if (!on_terminal_ || std::chrono::steady_clock::now() < next_draw_) return;
  next_draw_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  constexpr std::size_t width = 30;
  const double share = static_cast<double>(samples_done) / static_cast<double>(samples);
  std::string bar(static_cast<std::size_t>(share * width), '#');
  bar.resize(width, '.');
  std::fprintf(stderr, "\repoch %llu [%s] %3.0f%%", static_cast<unsigned long long>(epoch), bar.c_str(), 100 * share);
  bar_drawn_ = true;
}

void progress::print(const figures& line) {
  erase_bar();
  if (prints_) write_line(stdout, json_ ? as_json(line) : as_text(line));
}

void progress::erase_bar() {
  if (std::exchange(bar_drawn_, false)) std::fputs("\r\033[K", stderr);
}

void say(const lockstep::job& job, const options& shared, const std::string& text) {
  if (job.rank() == 0) write_line(shared.json ? stderr : stdout, text);
}

}  // namespace trainer
