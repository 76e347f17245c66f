// Backward across remote calls, and the step after it.
#include "lockstep/adapters/libtorch/remote.hpp"

#include <array>
#include <atomic>
#include <map>
#include <optional>
#include <thread>
#include <tuple>

#include "libtorch/support.hpp"
#include "remote/support.hpp"

namespace libtorch_tests::remote_calls {

namespace remote = lockstep::remote;
using test::error_of;
using test::eventually;
using test::rank_0;
using test::rank_1;
using test::rank_2;
using tensors = std::vector<Tensor>;

using stage = lockstep::libtorch::trainable<torch::nn::Sequential, torch::optim::SGD>;
const remote::function<remote::handle<stage>()> get_stage{"get stage"};
const remote::method<stage, remote::recorded<torch::Tensor>(remote::pass, torch::Tensor)> forward{"forward"};

/// One signature for most tests, since each costs compile time.
using any_code = std::function<tensors(const remote::pass&, tensors)>;
const remote::function<remote::recorded<tensors, Tensor>(remote::pass, tensors)> run{"run"};

remote::registry serving(any_code code) {
  remote::registry functions;
  functions.add(run, adapter::differentiable(std::move(code)));
  return functions;
}

/// Rank 1 serves `code`, and rank 0 runs `caller`.
void run_against(const any_code& code, const std::function<void(const remote::service&)>& caller) {
  run_silently(2, [&](const world_type& world) {
    const remote::service service(world, serving(code));
    if (world.rank() == 0) caller(service);
  });
}

/// Any parameter that is stepped changes, even with a gradient of zero.
optim::SGDOptions decaying() { return optim::SGDOptions(0.1).momentum(0.5).weight_decay(0.1); }

nn::Sequential layer(std::int64_t inputs, std::int64_t outputs) {
  return initialised(nn::Sequential(nn::Linear(inputs, outputs), nn::Tanh()));
}

Tensor leaf(torch::IntArrayRef shape, double key = 1) { return pattern(shape, key).requires_grad_(); }

TEST_CASE("the manual's remote layer trains as a local one does") {
  const Tensor samples = pattern({5, 4});
  nn::Sequential lower = layer(4, 3);
  nn::Sequential upper = layer(3, 1);
  run_silently(2, [&](const world_type& world) {
    const auto own_stage = world.rank() == 1 ? std::make_shared<stage>(lower, 0.1) : nullptr;
    remote::registry functions;
    functions.add(get_stage, [&](remote::context& call) { return call.service().share(own_stage); });
    functions.add(forward, lockstep::libtorch::differentiable(
                               [](stage& own, const torch::Tensor& x) { return own.model->forward(x); }));
    const remote::service service(world, std::move(functions));

    if (world.rank() == 0) {
      const remote::handle<stage> far = service.call(lockstep::global_rank(1), get_stage);
      remote::optimizer far_optimizer(service, {far});
      torch::optim::SGD optimizer(upper->parameters(), 0.1);
      for (int step = 0; step < 3; ++step) {
        const remote::pass pass(service);
        const torch::Tensor hidden = lockstep::libtorch::call(pass, far, forward, samples);
        optimizer.zero_grad();
        upper->forward(hidden).square().mean().backward();
        optimizer.step();
        far_optimizer.step(pass, lockstep::mean_over(samples.size(0)));
      }
    }
  });
  nn::Sequential whole;
  nn::Sequential found;
  for (const auto& part : {layer(4, 3), layer(3, 1)}) whole->extend(*part);
  for (const auto& part : {lower, upper}) found->extend(*part);
  optim::SGD optimizer(whole->parameters(), 0.1);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    whole->forward(samples).square().mean().backward();
    optimizer.step();
  }
  check_same_state(*found, *whole);
}

