// Seeded mutations of sound messages, and sizes that lie. fuzz.cpp gives the same target to libFuzzer.
#include <doctest/doctest.h>

#include <random>

#include "remote/message_targets.hpp"
#include "support/allocations.hpp"

namespace message_fuzzing {
namespace {

using lockstep::detail::wire_writer;

std::string with_number(std::string bytes, std::size_t at, std::uint64_t number) {
  std::memcpy(&bytes[at], &number, std::min(sizeof number, bytes.size() - at));
  return bytes;
}

std::string mutated(std::string bytes, std::mt19937_64& random) {
  const std::array<std::uint64_t, 7> edges{0, 1, rpc::least_bulk_bytes, limit, 1ULL << 32U, 1ULL << 63U, UINT64_MAX};
  for (std::size_t edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    // Sizes lie at the front, and the bulk behind.
    const std::size_t at = random() % std::min<std::size_t>(bytes.size(), 260);
    switch (random() % 5) {
      case 0: bytes[at] = static_cast<char>(random()); break;
      case 1: bytes.erase(at, 1 + random() % 8); break;
      case 2: bytes = with_number(bytes, at, edges[random() % edges.size()] - random() % 2); break;
      default: bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8);
    }
  }
  return bytes;
}

struct reading {
  bool was_refused;
  std::size_t largest_allocation;
};

reading read_whole(const std::string& bytes) {
  test::largest_allocation_of_this_thread() = 0;
  const bool was_refused = receiver(bytes, 0).refused_any();
  return {was_refused, test::largest_allocation_of_this_thread()};
}

std::string call_of(std::size_t type, const wire_writer& body, std::size_t bulk_bytes = 0) {
  rpc::frame_header header;
  header.name_hash = type;
  return frame_of(header, body.bytes(), std::string(bulk_bytes, '\0'));
}

}  // namespace

TEST_CASE("sound messages come through unchanged, however the stream is cut") {
  const std::vector<std::string> frames = sound_frames();
  std::string stream;
  for (const std::string& each : frames) stream += each;
  for (std::uint64_t cuts = 0; cuts < 50; ++cuts) CHECK(receiver(stream, cuts).frames == frames);
}

TEST_CASE("no mutation of a message breaks its parser, or makes it allocate past the limit") {
  std::mt19937_64 random(17);
  const std::vector<std::string> frames = sound_frames();
  test::largest_allocation_of_this_thread() = 0;
  for (const std::string& sound : frames) {
    int taken = 0;
    // What follows a refused message must not meet its leftovers.
    for (int round = 0; round < 400; ++round) taken += feed(mutated(sound, random) + frames[0], random()) ? 1 : 0;
    CHECK(taken > 20);
    CHECK(taken < 380);
  }
  CHECK(test::largest_allocation_of_this_thread() <= limit + 1);
}

TEST_CASE("a size past the limit, at any place in a message, is never allocated") {
  for (const std::string& sound : sound_frames()) {
    for (std::size_t at = 0; at < std::min<std::size_t>(sound.size(), 300); ++at) {
      for (const std::uint64_t size : {std::uint64_t{limit + 1}, std::uint64_t{1} << 61U, UINT64_MAX}) {
        const std::size_t largest = read_whole(with_number(sound, at, size)).largest_allocation;
        if (largest > limit) FAIL_CHECK(size, " at byte ", at, " had ", largest, " bytes allocated");
      }
    }
  }
}

TEST_CASE("each kind of size is refused before anything is allocated for it") {
  for (const std::uint64_t size :
       {std::uint64_t{limit + 1}, std::uint64_t{1} << 40U, std::uint64_t{1} << 61U, UINT64_MAX}) {
    const std::string empty = call_of(0, {});
    const auto start = [] { return wire_writer(); };
    const auto one = std::uint64_t{1};
    const auto none = std::uint64_t{0};
    const rpc::tensor_form form{1, 0, 0, lockstep::dtype::f64, 2};
    const rpc::tensor_form on_gpu{1, 1, 0, lockstep::dtype::f64, 2};
    const std::array<std::uint64_t, 4> shape{size, 8, 8, 1};
    const std::map<std::string, std::string> lies{
        {"body", with_number(empty, offsetof(rpc::frame_header, body_bytes), size)},
        {"bulk", with_number(empty, offsetof(rpc::frame_header, bulk_bytes), size)},
        {"body and bulk", with_number(call_of(0, start().put(one)), offsetof(rpc::frame_header, bulk_bytes), size - 8)},
        {"handles", with_number(empty, offsetof(rpc::frame_header, handles), size | limit)},
        {"string", call_of(0, start().put(true).put(size))},
        {"flat vector", call_of(0, start().put(true).put(none).put(size))},
        {"bits", call_of(0, start().put(true).put(none).put(none).put(false).put(size))},
        {"vector", call_of(1, start().put(std::int16_t{}).put(size))},
        {"map", call_of(2, start().put(size))},
        {"key", call_of(2, start().put(one).put(size))},
        {"inner vector", call_of(2, start().put(one).put(none).put(one).put(0).put(size))},
        {"tensor", call_of(3, start().put(one).put(form).put(shape))},
        {"GPU tensor", call_of(3, start().put(one).put(on_gpu).put(shape))},
        {"view", call_of(3, start().put(none).put(form).put(shape))},
        {"failure's text", frame_of({rpc::frame_kind::failure}, start().put(std::uint16_t{}).put(size).bytes())}};
    for (const auto& lie : lies) {
      INFO(lie.first, " of ", size);
      const reading seen = read_whole(lie.second);
      CHECK(seen.was_refused);
      CHECK(seen.largest_allocation < limit / 16);
    }
  }
}

TEST_CASE("counts that fit the message are refused if their elements would pass the limit in memory") {
  constexpr std::uint64_t count = limit / sizeof(tree) * 2 / 3;
  const auto with_children = [](wire_writer body, std::uint64_t children) {
    return body.put(std::int16_t{}).put(children);
  };
  const reading at_once = read_whole(call_of(1, with_children({}, 8 * count), 8 * count));
  CHECK(at_once.was_refused);
  CHECK(at_once.largest_allocation < limit / 4);

  // Each level alone is within the limit.
  wire_writer nested;
  for (int level = 0; level < 200; ++level) nested = with_children(nested, count);
  const std::string bytes = call_of(1, nested, count);
  const std::size_t before = test::allocations_of_this_thread();
  CHECK(read_whole(bytes).was_refused);
  CHECK(test::allocations_of_this_thread() - before < 100);
}

TEST_CASE("a tree is refused before it is deep enough to overflow the stack") {
  for (const int depth : {200, 1000}) {
    wire_writer body;
    for (int level = 1; level <= depth; ++level) body.put(std::int16_t{}).put(std::uint64_t{level < depth});
    CHECK(read_whole(call_of(1, body)).was_refused == (depth > 256));
  }
}

}  // namespace message_fuzzing
