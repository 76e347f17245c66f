#include "autograd/tape.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "autograd/optimizer.hpp"
#include "devices.hpp"
#include "lockstep/dtype.hpp"

namespace {

using autograd::parameter;
using autograd::tape;
using autograd::variable;

parameter random_parameter(autograd::device& where, autograd::extent size, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(size.size());
  // Away from 0, where ReLU has no derivative.
  for (float& value : values)
    value = (random() % 2 == 0 ? 1.0F : -1.0F) * (0.1F + static_cast<float>(random() % 900) / 1000);
  return {"p", {where, size, values}, {}, {}};
}

void check_against_finite_differences(autograd::device& where, const std::vector<parameter*>& parameters,
                                      const std::function<variable(tape&)>& forward) {
  tape record(where);
  const auto loss = [&] {
    record.clear();
    const std::vector<float> terms = record.value(forward(record)).to_host();
    return 0.5 * std::accumulate(terms.begin(), terms.end(), 0.0);
  };
  for (int pass = 0; pass < 2; ++pass) {  // the second must overwrite the first
    record.clear();
    record.backward(forward(record), 0.5F);
  }
  for (parameter* each : parameters) {
    const std::vector<float> gradient = each->gradient.to_host();
    const std::vector<float> centre = each->value.to_host();
    REQUIRE(gradient.size() == centre.size());
    for (std::size_t i = 0; i < centre.size(); ++i) {
      const auto loss_at = [&](float shift) {
        std::vector<float> moved = centre;
        moved[i] += shift;
        each->value.assign(moved);
        return loss();
      };
      constexpr float step = 1.0F / 512;
      CHECK(gradient[i] == doctest::Approx((loss_at(step) - loss_at(-step)) / (2 * step)).epsilon(2e-3));
    }
    each->value.assign(centre);
  }
}

template <class Half>
void check_rounding(autograd::device& where, autograd::precision to) {
  std::vector<float> values;
  for (std::uint32_t top = 0; top < 0x10000U; top += 3) {
    for (const std::uint32_t low : {0x0000U, 0x0fffU, 0x1000U, 0x3000U, 0x8000U, 0x8001U, 0xf000U}) {
      values.push_back(lockstep::detail::bit_cast<float>(top << 16U | low));
    }
  }
  tape record(where);
  const auto rounded = record.value(record.round(record.constant({where, {1, values.size()}, values}), to)).to_host();
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto right = static_cast<float>(Half(values[i]));
    wrong += (std::isnan(right) ? std::isnan(rounded[i]) : rounded[i] == right) ? 0U : 1U;
  }
  CHECK(wrong == 0);
}

}  // namespace

TEST_CASE("each operation's gradient matches finite differences") {
  test::on_each_device([](autograd::device& where) {
    parameter x = random_parameter(where, {3, 4}, 1);
    parameter y = random_parameter(where, {3, 4}, 2);
    parameter w = random_parameter(where, {5, 4}, 3);
    parameter b = random_parameter(where, {1, 5}, 4);
    const autograd::tensor labels(where, {3, 1}, std::vector<float>{2, 0, 3});
    const auto square = [](tape& t, variable v) { return t.multiply(v, v); };
    check_against_finite_differences(where, {&x, &y}, [&](tape& t) { return t.multiply(t.use(x), t.use(y)); });
    check_against_finite_differences(where, {&x, &y}, [&](tape& t) { return square(t, t.add(t.use(x), t.use(y))); });
    check_against_finite_differences(where, {&x}, [&](tape& t) { return t.multiply(t.relu(t.use(x)), t.use(y)); });
    check_against_finite_differences(where, {&x},
                                     [&](tape& t) { return t.cross_entropy(t.use(x), t.constant(labels)); });
    check_against_finite_differences(where, {&x, &w, &b},
                                     [&](tape& t) { return square(t, t.linear(t.use(x), t.use(w), t.use(b))); });
  });
}