TEST_CASE("trainers with uneven and empty shares train a model that lies on three ranks and on themselves") {
  // Ranks 0 and 1 own layers, and rank 0's backward is asked for again while it waits for rank 1's.
  const auto make_parts = [] {
    return std::vector{layer(4, 5), layer(5, 6), layer(6, 3), layer(3, 2), layer(4, 4), layer(2, 1)};
  };
  const Tensor batch = pattern({7, 4});
  const std::vector<std::vector<std::int64_t>> shares{{5, 0, 2}, {0, 7, 0}, {1, 2, 4}};
  std::vector<nn::Sequential> expected = make_parts();
  nn::Sequential whole;
  for (const std::size_t part : {4U, 0U, 1U, 2U, 3U, 5U}) whole->extend(*expected[part]);
  optim::SGD reference(whole->parameters(), decaying());
  for (std::size_t step = 0; step < shares.size(); ++step) {
    reference.zero_grad();
    mean_loss(whole, batch).backward();
    reference.step();
  }

  std::vector<nn::Sequential> owned = make_parts();
  std::vector<remote::handle<stage>> stages(4);
  const std::array owners{rank_0, rank_1, rank_0, rank_2};
  static const remote::function<remote::handle<stage>(std::size_t)> stage_at{"stage at"};
  run_silently(5, [&](const world_type& world) {
    const remote::service* own_service = nullptr;
    remote::registry functions;
    functions.add(stage_at, [&](std::size_t index) { return stages[index]; });
    functions.add(forward, adapter::differentiable([&](stage& own, const remote::pass& pass, const Tensor& x) {
                    Tensor y = own.model->forward(x);
                    std::size_t next = 1;
                    while (owned[next - 1].get() != own.model.get()) ++next;
                    if (next == 4) return y;
                    return adapter::call(pass, own_service->call(owners[next], stage_at, next), forward, y);
                  }));
    const remote::service service(world, std::move(functions));
    own_service = &service;
    for (std::size_t i = 0; i < 4; ++i) {
      if (owners[i] == world.rank()) stages[i] = service.share(std::make_shared<stage>(owned[i], decaying()));
    }
    const world_type trainers = world.split(world.rank().value() < 2 ? 0 : 1);
    world.barrier();
    if (world.rank().value() >= 2) {
      const auto at = [&](std::size_t i) { return service.call(owners[i], stage_at, i); };
      remote::optimizer far_optimizer(service, trainers, {at(0), at(1), at(2), at(3)});
      std::vector<nn::Sequential> own = make_parts();
      nn::Module ends;
      ends.register_module("first", own[4]);
      ends.register_module("last", own[5]);
      adapter::distributed_module distributed(trainers, ends);
      optim::SGD optimizer(ends.parameters(), decaying());
      for (const auto& rows : shares) {
        const Tensor samples = share_of(trainers, batch, rows);
        const remote::pass pass(service);
        optimizer.zero_grad();
        distributed.backward(mean_loss(own[5], adapter::call(pass, at(0), forward, own[4]->forward(samples))),
                             mean_over(samples.size(0)));
        optimizer.step();
        CHECK(far_optimizer.step(pass, mean_over(samples.size(0))).total_weight == 7);
      }
      for (const std::size_t part : {4U, 5U}) check_same_state(*own[part], *expected[part]);
    }
    world.barrier();
  });
  for (std::size_t part = 0; part < 4; ++part) check_same_state(*owned[part], *expected[part]);
}

/// Parameters of every awkward kind.
struct oddities : nn::Module {
  oddities() {
    register_parameter("tied", scale);
    filter.set_data(filter.contiguous(at::MemoryFormat::ChannelsLast));
  }

  Tensor forward(const Tensor& rows) const {
    const Tensor looked_up = torch::embedding(table, rows, -1, false, /*sparse=*/true);
    return (looked_up.square().sum() + (filter.flatten() * pattern({24})).sum()) * scale + shift.sum();
  }

