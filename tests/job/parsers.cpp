// Seeded mutations of sound inputs. fuzz.cpp gives the same targets to libFuzzer.
#include <doctest/doctest.h>

#include <random>

#include "job/parser_targets.hpp"
#include "lockstep/detail/control/call_log.hpp"

namespace lockstep::detail {
namespace {

std::string framed(message_kind kind, const std::string& body) {
  return wire_writer().put(kind).put(static_cast<std::uint32_t>(body.size())).bytes() + body;
}

std::string sound_conversation() {
  std::atomic<std::uint64_t> serials{0};
  call_log log({1, 2, 0}, "", serials);
  for (const operation kind : {operation::all_reduce, operation::all_to_all, operation::receive}) {
    call made{{0, 8, 0, 1, kind}, call_site::here(), 0, 1};
    log.enter({&made, 1});
  }
  const std::string contribution =
      wire_writer().put(log.identity()).put(serials.load()).put(exchange_shape::gather).put_text("part").bytes();
  return framed(message_kind::status, encode_status({{log.peek(3)}, 7, thread_census{{7}, {8}}})) +
         framed(message_kind::contribution, contribution) +
         framed(message_kind::own_fault, encode_fault({error_kind::timeout, 1, "late"})) +
         framed(message_kind::leaving, "\1");
}

std::string mutated(std::string bytes, std::mt19937_64& random) {
  const std::array<std::string, 10> tokens{"-", "[", "]",  ",",           "(x",
                                           ".", "0", "\n", "99999999999", std::string(8, '\xff')};
  for (std::size_t edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at = random() % bytes.size();
    switch (random() % 4) {
      case 0: bytes[at] = static_cast<char>(random()); break;
      case 1: bytes.erase(at, 1 + random() % 8); break;
      case 2: bytes.insert(at, tokens[random() % tokens.size()]); break;
      default: bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8);
    }
  }
  return bytes;
}

}  // namespace

TEST_CASE("no mutation of an environment, a hello or a conversation breaks its parser") {
  const std::vector<std::pair<std::size_t, std::string>> seeds{
      {0,
       "RANK=1\nWORLD_SIZE=4\nLOCAL_RANK=1\nLOCAL_WORLD_SIZE=2\nMASTER_ADDR=[::1]\nMASTER_PORT=80\nLOCKSTEP_TIMEOUT=2."
       "5"},
      {0,
       "SLURM_PROCID=6\nSLURM_STEP_NUM_TASKS=7\nSLURM_LOCALID=0\nSLURM_NODEID=3\nSLURM_JOB_ID=1\nOMP_NUM_THREADS=2,1\n"
       "SLURM_STEP_TASKS_PER_NODE=2(x3),1\nSLURM_STEP_NODELIST=r[1-2]n[08-10,12],b"},
      {0, "PET_NNODES=1:2\nPET_NODE_RANK=1\nPET_RDZV_ENDPOINT=[::1]:80\nPET_RDZV_CONF=timeout=1.5\nSM_HOSTS=[\"a\"]"},
      {1, encode_hello({"job", "token", 1, 2, 3, 4, 5, {0, 9}})},
      {2, sound_conversation()},
      {3, "0-3,8,10-11"}};
  std::mt19937_64 random(4);
  int refused = 0;
  for (const auto& seed : seeds) {
    CHECK(fuzzing::feed(seed.first, seed.second));
    for (int round = 0; round < 1500; ++round)
      refused += fuzzing::feed(seed.first, mutated(seed.second, random)) ? 0 : 1;
  }
  CHECK(refused > 1000);
}

}  // namespace lockstep::detail