TEST_CASE("a network with tied layers and a skip connection matches finite differences") {
  test::on_each_device([](autograd::device& where) {
    const parameter x = random_parameter(where, {3, 4}, 5);
    parameter w = random_parameter(where, {4, 4}, 6);
    parameter b = random_parameter(where, {1, 4}, 7);
    const autograd::tensor labels(where, {3, 1}, std::vector<float>{1, 1, 3});
    check_against_finite_differences(where, {&w, &b}, [&](tape& t) {
      const variable hidden = t.relu(t.linear(t.constant(x.value), t.use(w), t.use(b)));
      return t.cross_entropy(t.add(hidden, t.linear(hidden, t.use(w), t.use(b))), t.constant(labels));
    });
  });
}

TEST_CASE("a hook fires once, in reverse order, with its gradient complete, and never for an unused parameter") {
  test::on_each_device([](autograd::device& where) {
    parameter tied{"tied", {where, {1, 1}, std::vector<float>{3}}, {}, {}};
    parameter late{"late", {where, {1, 1}, std::vector<float>{5}}, {}, {}};
    parameter unused{"unused", {where, {1, 1}}, {}, {}};
    std::string seen;
    for (parameter* each : {&tied, &late, &unused}) {
      each->on_gradient_ready = [&seen, each] {
        seen += each->name + std::to_string(std::lround(each->gradient.to_host()[0]));
      };
    }
    tape t(where);
    t.use(unused);
    const variable squared = t.multiply(t.use(tied), t.use(tied));
    t.backward(t.add(t.multiply(squared, t.use(late)), t.use(tied)));
    CHECK(seen == "late9tied31");
    CHECK(unused.gradient.data() == nullptr);
  });
}

TEST_CASE("a model cut in two, over moved weights and in two micro-batches, gets the whole model's gradients") {
  test::on_each_device([](autograd::device& where) {
    for (const autograd::precision to : {autograd::precision::fp32, autograd::precision::bf16}) {
      const parameter x = random_parameter(where, {3, 4}, 1);
      parameter w = random_parameter(where, {5, 4}, 2);
      parameter b = random_parameter(where, {1, 5}, 3);
      parameter v = random_parameter(where, {5, 5}, 4);
      tape whole(where);
      const variable hidden = whole.linear(whole.constant(x.value), whole.round(whole.use(w), to), whole.use(b));
      const parameter c = random_parameter(where, {1, 5}, 5);
      whole.backward(whole.linear(whole.relu(hidden), whole.round(whole.use(v), to), whole.constant(c.value)));

      std::vector<std::vector<float>> doubled;
      for (parameter* each : {&w, &b, &v}) {
        doubled.push_back(each->gradient.to_host());
        for (float& value : doubled.back()) value *= 2;
        each->accumulates = true;
      }
      tape first(where);
      tape second(where);
      autograd::tensor scratch;
      const variable output = first.linear(first.constant(x.value), first.use(w), first.use(b), to, scratch);
      const variable input = second.input(autograd::tensor::borrow(where, {3, 5}, first.value(output).data()));
      const variable loss = second.linear(second.relu(input), second.use(v), second.constant(c.value), to, scratch);
      autograd::tensor old = std::exchange(v.value, {where, v.value.shape(), v.value.to_host()});
      old.assign(std::vector<float>(old.size()));
      second.backward(loss);
      first.backward(output, second.gradient(input));

      auto right = doubled.begin();
      for (const parameter* each : {&w, &b, &v}) {
        const std::vector<float> gradient = each->gradient.to_host();
        for (std::size_t i = 0; i < gradient.size(); ++i) CHECK(gradient[i] == doctest::Approx((*right)[i]));
        ++right;
      }
      CHECK_THROWS_AS(first.backward(output, x.value), std::invalid_argument);
    }
  });
}