  Tensor table = register_parameter("table", pattern({6, 2}));
  Tensor filter = register_parameter("filter", pattern({2, 3, 2, 2}));
  Tensor scale = register_parameter("scale", pattern({}));
  Tensor shift = register_parameter("shift", pattern({3}));  // Its gradient has a stride of 0.
  Tensor unused = register_parameter("unused", pattern({2}));
};

TEST_CASE("concurrent passes stay apart, and reach parameters behind a call that has none of its own") {
  using odd_stage = adapter::trainable<std::shared_ptr<oddities>, optim::SGD>;
  const auto model = std::make_shared<oddities>();
  const auto optimizer_of = [](const oddities& own) {
    return optim::SGD({own.table, own.filter, own.scale, own.shift, own.unused, own.scale}, decaying());
  };
  const Tensor rows = torch::tensor({4, 1, 4});
  run_silently(2, [&](const world_type& world) {
    const remote::service service(world, serving([&](const remote::pass& pass, const tensors& in) {
                                    if (world.rank() == 0) return tensors{model->forward(in[0])};
                                    return adapter::call(pass, rank_0, run, in);
                                  }));
    if (world.rank() != 0) return;
    remote::optimizer optimizer(service, {service.share(std::make_shared<odd_stage>(model, optimizer_of(*model)))});
    const remote::pass kept(service);
    const remote::pass other(service);
    std::thread beside([&] {
      for (int i = 0; i < 5; ++i) adapter::call(other, rank_1, run, {torch::tensor({0, 1})})[0].backward();
    });
    for (int i = 0; i < 5; ++i) adapter::call(kept, rank_1, run, {rows})[0].backward();
    beside.join();
    CHECK_FALSE(model->table.grad().defined());
    optimizer.step(kept, sum_over(5));
    CHECK_FALSE(model->table.grad().defined());

    model->shift.sum().backward();
    const remote::pass mixed(service);
    adapter::call(mixed, rank_1, run, {rows})[0].backward();
    check_says(error_of([&] { optimizer.step(mixed, sum_over(1)); }).what(), "'shift' has a gradient from a local");
  });
  const oddities expected;
  expected.forward(rows).backward();
  expected.table.mutable_grad() = expected.table.grad().to_dense();
  optimizer_of(expected).step();
  check_same_state(*model, expected);
}

struct question {
  Tensor changed;
  std::optional<Tensor> constant;
  std::map<std::string, Tensor> others;
};
using answer = std::tuple<Tensor, int, tensors>;

answer answer_to(question asked) {
  const Tensor& same = asked.others["same"];
  const Tensor product = asked.changed.relu_() * *asked.constant;
  const Tensor picked = torch::embedding(asked.others["table"], asked.others["rows"], -1, false, /*sparse=*/true);
  return {product,
          asked.constant->requires_grad() ? 1 : 0,
          {same, product, product.argmax(), product.detach(), Tensor(), asked.others["unused"] * 2, picked.t()}};
}

TEST_CASE("tensors anywhere in a call get the gradients of a local call") {
  static const remote::function<remote::recorded<answer, Tensor>(const remote::pass&, const question&)> ask{"ask"};
  const auto differentiate = [](const std::function<answer(const question&)>& call) {
    const tensors leaves{leaf({2, 3}), leaf({3}, 2), leaf({3}, 3), leaf({4, 2}, 4)};
    const auto [product, constant_needs_gradient, rest] =
        call({leaves[0].t() * 1,
              pattern({3, 2}),
              {{"same", leaves[1]}, {"unused", leaves[2]}, {"table", leaves[3]}, {"rows", torch::tensor({3, 0})}}});
    CHECK(constant_needs_gradient == 0);
    CHECK((!rest[2].requires_grad() && !rest[3].requires_grad() && !rest[4].defined() && rest[5].requires_grad()));
    (product.sum() + rest[0].square().sum() + (rest[1] * rest[3]).sum() + rest[6].mul_(3).exp().sum()).backward();
    return leaves;
  };
  const tensors expected = differentiate(answer_to);
  run_silently(2, [&](const world_type& world) {
    remote::registry functions;
    functions.add(ask, adapter::differentiable(answer_to));
    const remote::service service(world, std::move(functions));
    if (world.rank() != 0) return;
    const remote::pass pass(service);
    const tensors found = differentiate([&](const question& asked) { return adapter::call(pass, rank_1, ask, asked); });
    for (std::size_t i = 0; i < found.size(); ++i) CHECK_MESSAGE(is_close(found[i].grad(), expected[i].grad()), i);
  });
}

