// The names of the reference that need neither a GPU nor MPI. stored.cpp has those of samplers and checkpoints.
#include <doctest/doctest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#include "any_transport.hpp"
#include "lockstep/lockstep.hpp"
#include "support.hpp"

namespace release {

struct own_half {
  std::uint16_t bits;
};

struct lazy_tensor {
  floats cells;
};

}  // namespace release

template <>
struct lockstep::dtype_traits<release::own_half> {
  static constexpr lockstep::dtype value = lockstep::dtype::f16;
};

template <>
struct lockstep::tensor_traits<release::lazy_tensor> {
  static auto view(release::lazy_tensor& t) { return lockstep::host_view(t.cells.data(), t.cells.size()); }
  static void create(release::lazy_tensor& gradient, const lockstep::tensor_view& value) {
    gradient.cells.resize(value.size());
  }
};

namespace release {

static_assert(std::is_same_v<lockstep::host::communicator, lockstep::communicator<lockstep::host::transport>>);

TEST_CASE("element types") {
  using lockstep::dtype;
  std::string sizes;
  std::string names = " ";
  for (const dtype type : {dtype::f64, dtype::f32, dtype::f16, dtype::bf16, dtype::i8, dtype::u8, dtype::i16,
                           dtype::u16, dtype::i32, dtype::u32, dtype::i64, dtype::u64}) {
    sizes += std::to_string(lockstep::size_of(type));
    const std::string name = std::string(lockstep::name_of(type)) + " ";
    CHECK(names.find(" " + name) == std::string::npos);
    names += name;
  }
  CHECK(sizes == "842211224488");
  CHECK(lockstep::float16(1.5F).bits == 0x3e00);
  CHECK(lockstep::bfloat16(1.5F).bits == 0x3fc0);
  CHECK(static_cast<float>(lockstep::float16(-3.0F)) == -3);
  CHECK(static_cast<float>(lockstep::bfloat16(-3.0F)) == -3);
  own_half half{};
  CHECK(lockstep::host_view(&half, 1).type() == dtype::f16);
}

TEST_CASE("views") {
  using lockstep::dtype;
  using lockstep::memory_kind;
  floats cells(6);
  const float* fixed = cells.data();
  void* untyped = cells.data();
  const lockstep::tensor_view view = lockstep::host_view(cells.data(), 6);
  CHECK(view.data() == untyped);
  CHECK(view.size() == 6);
  CHECK(view.size_bytes() == 24);
  CHECK(view.type() == dtype::f32);
  CHECK(view.memory() == memory_kind::host);
  CHECK(view.defined());
  CHECK(!lockstep::tensor_view().defined());
  CHECK(!view.read_only());
  CHECK(view.as_read_only().read_only());
  CHECK(lockstep::host_view(fixed, 6).read_only());
  CHECK(lockstep::device_view(fixed, 6).read_only());
  CHECK(lockstep::host_view(fixed, 6, dtype::i32).read_only());
  CHECK(lockstep::host_view(untyped, 6, dtype::bf16).size_bytes() == 12);
  CHECK(lockstep::device_view(untyped, 6, dtype::u8).size_bytes() == 6);
  CHECK(lockstep::device_view(cells.data(), 6).memory() == memory_kind::cuda);
  CHECK(lockstep::tensor_view(untyped, 3, dtype::f64, memory_kind::cuda).memory() == memory_kind::cuda);
  CHECK(lockstep::tensor_view(fixed, 6, dtype::f32, memory_kind::host).read_only());
  static_assert(lockstep::tensor_view::max_dimensions == 8);
  CHECK(view.dimensions() == 1);
  CHECK(view.with_shape({2, 3}).dimensions() == 2);
  CHECK(view.with_shape({2, 3}).stride(0) == 3);
  CHECK(view.with_shape(std::vector<std::size_t>{2, 3}).extent(1) == 3);
  CHECK(view.with_shape({2, 3}, {1, 2}).stride(1) == 2);
  CHECK(view.with_shape(std::vector<std::int64_t>{2, 3}, std::array<int, 2>{1, 2}).stride(0) == 1);
  CHECK(view.subview(2, 3).data() == static_cast<void*>(&cells[2]));
  CHECK(view.subview(2, 3).size() == 3);
  CHECK(kind_thrown_by([&] { view.with_shape({4, 4}); }) == lockstep::error_kind::usage);
}

TEST_CASE("errors and ranks") {
  using lockstep::error_kind;
  static_assert(std::is_base_of_v<std::runtime_error, lockstep::error>);
  for (const error_kind kind : {error_kind::usage, error_kind::launch, error_kind::mismatch, error_kind::rank_lost,
                                error_kind::timeout, error_kind::system, error_kind::data}) {
    CHECK(lockstep::error(kind, "why").kind() == kind);
  }
  CHECK(!lockstep::error(error_kind::data, "why").rank().has_value());
  const lockstep::error blamed(error_kind::data, lockstep::global_rank(2), "why");
  CHECK(blamed.rank()->value() == 2);
  CHECK(std::string(blamed.what()).find("why") != std::string::npos);

  const auto compare = [](auto one, auto two) {
    CHECK(one.value() == 1);
    CHECK((one == decltype(one)(1) && one != two && one < two && !(two < one)));
    CHECK((one == 1));
    CHECK((one != 2));
    std::ostringstream text;
    text << two;
    CHECK(text.str().find('2') != std::string::npos);
  };
  compare(lockstep::global_rank(1), lockstep::global_rank(2));
  compare(lockstep::local_rank(1), lockstep::local_rank(2));
}

TEST_CASE("ways to make a job") {
  CHECK(lockstep::available_cores() >= 1);
  CHECK(lockstep::available_gpus() >= 0);
  command_line line;
  int argc = 1;
  char** argv = line.words.data();
  CHECK(lockstep::run(argc, argv, [](lockstep::job& job) { return 6 + job.size(); }) == 7);

  const lockstep::job_options options{30.0, true, 0, false, "a note"};
  CHECK(options.timeout_seconds == 30);
  CHECK(options.note == "a note");
  CHECK(lockstep::job().size() == 1);
  CHECK(lockstep::job(options).rank() == 0);
  CHECK(lockstep::job(argc, argv).local_size() == 1);
  const scoped_variable threads("OMP_NUM_THREADS", "3");
  CHECK(lockstep::job(argc, argv, options).threads() == 3);

  std::atomic<int> seen{0};
  on_ranks(3, [&](lockstep::job& job) {
    const lockstep::local_rank local = job.local_rank();
    CHECK(job.rank() == local.value());
    CHECK(job.size() == 3);
    CHECK(job.local_size() == 3);
    seen += 1 << job.rank().value();
  });
  CHECK(seen.load() == 7);
}

TEST_CASE("a failure has its kind, and fails the job") {
  using lockstep::error_kind;
  const auto fails = [](const rank_body& body) { CHECK(status_on_ranks(2, body) != 0); };
  fails([](lockstep::job& job) {
    const auto kind = kind_thrown_by([&] {
      auto world = lockstep::host::connect(job);
      if (job.rank() == 1) return job.fail(std::runtime_error("a failure that the test asked for"));
      world.barrier();
    });
    if (job.rank() == 0) CHECK(kind == error_kind::rank_lost);
  });
  fails([](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    floats x(job.rank() == 0 ? 1 : 2);
    CHECK(kind_thrown_by([&] {
            world.all_reduce(x, lockstep::reduce_op::sum);
            world.check();
          }) == error_kind::mismatch);
  });

  const scoped_variable deadline("LOCKSTEP_TIMEOUT", "0.3");
  std::atomic<bool> gave_up{false};
  fails([&](lockstep::job& job) {
    if (job.rank() == 0) {
      CHECK(kind_thrown_by([&] { lockstep::host::connect(job).barrier(); }) == error_kind::timeout);
      gave_up = true;
    }
    for (int i = 0; i < 3000 && !gave_up; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  });
}

TEST_CASE("all that takes a world, on shared memory") {
  for (const int ranks : {1, 2, 3}) {
    on_ranks(ranks, [](lockstep::job& job) {
      lockstep::host::communicator world = lockstep::host::connect(job);
      use_world<host_memory>(world);
      use_world<host_memory>(world, world.stream());
    });
  }
}

TEST_CASE("the kinds of tensor on the host") {
  on_ranks(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const float r = place(world).r;
    std::array<float, 2> array{r, 1};
    float plain[2] = {r, 2};  // NOLINT(*-avoid-c-arrays)
    floats weights(2);
    std::vector<float, lockstep::host::allocator<float>> shared(2, r, lockstep::host::allocator<float>(world));
    const std::vector<float, lockstep::host::allocator<float>> from_world(5, world);
    CHECK(from_world.get_allocator() == shared.get_allocator());
    lazy_tensor lazy{{0}};
    lazy_tensor lazy_gradient;
    if (job.rank() == 0) lazy_gradient.cells = {4};

    lockstep::parameters parameters;
    parameters.add("arrays", array, plain);
    parameters.add("vectors", weights, shared);
    parameters.add("lazy", lazy, lazy_gradient);
    lockstep::data_parallel replica(world, parameters);
    static_assert(std::is_same_v<decltype(replica), lockstep::data_parallel<lockstep::host::transport>>);
    replica.synchronize(lockstep::mean_over(1));
    CHECK(array[0] == 0);
    CHECK(plain[0] == 0.5F);
    CHECK(shared[1] == 0.5F);
    CHECK(lazy_gradient.cells == floats{2});
    world.all_reduce(lockstep::host_view(array.data(), 2), lockstep::reduce_op::sum);
    CHECK(array[1] == 2);
  });
}

TEST_CASE("the defaults and the order of options") {
  const lockstep::data_parallel_options usual;
  CHECK((usual.bucket_bytes == 0 && usual.order.empty() && !usual.wire_type));
  CHECK((!usual.shard_optimizer && usual.leaves == 0 && usual.replica_check == lockstep::on_drift::warn));
  const lockstep::data_parallel_options step{64, {lockstep::slot(0)}, {}, true, 8, lockstep::on_drift::fail};
  CHECK((step.bucket_bytes == 64 && step.order.size() == 1 && step.shard_optimizer && step.leaves == 8));
  const lockstep::sampler_options sampler;
  CHECK((sampler.seed == 0 && sampler.shuffle && !sampler.drop_last && !sampler.pad));
  const lockstep::token_budget_options budget;
  CHECK((budget.seed == 0 && budget.shuffle && budget.count_padding && budget.group_samples == 16384));
  CHECK(!lockstep::block_options().drop_last);
  const lockstep::loss_scaler_options scaler;
  CHECK((scaler.initial == 65536 && scaler.floor == 1 && scaler.growth_interval == 2000));
}

TEST_CASE("the loss scaler") {
  CHECK(lockstep::loss_scaler().scale() == 65536);
  lockstep::loss_scaler scaler(lockstep::loss_scaler_options{8, 4, 2});
  CHECK(!scaler.update(false));
  CHECK(!scaler.update(false));
  CHECK(scaler.update(true));
  const lockstep::loss_scaler_state state = scaler.state();
  CHECK(state.scale == 4);
  CHECK(state.clean_steps == 1);
  scaler.restore(lockstep::loss_scaler_state{32, 1});
  scaler.update(true);
  CHECK(scaler.scale() == 64);
}

TEST_CASE("the loader") {
  on_ranks(1, [](lockstep::job& job) {
    const lockstep::batch_sampler sampler(job, 4, 2, {0, false, false, false});
    const auto fetch = [](std::uint64_t index) { return std::vector<int>(index + 1, static_cast<int>(index)); };
    const lockstep::pad_collate<int> collate{-1, 3};
    CHECK((collate.padding == -1 && collate.width_multiple == 3));
    lockstep::loader_options options;
    options.workers = 2;
    options.depth = 3;
    lockstep::loader loader(job, sampler.epoch(0), fetch, collate, options);
    CHECK(loader.workers() == 2);
    const lockstep::loaded_batch<lockstep::batch_sampler::batch, lockstep::padded_batch<int>>* first = loader.next();
    CHECK(first->batch[1] == 1);
    CHECK(first->data.values == std::vector<int>{0, -1, -1, 1, 1, -1});
    CHECK(first->data.lengths == std::vector<std::uint64_t>{1, 2});
    CHECK(first->data.width == 3);
    CHECK(first->data.tokens == 3);
    CHECK(loader.next()->data.width == 6);
    CHECK(loader.next() == nullptr);

    lockstep::loader by_default(job, sampler.epoch(0), fetch, lockstep::pad_collate<int>{0});
    std::uint64_t samples_and_tokens = 0;
    for (auto& [batch, data] : by_default) samples_and_tokens += batch.size() + data.tokens;
    CHECK(samples_and_tokens == 14);
  });
}

}  // namespace release