TEST_CASE("a few rows times a large matrix give the plain loops' product, however that is stored") {
  const auto fast = autograd::make_host_device();
  const auto plain = autograd::make_host_device(autograd::products::plain_loops);
  autograd::set_blas_threads(1);
  constexpr std::size_t inner = 1031;
  constexpr std::size_t columns = 1025;
  // Small whole numbers, so that the order of the sums does not matter.
  std::vector<float> values(inner * columns);
  std::mt19937 random(1);
  for (float& value : values) value = static_cast<float>(random() % 15) - 7;
  for (const std::size_t rows : {1U, 17U, 48U, 64U}) {
    for (const bool transposed : {false, true}) {
      const auto product_on = [&](autograd::device& where) {
        std::vector<float> out(rows * columns, 3);
        where.run({rows, columns},
                  autograd::kernels::matrix_product{{out.data(), transposed},
                                                    {values.data() + 5, inner + 1, false},
                                                    {values.data(), transposed ? inner : columns, transposed},
                                                    inner});
        return out;
      };
      CHECK((product_on(*fast) == product_on(*plain)));
    }
  }
}

TEST_CASE("cross-entropy stays finite for large logits") {
  test::on_each_device([](autograd::device& where) {
    tape t(where);
    const variable logits = t.constant({where, {2, 2}, std::vector<float>{1000, 0, -1000, 1000}});
    const auto losses = t.value(t.cross_entropy(logits, t.constant({where, {2, 1}}))).to_host();
    CHECK(losses == std::vector<float>{0, 2000});
  });
}

TEST_CASE("rounding agrees with the library's half types") {
  test::on_each_device([](autograd::device& where) {
    check_rounding<lockstep::float16>(where, autograd::precision::fp16);
    check_rounding<lockstep::bfloat16>(where, autograd::precision::bf16);
  });
}

TEST_CASE("shapes that do not fit are refused") {
  const auto cpu = autograd::make_host_device();
  tape t(*cpu);
  const variable a = t.constant({*cpu, {2, 3}});
  const variable b = t.constant({*cpu, {3, 2}});
  CHECK_THROWS_AS(t.add(a, b), std::invalid_argument);
  CHECK_THROWS_AS(t.linear(a, b, a), std::invalid_argument);
  CHECK_THROWS_AS(t.cross_entropy(a, b), std::invalid_argument);
  t.clear();
  CHECK_THROWS_AS(t.relu(a), std::invalid_argument);
}

TEST_CASE("Adam and SGD follow their definitions, in whatever ranges they are applied") {
  test::on_each_device([](autograd::device& where) {
    for (const autograd::method rule : {autograd::method::adam, autograd::method::sgd}) {
      parameter weights = random_parameter(where, {1, 21}, 8);
      const std::vector<float> start = weights.value.to_host();
      std::vector<double> right(start.begin(), start.end());
      std::vector<double> m(21);
      std::vector<double> v(21);
      autograd::optimizer optimizer(where, rule, 0.01, 21);
      for (unsigned step = 1; step <= 4; ++step) {
        weights.gradient = random_parameter(where, {1, 21}, 8 + step).value;
        optimizer.begin_step();
        optimizer.update(weights, 0, 5, 16);
        optimizer.update(weights, 5, 16, 0);
        const std::vector<float> g = weights.gradient.to_host();
        for (std::size_t i = 0; i < 21; ++i) {
          m[i] = 0.9 * m[i] + 0.1 * g[i];
          v[i] = 0.999 * v[i] + 0.001 * g[i] * g[i];
          const double adam = m[i] / (1 - std::pow(0.9, step)) / (std::sqrt(v[i] / (1 - std::pow(0.999, step))) + 1e-8);
          right[i] -= 0.01 * (rule == autograd::method::adam ? adam : g[i]);
        }
      }
      const std::vector<float> reached = weights.value.to_host();
      for (std::size_t i = 0; i < 21; ++i) CHECK(reached[i] == doctest::Approx(right[i]).epsilon(1e-6));
    }
  });
}