TEST_CASE("a backward computes only what it is asked for, and may retain the graph") {
  nn::Sequential model = layer(4, 1);
  std::atomic<int> second_gradients{0};
  const any_code code = [&](const remote::pass& /*pass*/, const tensors& in) {
    const Tensor second = in[1] * 2;
    second.register_hook([&](const Tensor& /*gradient*/) { ++second_gradients; });
    return tensors{model->forward(in[0] * second).sum()};
  };
  nn::Sequential expected = layer(4, 1);
  const Tensor expected_x = leaf({2, 4});
  expected->forward(expected_x * pattern({4}) * 2).sum().backward();
  optim::SGD(expected->parameters(), 2).step();

  run_silently(1, [&](const world_type& world) {
    const remote::service service(world, serving(code));
    remote::optimizer optimizer(service, {service.share(std::make_shared<stage>(model, 1))});
    const remote::pass pass(service);
    const Tensor x = leaf({2, 4});
    const Tensor y = adapter::call(pass, rank_0, run, {x, leaf({4})})[0];
    CHECK(is_close(torch::autograd::grad({y}, {x}, {}, /*retain_graph=*/true)[0], expected_x.grad()));
    CHECK(second_gradients == 0);
    check_says(error_of([&] { y.backward({}, true, /*create_graph=*/true); }).what(),
               "rank 0: the remote call of 'run' cannot be differentiated twice");
    y.backward({}, /*retain_graph=*/true);
    y.backward();
    CHECK(second_gradients == 2);
    check_says(error_of([&] { y.backward(); }).what(), "give the earlier backward retain_graph");
    optimizer.step(pass, sum_over(1));
  });
  check_same_state(*model, *expected);
}

TEST_CASE("a callee keeps its graph no longer than backward may come") {
  const Tensor weight = leaf({3});
  std::atomic<int> saved{0};
  std::atomic<bool> has_recorded{false};
  const any_code code = [&](const remote::pass& /*pass*/, const tensors& /*in*/) {
    static std::array<double, 3> values{1, 2, 3};
    ++saved;
    has_recorded = at::GradMode::is_enabled();
    const Tensor factor = at::from_blob(values.data(), {3}, [&](void* /*values*/) { --saved; }, at::kDouble);
    return tensors{(weight * factor).sum(), weight};
  };
  run_against(code, [&](const remote::service& service) {
    std::optional<remote::pass> pass(service);
    Tensor y;
    const auto is_freed_by = [&](const std::function<void()>& action) {
      y = adapter::call(*pass, rank_1, run, {})[0];
      CHECK(saved == 1);
      action();
      return eventually([&] { return saved == 0; });
    };
    CHECK(is_freed_by([&] { y.backward(); }));
    CHECK(is_freed_by([&] { y.reset(); }));
    CHECK(is_freed_by([&] {
      y.backward({}, /*retain_graph=*/true);
      CHECK(saved == 1);
      pass.emplace(service);
    }));
    check_says(error_of([&] { y.backward(); }).what(), "whose remote::pass is gone");

    CHECK(has_recorded);
    const torch::NoGradGuard evaluating;
    const tensors results = adapter::call(*pass, rank_1, run, {leaf({1})});
    CHECK((!has_recorded && saved == 0 && !results[0].requires_grad() && !results[1].requires_grad()));
  });
}

