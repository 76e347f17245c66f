// Remote calls whose tensors, parameters and weights are on GPUs.
#include "lockstep/remote.hpp"

#include <memory>

#include "cuda/support.hpp"
#include "support/networks.hpp"
#include "support/played_hosts.hpp"

namespace remote_tests {

using floats = std::vector<float>;
using test::gpu_world;

/// A user's tensor that is always on the GPU. Copies share it.
struct on_gpu {
  on_gpu() = default;
  explicit on_gpu(const floats& values) : array(std::make_shared<test::gpu_array<float>>(values)) {}

  std::shared_ptr<test::gpu_array<float>> array;
  /// What the next `create` on this thread takes, as from a caching allocator.
  static inline thread_local std::shared_ptr<test::gpu_array<float>> cached;
};

/// One that is always in host memory.
struct on_host {
  floats values;
};

}  // namespace remote_tests

template <>
struct lockstep::tensor_traits<remote_tests::on_gpu> {
  static tensor_view view(remote_tests::on_gpu& tensor) {
    return tensor.array ? device_view(tensor.array->data(), tensor.array->size()) : tensor_view();
  }
  static void create(remote_tests::on_gpu& tensor, const tensor_view& like) {
    tensor.array = std::move(remote_tests::on_gpu::cached);
    if (!tensor.array) tensor.array = std::make_shared<test::gpu_array<float>>(like.size());
  }
};

template <>
struct lockstep::tensor_traits<remote_tests::on_host> {
  static auto view(remote_tests::on_host& tensor) { return host_view(tensor.values.data(), tensor.values.size()); }
  static void create(remote_tests::on_host& tensor, const tensor_view& like) { tensor.values.resize(like.size()); }
};

