// A layer on another rank, against the same network on one tape.
#include <doctest/doctest.h>

#include <array>
#include <cmath>

#include "common/autograd_remote.hpp"
#include "support/ranks.hpp"

namespace remote_layer {
namespace {

namespace remote = lockstep::remote;
using autograd::tape;
using autograd::tensor;
using autograd::variable;

tensor filled(autograd::device& where, autograd::extent size, float key) {
  std::vector<float> values(size.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(key + static_cast<float>(i * i));
  return {where, size, values};
}

struct layer : remote::trainable {
  layer(autograd::device& where, autograd::extent size, float key)
      : weight{"weight", filled(where, size, key), {}, {}}, bias{"bias", filled(where, {1, size.rows}, -key), {}, {}} {}

  variable operator()(tape& t, variable x) { return t.linear(x, t.use(weight), t.use(bias)); }

  lockstep::parameters trained() override {
    lockstep::parameters list;
    list.add("weight", weight.value, weight.gradient);
    list.add("bias", bias.value, bias.gradient);
    return list;
  }
  void update(const std::vector<lockstep::slot>& /*used*/) override {}

  autograd::parameter weight;
  autograd::parameter bias;
};

const remote::function<remote::handle<layer>()> find_layer{"find"};
const trainer::differentiable_method<layer> forward{"forward"};
const remote::method<layer, std::array<tensor, 2>()> gradients{"gradients"};

void check_same(const tensor& found, const tensor& right) {
  REQUIRE(found.shape() == right.shape());
  double sum = 0;
  for (std::size_t i = 0; i < right.size(); ++i) {
    CHECK(found.data()[i] == doctest::Approx(right.data()[i]).epsilon(1e-6));
    sum += std::abs(right.data()[i]);
  }
  CHECK(sum > 0.01);
}

/// Three layers, of which the caller supplies the middle one. Without the first, that one's input is a constant.
struct network {
  network(autograd::device& where, std::size_t samples, bool has_first,
          const std::function<variable(tape&, variable)>& middle)
      : first(where, {4, 4}, 1), last(where, {2, 3}, 3), own(where) {
    const variable x = own.constant(filled(where, {samples, 4}, static_cast<float>(samples)));
    const variable logits = last(own, middle(own, has_first ? own.relu(first(own, x)) : x));
    loss = own.cross_entropy(logits, own.constant({where, {samples, 1}}));
  }

  layer first;
  layer last;
  tape own;
  variable loss;
};

void check_two_passes(autograd::device& cpu, const remote::service& service, bool has_first) {
  const remote::handle<layer> middle = service.call(lockstep::global_rank(1), find_layer);
  remote::optimizer optimizer(service, {middle});
  const std::array<std::size_t, 2> samples{5, 1};  // one row travels as a vector
  const std::array passes{remote::pass(service), remote::pass(service)};
  const auto start = [&](std::size_t index) {
    return network(cpu, samples.at(index), has_first,
                   [&](tape& t, variable x) { return trainer::call_on_tape(t, passes.at(index), middle, forward, x); });
  };
  std::array split{start(0), start(1)};
  for (network& each : split) each.own.backward(each.loss);

  for (std::size_t index = 0; index < 2; ++index) {
    layer local(cpu, {3, 4}, 2);
    network whole(cpu, samples.at(index), has_first, std::ref(local));
    whole.own.backward(whole.loss);
    check_same(split.at(index).last.weight.gradient, whole.last.weight.gradient);
    if (has_first) check_same(split.at(index).first.weight.gradient, whole.first.weight.gradient);
    optimizer.step(passes.at(index), lockstep::sum_over(1));
    const std::array<tensor, 2> found = middle.call(gradients);
    check_same(found[0], local.weight.gradient);
    check_same(found[1], local.bias.gradient);
  }
}

}  // namespace

TEST_CASE("a remote layer gives the gradients of a local one, with two passes in flight") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto cpu = autograd::make_host_device(autograd::products::plain_loops);
    remote::registry functions;
    functions.add(find_layer, [&](remote::context& call) {
      return call.service().share(std::make_shared<layer>(*cpu, autograd::extent{3, 4}, 2.0F));
    });
    functions.add(forward, [&](layer& own, const remote::pass& pass, const tensor& x, bool needs_gradient) {
      return trainer::record_call(*cpu, pass, x, needs_gradient, std::ref(own));
    });
    functions.add(gradients, [](const layer& own) { return std::array{own.weight.gradient, own.bias.gradient}; });
    const remote::service service(lockstep::host::connect(job), std::move(functions));
    if (job.rank() != 0) return;
    for (const bool has_first : {true, false}) check_two_passes(*cpu, service, has_first);
  });
}

TEST_CASE("an external gradient adds to its input's others, and one of another shape is refused") {
  const auto cpu = autograd::make_host_device();
  tape t(*cpu);
  tensor answer(*cpu, {1, 2}, {10.0F, 20.0F});
  const variable x = t.input({*cpu, {1, 2}});
  const variable y = t.add(x, t.external(x, {*cpu, {1, 2}}, [&](const tensor& /*gradient*/) { return answer; }));
  t.backward(y);
  CHECK(t.gradient(x).to_host() == std::vector{11.0F, 21.0F});
  answer = {*cpu, {2, 1}};
  CHECK_THROWS_AS(t.backward(y), std::invalid_argument);
}

}  // namespace remote_layer
