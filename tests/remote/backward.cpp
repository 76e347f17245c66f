// Passes and the optimizer, on a chain of layers whose gradients are known in closed form.
#include <atomic>
#include <cmath>
#include <limits>
#include <vector>

#include "remote/support.hpp"
#include "support/warnings.hpp"

namespace remote_backward {
namespace {

using namespace test;  // NOLINT(*-using-namespace)
using world_type = lockstep::host::communicator;
using numbers = std::vector<double>;

/// Multiplies by its weight, and hands the result to the next layer if there is one. Its step has a rate of 1.
struct layer : remote::trainable {
  layer(double first, remote::handle<layer> following) : weight{first}, next(std::move(following)) {}

  lockstep::parameters trained() override {
    lockstep::parameters list;
    list.add("spare", spare, spare_gradient);
    list.add("weight", weight, gradient);
    return list;
  }

  void update(const std::vector<lockstep::slot>& used) override {
    if (gradient[0] == 13) throw std::runtime_error("an unlucky gradient");
    CHECK((used == std::vector{lockstep::slot(1)}));
    weight[0] -= gradient[0];
  }

  numbers weight;
  numbers gradient;
  numbers spare{0};
  numbers spare_gradient;
  remote::handle<layer> next;
  std::shared_ptr<int> graphs = std::make_shared<int>();
};

using layer_handle = remote::handle<layer>;

const remote::function<layer_handle(double, layer_handle)> make_layer{"make layer"};
const remote::method<layer, remote::recorded<numbers>(remote::pass, numbers)> forward{"forward"};
const remote::method<layer, double()> weight_of{"weight"};
const remote::method<layer, long()> graphs_of{"graphs"};

remote::recorded<numbers> run_forward(layer& own, const remote::pass& pass, const numbers& x) {
  numbers y = x;
  for (double& each : y) each *= own.weight[0];
  std::optional<remote::node<numbers>> rest;
  if (own.next) {
    auto answer = own.next.call(forward, pass, y);
    rest = pass.attach(answer);
    y = answer.value;
  }
  return pass.record<numbers>(y,
                              [&own, x, rest, counted = own.graphs](remote::pass& of, std::vector<numbers> gradients) {
                                if (rest) gradients = rest->backward(gradients);
                                numbers& dy = gradients.at(0);
                                numbers dw{0};
                                for (std::size_t i = 0; i < x.size(); ++i) {
                                  dw[0] += dy.at(i) * x[i];
                                  dy[i] *= own.weight[0];
                                }
                                of.add_gradient(own.weight, dw);
                                return gradients;
                              });
}

remote::registry layers() {
  remote::registry functions;
  functions.add_constructor(make_layer);
  functions.add(forward, run_forward);
  functions.add(weight_of, [](const layer& own) { return own.weight[0]; });
  functions.add(graphs_of, [](const layer& own) { return own.graphs.use_count() - 1; });
  return functions;
}

/// Of `factor` times the sum of the outputs. Gives the inputs' gradient.
numbers differentiate(const remote::pass& pass, const layer_handle& first, const numbers& x, double factor = 1) {
  auto answer = first.call(forward, pass, x);
  return pass.attach(answer).backward({numbers(x.size(), factor)}).at(0);
}

TEST_CASE("trainers with unequal shares step nested owners with the global mean on shared_memory") {
  static const remote::function<std::vector<layer_handle>()> model{"model"};
  shared_memory::run(5, [](world_type& world) {
    std::vector<layer_handle> chain;
    gate built;
    remote::registry functions = layers();
    functions.add(model, [&] { return built.pass(), chain; });
    const remote::service service(world, std::move(functions));
    const auto trainers = world.split(world.rank() == 0 ? 0 : 1);
    if (world.rank() == 0) {
      // The chain comes back to its first owner.
      const layer_handle third = service.call(rank_0, make_layer, 5, {});
      const layer_handle second = service.call(rank_2, make_layer, 3, third);
      chain = {service.call(rank_0, make_layer, 2, second), second, third};
      built.open();
    }
    world.barrier();
    if (world.rank() == 0) return;
    const std::vector<layer_handle> all = service.call(rank_0, model);
    remote::optimizer optimizer(service, trainers, {all[0], all[1], all[2]});

    // The global batch is 1 to 7, whose mean is 4.
    const remote::pass pass(service);
    const remote::pass another(service);
    std::vector<remote::weighted_pass> passes;
    if (trainers.rank() == 0) {
      CHECK(differentiate(pass, all[0], {1, 2}) == numbers{30, 30});
      passes.push_back({pass, lockstep::sum_over(2)});
    } else if (trainers.rank() == 1) {
      differentiate(pass, all[0], {3, 4, 5, 6}, 0.25);
      differentiate(another, all[0], {7}, 8);
      passes = {{pass, lockstep::mean_over(4)}, {another, lockstep::mean_over(1).with_loss_scale(8)}};
    } else if (trainers.rank() == 2) {
      differentiate(pass, all[0], {std::numeric_limits<double>::infinity()});
      differentiate(another, all[0], {1000});
      passes.push_back({pass, lockstep::mean_over(0)});
    }
    const remote::step_outcome outcome = optimizer.step(passes);
    CHECK((outcome.total_weight == 7 && outcome.finite && !outcome.end_of_data));
    CHECK(outcome.norm == doctest::Approx(std::sqrt(60. * 60 + 40 * 40 + 24 * 24)).epsilon(1e-12));
    CHECK(all[0].call(weight_of) == doctest::Approx(2 - 4 * 3 * 5).epsilon(1e-12));
    CHECK(all[1].call(weight_of) == doctest::Approx(3 - 4 * 2 * 5).epsilon(1e-12));
    CHECK(all[2].call(weight_of) == doctest::Approx(5 - 4 * 2 * 3).epsilon(1e-12));
    CHECK_FALSE(optimizer.step({}).end_of_data);
    CHECK(optimizer.step(remote::pass(), lockstep::end_of_data()).end_of_data);
  });
}

TEST_CASE("a dropped pass frees its graphs, and a step clips, refuses and skips, on shared_memory") {
  shared_memory::run(3, [](world_type& world) {
    const remote::service service(world, layers());
    if (world.rank() != 0) return;
    const layer_handle second = service.call(rank_2, make_layer, 3, {});
    const layer_handle first = service.call(rank_1, make_layer, 4, second);
    const auto is_freed = [&] {
      return eventually([&] { return first.call(graphs_of) + second.call(graphs_of) == 0; });
    };
    remote::optimizer optimizer(service, {first, second});

    std::optional<remote::pass> pass(service);
    auto orphan = service.call(rank_1, make_layer, 7, second).call(forward, *pass, {1});
    first.call(weight_of);
    CHECK(pass->attach(orphan).backward({{1}}).at(0) == numbers{21});
    auto answer = first.call(forward, *pass, {100});
    const remote::node<numbers> node = pass->attach(answer);
    node.backward({{1}});
    CHECK(second.call(graphs_of) == 2);
    pass.reset();
    CHECK(is_freed());
    CHECK_SAYS(error_of([&] { node.backward({{1}}); }).what(), "whose remote::pass is gone");

    pass.emplace(service);
    answer = first.call(forward, *pass, {1});
    CHECK_SAYS(error_of([&] { remote::pass(service).attach(answer); }).what(), "a call with another pass");
    CHECK_THROWS_AS(pass->attach(answer).backward({{}}), remote::handler_error);
    CHECK_SAYS(error_of([&] { optimizer.step(*pass, lockstep::sum_over(1)); }).what(), "whose backward has failed");

    pass.emplace(service);
    differentiate(*pass, first, {1});
    CHECK_FALSE(optimizer.step(*pass, lockstep::sum_over(1), {0, std::numeric_limits<double>::quiet_NaN()}).finite);
    CHECK(is_freed());
    CHECK_SAYS(error_of([&] { differentiate(*pass, first, {1}); }).what(), "has been stepped");

    // The gradients are 3 and 4.
    pass.emplace(service);
    differentiate(*pass, first, {0.5, 0.5});
    const remote::step_outcome clipped = optimizer.step(*pass, lockstep::sum_over(2).keep_sum(), {1.3, 12});
    CHECK(clipped.norm == 13);
    CHECK(first.call(weight_of) == doctest::Approx(3.7));
    CHECK(second.call(weight_of) == doctest::Approx(2.6));
  });
}

TEST_CASE("an owner's exception reaches every trainer, and mistakes in a step are named") {
  static const remote::function<layer_handle()> shared_layer{"shared layer"};
  const std::string printed = printed_by(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const auto only = std::make_shared<layer>(1, layer_handle());
    layer_handle made;
    remote::registry functions = layers();
    functions.add(shared_layer, [&](remote::context& call) { return made ? made : made = call.service().share(only); });
    const remote::service service(world, std::move(functions));
    const layer_handle shared = service.call(rank_0, shared_layer);
    remote::optimizer together(service, world, {shared});
    const remote::pass unlucky(service);
    differentiate(unlucky, shared, {13});
    CHECK_SAYS(error_of([&] { together.step(unlucky, lockstep::sum_over(1)); }).what(), "an unlucky gradient");
    CHECK_SAYS(error_of([&] { together.step({}, {job.rank().value() * 1.0, 0}); }).what(), "rank 1: its step_options");
    together.step(remote::pass(service), lockstep::sum_over(1));

    const layer_handle beside = service.call(rank_0, make_layer, 1, service.call(rank_1, make_layer, 1, {}));
    const remote::pass stale(service);
    differentiate(stale, shared, {1});
    differentiate(stale, beside, {1});
    world.barrier();
    remote::optimizer(service, {shared}).step(stale, lockstep::sum_over(1));
    const remote::optimizer each_its_own(service, world, {beside});
  });
  CHECK_SAYS(printed, "no gradient for any of its objects; was backward run");
  CHECK_SAYS(printed, "a step leaves out parameters here");
  CHECK_SAYS(printed, "a step leaves out rank 1");
  CHECK_SAYS(printed, "make each object once, and pass its handle on");
}

TEST_CASE("a forgotten step, backward or add_gradient draws a warning") {
  static const remote::function<remote::recorded<numbers>(remote::pass)> forgetful{"forgetful"};
  const std::string printed = printed_by(1, [](lockstep::job& job) {
    remote::registry functions = layers();
    functions.add(forgetful, [](const remote::pass& pass) {
      return pass.record<numbers>(numbers{1}, [](remote::pass& /*same*/, std::vector<numbers> given) { return given; });
    });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    const std::vector<layer_handle> all{service.call(rank_0, make_layer, 1, {})};
    for (int step = 0; step < 3; ++step) differentiate(remote::pass(service), all[0], {1});
    const remote::pass pass(service);
    auto answer = service.call(rank_0, forgetful, pass);
    const remote::node<numbers> node = pass.attach(answer);
    CHECK_SAYS(error_of([&] { node.backward({}); }).what(), "was given no gradient");
    node.backward({{1}});
    answer = all[0].call(forward, pass, {1});
    pass.attach(answer);
    remote::optimizer(service, all).step(pass, lockstep::sum_over(1));
  });
  CHECK_SAYS(printed, "has never stepped one");
  CHECK_SAYS(printed, "a remote call has had no backward");
  CHECK_SAYS(printed, "it must hand each to `add_gradient`");
}

TEST_CASE("a gradient that is stale draws a warning") {
  const std::string printed = printed_by(1, [](lockstep::job& job) {
    const remote::service service(lockstep::host::connect(job), layers());
    const layer_handle only = service.call(rank_0, make_layer, 1, {});
    remote::optimizer optimizer(service, {only});
    const std::array passes{remote::pass(service), remote::pass(service)};
    for (const remote::pass& each : passes) differentiate(each, only, {0.25});
    for (const remote::pass& each : passes) optimizer.step(each, lockstep::sum_over(1));
    CHECK(only.call(weight_of) == 0.5);
  });
  CHECK_SAYS(printed, "'weight' was updated between a pass's forward and its step");
}

}  // namespace
}  // namespace remote_backward
