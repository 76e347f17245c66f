// How soon input past each of the library's limits is refused, in a process with 256 MiB of address space, and how time
// and memory grow with ten times the usual input. Each case runs in a child of its own.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/lockstep.hpp"

namespace {

namespace fs = std::filesystem;
using world_type = lockstep::host::communicator;
using work_type = std::function<void(const world_type&)>;

constexpr rlim_t cap_bytes = rlim_t{256} << 20U;

/// The work must throw something that mentions `refusal`, unless that is empty. Exits if it does not.
void measure(const std::string& name, const std::string& refusal, const work_type& work) {
  std::fflush(stdout);
  const auto start = std::chrono::steady_clock::now();
  const pid_t child = ::fork();
  if (child == 0) {
    const rlimit cap{cap_bytes, cap_bytes};
    if (!refusal.empty()) ::setrlimit(RLIMIT_AS, &cap);
    std::string thrown;
    try {
      lockstep::job_options options;
      options.quiet = true;
      lockstep::job job(options);
      work(lockstep::host::connect(job));
    } catch (const std::exception& failure) {
      thrown = failure.what();
    }
    const bool is_right = refusal.empty() ? thrown.empty() : thrown.find(refusal) != std::string::npos;
    if (!is_right) std::fprintf(stderr, "%s: got '%s'\n", name.c_str(), thrown.c_str());
    ::_exit(is_right ? 0 : 1);
  }
  int status = 0;
  rusage used{};
  ::wait4(child, &status, 0, &used);
  const std::chrono::duration<double> passed = std::chrono::steady_clock::now() - start;
  if (status != 0) throw std::runtime_error(name + " did not end as it should");
  std::printf("{\"case\":\"%s\",\"refused\":%s,\"seconds\":%.4f,\"resident_mib\":%ld}\n", name.c_str(),
              refusal.empty() ? "false" : "true", passed.count(), used.ru_maxrss / 1024);  // NOLINT(*-union-access)
}

/// Writes `head`, then `unit` again and again for `bytes`.
void write_repeated(const fs::path& path, const std::string& head, const std::string& unit, std::size_t bytes) {
  std::string block;
  while (block.size() < 100'000) block += unit;
  std::ofstream file(path, std::ios::binary);
  file << head;
  for (std::size_t done = 0; done < bytes; done += block.size()) file << block;
}

void refusals(const fs::path& folder) {
  const fs::path manifest = folder / "checkpoint.json";
  const work_type load = [&](const world_type& world) { lockstep::checkpoint(world, folder).load(); };
  write_repeated(manifest, "", "[", 400'000);
  measure("a nested checkpoint.json", "limit", load);
  write_repeated(manifest, "[", "0,", 60'000'000);
  measure("a checkpoint.json of 30 million values", "limit", load);
  fs::resize_file(manifest, std::uintmax_t{3} << 30U);
  measure("a checkpoint.json of 3 GiB", "limit", load);
  fs::remove(manifest);

  const fs::path weights = folder / "model.safetensors";
  const auto with_header = [&](const std::string& name, std::uint64_t bytes, const char* head, const char* unit) {
    write_repeated(weights, std::string(reinterpret_cast<const char*>(&bytes), sizeof bytes) + head, unit,
                   std::min<std::uint64_t>(bytes, 90'000'000));
    fs::resize_file(weights, sizeof bytes + bytes);
    measure(name, "limit", [&](const world_type& /*world*/) { lockstep::list_safetensors(weights); });
  };
  with_header("a nested safetensors header of 90 MB", 90'000'000, "{\"w\":", "[");
  with_header("a flat safetensors header of 90 MB", 90'000'000, "{\"w\":[", "0,");
  with_header("a safetensors header that is one string", 90'000'000, "{\"", "w");
  with_header("a safetensors header of 3 GiB", std::uint64_t{3} << 30U, "{", " ");
  fs::remove(weights);
}

void growth(const fs::path& folder, std::size_t scale) {
  const std::size_t tensors = 10'000 * scale;
  const auto with_tensors =
      [&](const std::function<void(const world_type&, const std::vector<lockstep::named_view>&)>& use) {
        return [&, use](const world_type& world) {
          std::vector<float> values(4 * tensors);
          std::vector<lockstep::named_view> views;
          views.reserve(tensors);
          for (std::size_t i = 0; i < tensors; ++i)
            views.emplace_back("layer." + std::to_string(i), lockstep::host_view(&values[4 * i], 4));
          use(world, views);
        };
      };
  measure("a checkpoint of " + std::to_string(tensors) + " tensors", "",
          with_tensors([&](const auto& world, const auto& views) {
            lockstep::checkpoint state(world, folder / std::to_string(scale));
            for (const lockstep::named_view& view : views) state.add(view);
            state.save();
            state.load();
          }));
  measure("safetensors of " + std::to_string(tensors) + " tensors", "",
          with_tensors([&](const auto& /*world*/, const auto& views) {
            lockstep::save_safetensors(folder / "many.safetensors", views);
            lockstep::load_safetensors(folder / "many.safetensors", views);
          }));
}

/// Shared memory needs two ranks, which this program starts again for.
int use_allocator(int argc, char** argv, std::size_t blocks) {
  lockstep::job_options options;
  options.ranks = 2;
  options.quiet = true;
  return lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    lockstep::host::allocator<char> allocator(lockstep::host::connect(job));
    if (blocks == 0) allocator.deallocate(allocator.allocate(std::size_t{1} << 40U), std::size_t{1} << 40U);
    std::vector<char*> held(blocks);
    for (char*& block : held) block = allocator.allocate(64);
    for (std::size_t i = 0; i < blocks; i += 2) allocator.deallocate(held[i], 64);
    for (std::size_t i = 0; i < blocks; i += 2) held[i] = allocator.allocate(1024);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 3 && std::string(argv[1]) == "--blocks") return use_allocator(argc, argv, std::stoull(argv[2]));
  const fs::path folder = fs::temp_directory_path() / ("lockstep-limits-" + std::to_string(::getpid()));
  fs::create_directory(folder);
  refusals(folder);
  for (const std::size_t scale : {1U, 10U}) growth(folder, scale);
  fs::remove_all(folder);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
