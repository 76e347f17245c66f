// The 8-bit wire on GPUs, against the host's bits.
#include "cuda/support.hpp"
#include "training/int8_suite.hpp"

TEST_SUITE_BEGIN("int8");
LOCKSTEP_INT8_SUITE(test::cuda_backend)

namespace test::training_suite {

TEST_CASE("GPUs give the host's bits on the int8 wire, and on one host each of them counts as a host") {
  cuda_backend::run(3, [](gpu_world& world) {
    const lockstep::host::communicator cpus = lockstep::host::connect(world.job());
    for (int8_setting setting :
         {int8_setting{{7, 9, 7}}, {{7, 7, 7}, false, dtype::f16}, {{9, 7, 7}, true, dtype::bf16}}) {
      int8_trial on_gpus(world, setting);
      if (setting.hosts == host_list{7, 7, 7}) setting.hosts = {1, 2, 3};
      int8_trial on_cpus(cpus, setting);
      for (std::uint64_t seed = 0; seed < 3; ++seed) CHECK(on_gpus.step(seed) == on_cpus.step(seed));
    }
  });
}

TEST_CASE("a captured int8 step carries its error from replay to replay") {
  cuda_backend::run(2, [](gpu_world& world) {
    const auto stream = make_stream();
    world.set_stream(stream.get());
    for (const bool sharded : {false, true}) {
      int8_trial eager(world, {{7, 9}, sharded});
      int8_trial replayed(world, eager.setting);
      const lockstep::cuda::captured_step step(replayed.replica(), stream.get(), [&] {
        replayed.replica().synchronize(mean_over(1));
        replayed.replica().gather_weights();
      });
      for (int turn = 0; turn < 3; ++turn) {
        replayed.write(1);
        CHECK(step.replay().finite());
        CHECK(replayed.result() == eager.step(1));
      }
    }
    world.check();
    world.set_stream(nullptr);
  });
}

// One rank is enough for this suite, which also runs under compute-sanitizer.
TEST_CASE("the int8 kernels match the host on more slices than a launch takes" * doctest::test_suite("kernels")) {
  using namespace lockstep::detail;
  constexpr std::size_t pieces = cuda_device::slices_per_launch + 9;
  const auto size_of_piece = [](std::size_t piece) { return piece % 50 == 1 ? 515 : 1 + piece % 37; };
  std::size_t count = 0;
  std::size_t blocks = 0;
  for (std::size_t piece = 0; piece < pieces; ++piece) {
    count += size_of_piece(piece);
    blocks += int8_blocks_for(size_of_piece(piece));
  }

  const auto sum_on = [&](const auto& world, dtype type, std::size_t skew) {
    random_stream random(1);
    const auto draw = [&](std::size_t) { return random.chance(9) ? 0 : random.real(); };
    bytes stored = encode(generate(count, draw), type);
    stored.insert(stored.begin(), skew, 0);
    const tensor own(world, decode(stored, dtype::u8), dtype::u8);
    const slice whole{slice_of(own.view()).at(skew), count, type};
    const tensor plain(world, generate(2 * count, draw));
    const tensor errors(world, numbers(blocks * int8_block::length));
    const tensor coded(world, numbers(2 * blocks * sizeof(int8_block)), dtype::u8);
    const tensor scale(world, {0.25}, dtype::f64);
    const tensor flag(world, {0}, dtype::u32);
    std::vector<slice> slices;
    for (std::size_t first = 0; first < count; first += slices.back().count)
      slices.push_back(whole.part(first, size_of_piece(slices.size())));

    auto* const out = static_cast<int8_block*>(coded.view().data());
    auto* const non_finite = static_cast<std::uint32_t*>(flag.view().data());
    const carried_error error{static_cast<float*>(errors.view().data()), non_finite};
    int8_terms terms{static_cast<const double*>(scale.view().data()),
                     static_cast<const float*>(plain.view().data()),
                     2,
                     count,
                     out,
                     0,
                     blocks};
    auto& device = comm_of(world).device();
    device.enqueue(comm_of(world).stream(), [&] {
      for (; terms.coded_terms < 2; ++terms.coded_terms)
        device.quantise(slices, terms, error, out + terms.coded_terms * blocks);
      device.dequantise(terms, slices, non_finite);
    });
    CHECK(flag.get() == numbers{0});
    return std::pair(own.get_bytes(), errors.get_bytes());
  };
  cuda_backend::run(1, [&](gpu_world& world) {
    const lockstep::host::communicator cpu = lockstep::host::connect(world.job());
    for (const dtype type : {dtype::f32, dtype::f16, dtype::bf16}) {
      for (const std::size_t skew : {size_of(type), std::size_t{1}})
        CHECK((sum_on(world, type, skew) == sum_on(cpu, type, skew)));
    }
  });
}

}  // namespace test::training_suite

TEST_SUITE_END();
