// The snippets of docs/remote.md and docs/remote-training.md.
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/lockstep.hpp"
#include "remote/support.hpp"

struct my_matrix {
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::vector<float> values;
};

template <>
struct lockstep::tensor_traits<my_matrix> {
  static auto view(my_matrix& m) { return host_view(m.values.data(), m.values.size()).with_shape({m.rows, m.columns}); }
  static void create(my_matrix& m, const tensor_view& like) {
    m = {like.extent(0), like.dimensions() == 2 ? like.extent(1) : 1, std::vector<float>(like.size())};
  }
};

namespace remote_page {

namespace remote = lockstep::remote;
using floats = std::vector<float>;

struct sample {
  floats features;
  std::string label;
};

// Declare each function once, where its callers and its callee both see it.
const remote::function<std::size_t(sample)> store{"store"};

TEST_CASE("the manual's first service stores every rank's samples") {
  test::on_threads(3, [](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    const lockstep::global_rank server(0);
    std::vector<sample> samples;  // before the service, since a handler borrows it

    remote::registry functions;
    if (world.rank() == server) {
      functions.add(store, [&](sample given) {
        samples.push_back(std::move(given));
        return samples.size();
      });
    }
    remote::service service(world, std::move(functions));  // every rank makes one

    const std::size_t first = service.call(server, store, {{1, 2}, "cat"});
    remote::future<std::size_t> second = service.call_async(server, store.with_timeout(30), {{3, 4}, "dog"});
    const std::size_t stored = second.get();
    service.shutdown();  // serves until every rank is here, and every call has ended

    CHECK(first < stored);
    CHECK(samples.size() == (world.rank() == server ? 6 : 0));
  });
}

TEST_CASE("the manual's matrix keeps its shape") {
  test::on_threads(1, [](lockstep::job& job) {
    const remote::function<my_matrix(my_matrix)> echo{"echo"};
    remote::registry functions;
    functions.add(echo, [](my_matrix given) { return given; });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    const my_matrix back = service.call(test::rank_0, echo, {2, 3, {1, 2, 3, 4, 5, 6}});
    CHECK((back.rows == 2 && back.columns == 3 && back.values.back() == 6));
  });
}

const remote::function<float(float)> predict{"predict"};

TEST_CASE("the manual's batching server answers each caller") {
  test::on_threads(3, [](lockstep::job& job) {
    const std::size_t batch_size = 3;
    const auto run_model = [](const floats& all) { return floats{2 * all[0], 2 * all[1], 2 * all[2]}; };
    remote::registry functions;

    floats inputs;
    std::vector<remote::reply<float>> waiting;
    functions.add(predict, [&](remote::reply<float> reply, float input) {
      inputs.push_back(input);
      waiting.push_back(std::move(reply));
      if (waiting.size() < batch_size) return;
      const auto batch = std::exchange(waiting, {});  // if the model throws, these fail as they go
      const floats outputs = run_model(std::exchange(inputs, {}));
      for (std::size_t i = 0; i < outputs.size(); ++i) batch[i].send(outputs[i]);
    });

    const remote::service service(lockstep::host::connect(job), std::move(functions));
    const auto own = static_cast<float>(job.rank().value());
    CHECK(service.call(test::rank_0, predict, own) == 2 * own);
  });
}

struct tally {
  int add(int more) { return total += more; }
  int total = 0;
};

const remote::function<remote::handle<tally>(int)> make_tally{"make tally"};
const remote::method<tally, int(int)> add_to_tally{"tally.add"};

TEST_CASE("the manual's object is made, called and fetched") {
  test::on_threads(2, [](lockstep::job& job) {
    const lockstep::global_rank server(0);
    remote::registry functions;

    functions.add_constructor(make_tally);
    functions.add(add_to_tally, &tally::add);  // or a lambda whose first parameter is a tally&
    functions.add_fetch<tally>();
    remote::service service(lockstep::host::connect(job), std::move(functions));

    const remote::handle<tally> score = service.call(server, make_tally, 10);
    score.call(add_to_tally, 5);
    const tally copy = score.fetch();

    CHECK(copy.total == 15);
  });
}

struct scale_layer : remote::trainable {  // y = w x
  floats w{1};
  floats dw{0};

  lockstep::parameters trained() override {
    lockstep::parameters list;
    list.add("w", w, dw);
    return list;
  }
  void update(const std::vector<lockstep::slot>& /*used*/) override { w[0] -= 0.1F * dw[0]; }

  remote::recorded<floats> forward(const remote::pass& pass, const floats& x) {
    floats y = x;
    for (float& each : y) each *= w[0];
    return pass.record<floats>(y, [this, x](remote::pass& same, const std::vector<floats>& output_gradients) {
      floats dx = output_gradients[0];
      floats gradient{0};
      for (std::size_t i = 0; i < x.size(); ++i) gradient[0] += dx[i] * x[i];
      for (float& each : dx) each *= w[0];
      same.add_gradient(w, gradient);
      return std::vector<floats>{dx};
    });
  }
};

const remote::function<remote::handle<scale_layer>()> get_layer{"get layer"};
const remote::method<scale_layer, remote::recorded<floats>(remote::pass, floats)> forward{"forward"};

TEST_CASE("the manual's parameter server finds the factor behind its data") {
  test::on_threads(4, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);

    const lockstep::global_rank server(0);
    const auto own_layer = world.rank() == server ? std::make_shared<scale_layer>() : nullptr;
    remote::registry functions;
    functions.add(forward, &scale_layer::forward);
    functions.add(get_layer, [&](remote::context& call) { return call.service().share(own_layer); });
    remote::service service(world, std::move(functions));
    const auto trainers = world.split(world.rank() == server ? 0 : 1);

    if (world.rank() != server) {
      const remote::handle<scale_layer> layer = service.call(server, get_layer);
      remote::optimizer optimizer(service, trainers, {layer});
      const lockstep::batch_sampler sampler(trainers, /*samples=*/100, /*global_batch=*/2);
      for (const auto& batch : sampler.epoch(0)) {
        const remote::pass pass(service);
        const floats x(batch.size(), 1);
        remote::recorded<floats> y = layer.call(forward, pass, x);
        const remote::node<floats> node = pass.attach(y);
        for (float& each : y.value) each = 2 * (each - 3);  // the gradient of the summed (y - 3)^2
        node.backward({y.value});
        optimizer.step(pass, lockstep::sum_over(batch.size()));  // every trainer, also with no samples
      }
    }
    service.shutdown();

    if (own_layer) CHECK(own_layer->w[0] == doctest::Approx(3).epsilon(1e-3));
  });
}

}  // namespace remote_page