TEST_CASE("what fails in a remote forward or backward reaches the caller, and the job goes on") {
  Tensor kept;
  const any_code code = [&](const remote::pass& /*pass*/, const tensors& in) {
    if (in.size() == 2) return tensors{in[0].mm(in[1])};
    if (in.size() == 3) return tensors{in[0].exp().mul_(2).sum()};
    kept = kept.defined() ? kept + in[0] : in[0];
    return tensors{kept.sum()};
  };
  run_against(code, [](const remote::service& service) {
    const remote::pass pass(service);
    const Tensor x = leaf({2, 3});
    const std::string in_forward = error_of([&] { adapter::call(pass, rank_1, run, {x, x}); }).what();
    check_says(in_forward, "cannot be multiplied");
    CHECK_FALSE(test::contains(in_forward, "frame #"));

    const Tensor overwritten = adapter::call(pass, rank_1, run, {x, x, x})[0];
    const lockstep::error in_backward = error_of([&] { overwritten.backward(); });
    check_says(in_backward.what(), "modified by an inplace operation");
    CHECK(in_backward.rank() == rank_1);

    adapter::call(pass, rank_1, run, {x})[0].backward();
    CHECK(is_close(x.grad(), torch::ones_like(x)));
    check_says(error_of([&] { adapter::call(pass, rank_1, run, {x})[0].backward(); }).what(),
               "another call's argument");
    check_says(error_of([&] { service.call(rank_1, run, pass, {}); }).what(), "use lockstep::libtorch::call");
    check_says(error_of([&] { adapter::call({}, rank_1, run, {}); }).what(), "an empty remote::pass");
  });
}

TEST_CASE("a plain call sends any dense tensor, and warns once if it cuts a graph") {
  static const remote::function<tensors(tensors)> echo{"echo"};
  const auto printed_after = [](const tensors& sent) {
    return printed_by(1, [&](const world_type& world) {
      remote::registry functions;
      functions.add(echo, [](const tensors& in) { return in; });
      const remote::service service(world, std::move(functions));
      const tensors found = service.call(rank_0, echo, sent);
      for (std::size_t i = 0; i < sent.size(); ++i) {
        REQUIRE(found.at(i).defined() == sent[i].defined());
        if (!sent[i].defined()) continue;
        CHECK_MESSAGE((found[i].dtype() == sent[i].dtype() && found[i].equal(sent[i]) && !found[i].requires_grad()), i);
        if (sent[i].is_non_overlapping_and_dense() && sent[i].numel() != 0)
          CHECK_MESSAGE(found[i].strides() == sent[i].strides(), i);
      }
    });
  };
  const Tensor images = pattern({2, 3, 8, 9});
  const std::string quiet =
      printed_after({images > 0, images.slice(3, 1, 8, 2), images.contiguous(at::MemoryFormat::ChannelsLast),
                     images.transpose(0, 2), pattern({1}).expand({3, 2}), pattern({}), Tensor(), pattern({0, 3}),
                     images.slice(1, 0, 0), images.to(torch::kBFloat16), images._neg_view(), leaf({2})});
  CHECK_MESSAGE((!test::contains(quiet, "warning") && !test::contains(quiet, "failed")), quiet);
  const std::string printed = printed_after({leaf({2}) * 2, leaf({2}) * 3});
  check_says(printed, "backward will not cross that call");
  CHECK(printed.find("warning") == printed.rfind("warning"));
}

TEST_CASE("a tensor that arrives while a thread is in inference mode can be differentiated") {
  const c10::InferenceMode waiting;
  const Tensor sent = pattern({2});
  Tensor made;
  lockstep::detail::tensor_shipping<Tensor>::make(made, lockstep::detail::view_of(sent));
  CHECK_FALSE(made.is_inference());
}

}  // namespace libtorch_tests::remote_calls