namespace remote_tests {

namespace remote = lockstep::remote;

constexpr lockstep::global_rank rank_0(0);
constexpr lockstep::global_rank rank_1(1);

const remote::function<on_gpu(on_gpu)> twice{"twice"};
/// The same function, as a rank with another tensor type declares it.
const remote::function<on_host(on_host)> twice_on_host{"twice"};

floats counting(std::size_t size, float step = 1) {
  floats values(size);
  for (std::size_t i = 0; i < size; ++i) values[i] = step * static_cast<float>(i % 1009);
  return values;
}

floats times(floats values, float factor) {
  for (float& each : values) each *= factor;
  return values;
}

remote::registry doubling_on(int gpu) {
  remote::registry functions;
  functions.add(twice, [gpu](const on_gpu& x) {
    int current = -1;
    test::succeed(cudaGetDevice(&current));
    CHECK(current == gpu);
    return on_gpu(times(x.array->read(), 2));
  });
  return functions;
}

/// Small tensors lie in a message's body, and large ones follow it.
void check_doubles(const remote::service& service, lockstep::global_rank callee) {
  for (const std::size_t size : {3U, 70'000U})
    CHECK((service.call(callee, twice, on_gpu(counting(size))).array->read() == counting(size, 2)));
}

gpu_world connect_own_gpu(lockstep::job& job) {
  lockstep::cuda::options chosen;
  chosen.device = job.rank().value();
  return standin::connect(job, chosen);
}

TEST_SUITE_BEGIN("remote");

TEST_CASE("GPU tensors are arguments and results, and a handler's thread has its rank's GPU") {
  test::cuda_backend::run(2, [](gpu_world& world) {
    const remote::service service(world, doubling_on(lockstep::cuda::device_of(world)));
    check_doubles(service, rank_0);
    check_doubles(service, rank_1);
  });
}

TEST_CASE("a call's tensors are read and written in the order of the communicator's stream") {
  test::cuda_backend::run(2, [](gpu_world& world) {
    const auto stream = test::make_stream();
    world.set_stream(stream.get());
    // These come first, since an allocation or a kernel's loading would wait out a delay.
    const on_gpu own(floats(300));
    const on_gpu reused(floats(300));
    test::fill(*own.array, 0.0F, stream.get());
    const auto fill_late = [&](const on_gpu& tensor, float value) {
      test::delay(stream.get());
      test::fill(*tensor.array, value, stream.get());
    };
    remote::registry functions;
    functions.add(twice, [&](const on_gpu& x) {
      fill_late(own, 2 * x.array->read().at(0));
      return on_gpu(own);
    });
    remote::service service(world, std::move(functions));
    if (world.rank() == 0) {
      fill_late(own, 4);
      auto answer = service.call_async(rank_1, twice, own);
      lockstep::detail::poll_until([&] { return answer.ready(); });
      fill_late(reused, -1);
      on_gpu::cached = reused.array;
      CHECK(answer.get().array == reused.array);
      CHECK((reused.array->read(stream.get()) == floats(300, 8)));
    }
    service.shutdown();
    world.set_stream(nullptr);
  });
}

TEST_CASE("tensors go between a rank with a GPU and one without") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto cpus = lockstep::host::connect(job);
    const gpu_world own_gpu = standin::connect(job).split(job.rank().value());
    if (job.rank() == 0) {
      const remote::service service(cpus, own_gpu, doubling_on(0));
      return check_doubles(service, rank_1);
    }
    remote::registry functions;
    functions.add(twice_on_host, [](const on_host& x) { return on_host{times(x.values, 2)}; });
    const remote::service service(cpus, std::move(functions));
    const std::string refusal = test::message_of([&] { service.call(rank_0, twice, on_gpu(counting(3))); });
    CHECK_MESSAGE(test::contains(refusal, "rank 1: cannot call 'twice': a tensor is in GPU memory, but"), refusal);
    for (const std::size_t size : {3U, 70'000U})
      CHECK((service.call(rank_0, twice_on_host, {counting(size)}).values == counting(size, 2)));
  });
}

TEST_CASE("across hosts, a CPU communicator carries the calls of GPUs") {
  const test::traffic sent = test::on_played_hosts(3, "aab", [](lockstep::host::communicator& cpus) {
    const remote::service service(cpus, connect_own_gpu(cpus.job()), doubling_on(cpus.rank().value()));
    check_doubles(service, lockstep::global_rank((cpus.rank().value() + 1) % 3));
  });
  CHECK(sent.at({1, 2}) > 70'000 * sizeof(float));
}

TEST_CASE("across hosts, a GPU communicator alone is refused") {
  const std::string refusal = test::message_of([] {
    test::on_threads(2, [](lockstep::job& job) {
      test::play_hosts(job, "ab");
      const remote::service service(connect_own_gpu(job), {});
    });
  });
  CHECK_MESSAGE(test::contains(refusal, "NCCL carries no calls; pass it a communicator from ucx::connect"), refusal);
}

/// Its step has a rate of 1.
struct bias_layer : remote::trainable {
  lockstep::parameters trained() override {
    lockstep::parameters list;
    list.add("bias", bias, gradient);
    return list;
  }

  void update(const std::vector<lockstep::slot>& /*used*/) override {
    floats values = bias.array->read();
    const floats step = gradient.array->read();
    for (std::size_t i = 0; i < values.size(); ++i) values[i] -= step.at(i);
    bias = on_gpu(values);
  }

  on_gpu bias{floats{10, 20}};
  on_gpu gradient;
};

TEST_CASE("a pass steps parameters on a GPU, with weights that are on the trainers' GPUs") {
  static const remote::function<remote::handle<bias_layer>()> model{"model"};
  static const remote::method<bias_layer, remote::recorded<on_gpu>(remote::pass)> forward{"forward"};
  test::cuda_backend::run(3, [](gpu_world& world) {
    const auto layer = std::make_shared<bias_layer>();
    remote::handle<bias_layer> shared;
    remote::registry functions;
    functions.add(model, [&](remote::context& call) { return shared ? shared : shared = call.service().share(layer); });
    functions.add(forward, [](bias_layer& own, const remote::pass& pass) {
      return pass.record<on_gpu>(own.bias, [&own](remote::pass& of, std::vector<on_gpu> gradients) {
        of.add_gradient(own.bias, gradients.at(0));
        return gradients;
      });
    });
    const gpu_world trainers = world.split(world.rank() == 0 ? 0 : 1);
    remote::service service(world, std::move(functions));
    if (world.rank() != 0) {
      const float rank = test::rank_of(world);
      const remote::handle<bias_layer> owned = service.call(rank_0, model);
      remote::optimizer optimizer(service, trainers, {owned});
      const remote::pass pass(service);
      auto answer = owned.call(forward, pass);
      CHECK((answer.value.array->read() == floats{10, 20}));
      const floats gradient{4 * rank, -8 * rank};
      CHECK((pass.attach(answer).backward({on_gpu(gradient)}).at(0).array->read() == gradient));
      const test::gpu_array<float> samples(floats{2 * rank - 1});
      CHECK(optimizer.step(pass, lockstep::mean_over(samples.data())).total_weight == 4);
    }
    service.shutdown();
    // The mean of (4, -8) with weight 1 and (8, -16) with weight 3.
    if (world.rank() == 0) CHECK((layer->bias.array->read() == floats{10 - 7, 20 + 14}));
  });
}

TEST_SUITE_END();

}  // namespace remote_tests
