// A seeded property test. Between steps, saves and loads, tensors move, come to overlap, and change their layout and
// size, on every rank or on one. Each result must be right, or a named error that one of those changes explains.
// RESTLESS_ROUNDS and RESTLESS_SEED choose the rounds.
#include <doctest/doctest.h>

#include <cstdlib>
#include <deque>
#include <limits>
#include <memory>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/lockstep.hpp"
#include "support/scratch_folder.hpp"
#include "support/tensor.hpp"
#include "support/warnings.hpp"

namespace restless {

/// A matrix by rows or by columns. Copies share their elements, and memory that is let go is freed at once.
struct matrix {
  std::shared_ptr<std::vector<float>> storage = std::make_shared<std::vector<float>>();
  std::size_t offset = 0;
  std::size_t rows = 0;
  std::size_t columns = 0;
  bool by_columns = false;

  std::size_t size() const { return rows * columns; }
  /// Where the element with this row-major index lies.
  std::size_t place(std::size_t index) const { return by_columns ? index % columns * rows + index / columns : index; }
  float& operator[](std::size_t index) const { return (*storage)[offset + place(index)]; }

  /// The same elements in new memory. Further rows are zeros.
  void remake(std::size_t new_rows, bool new_by_columns) {
    const matrix made{std::make_shared<std::vector<float>>(new_rows * columns), 0, new_rows, columns, new_by_columns};
    for (std::size_t index = 0; index < std::min(size(), made.size()); ++index) made[index] = (*this)[index];
    if (storage.use_count() == 1) storage->assign(storage->size(), std::numeric_limits<float>::quiet_NaN());
    *this = made;
  }
};

}  // namespace restless

template <>
struct lockstep::tensor_traits<restless::matrix> {
  static tensor_view view(restless::matrix& m) {
    const tensor_view flat = host_view(m.storage->data() + m.offset, m.size());
    return m.by_columns ? flat.with_shape({m.rows, m.columns}, {1, m.rows}) : flat.with_shape({m.rows, m.columns});
  }
};

namespace restless {

using test::numbers;

/// What one rank would hold, in row-major order.
struct expectation {
  std::vector<numbers> weights;
  std::vector<numbers> momentum;
};

/// Every rank draws the same numbers, and so knows what the others do.
class trial {
 public:
  trial(lockstep::job& job, std::uint64_t seed, const test::scratch_folder& folder)
      : world_(lockstep::host::connect(job)), random_(seed), folder_(folder), state_(world_, folder / "run") {
    for (std::size_t index = 2 + random_.below(3); index-- > 0;) {
      const std::size_t columns = 2 + random_.below(random_.chance(4) ? 90 : 4);
      const bool by_columns = random_.chance(3);
      const std::size_t rows = 2 + random_.below(5);
      for (std::deque<matrix>* list : {&values_, &gradients_}) {
        list->emplace_back().columns = columns;
        list->back().remake(rows, by_columns);
      }
      expected_.weights.emplace_back(rows * columns);
      expected_.momentum.emplace_back(rows * columns);
      parameters_.add(name_of(parameters_.size()), values_.back(), gradients_.back());
      state_.add({name_of(values_.size() - 1), values_.back()});
    }
    options_.shard_optimizer = random_.chance(2);
    options_.bucket_bytes = random_.chance(2) ? 256 : 0;
    replica_.emplace(world_, parameters_, options_);
    momentum_.resize(replica_->shard_size());
    state_.add_optimizer_state(*replica_, {"momentum", momentum_});
  }

  /// `is_mistaken` is set before anything is done that may be refused.
  void run(std::atomic<bool>& is_mistaken) {
    for (int event = 0; event < 16; ++event) {
      const std::size_t kind = random_.below(24);
      const std::size_t index = random_.below(values_.size());
      const bool is_mine = world_.rank() == static_cast<int>(random_.below(static_cast<std::size_t>(world_.size())));
      if (kind < 6)
        step();
      else if (kind < 11)
        move(index, random_.chance(2) || is_mine);
      else if (kind < 14)
        save();
      else if (kind < 17)
        load();
      else if (kind < 19)
        permute_and_rebind(index);
      else if (kind < 21)
        resize_and_rebind(index);
      else if (kind < 23)
        pass_through_safetensors(index);
      else
        make_mistake(index, is_mine, is_mistaken);
    }
    step();
  }

 private:
  static std::string name_of(std::size_t index) { return "w" + std::to_string(index); }

  void check_state() const {
    for (std::size_t index = 0; index < values_.size(); ++index) {
      const matrix& value = values_[index];
      require_near(test::generate(value.size(), [&](std::size_t at) { return value[at]; }), expected_.weights[index]);
    }
    for_each_own([&](std::size_t index, std::size_t at, std::size_t in_state) {
      require_near({momentum_[in_state]}, {expected_.momentum[index][at]});
    });
  }

  static void require_near(const numbers& found, const numbers& expected) {
    if (test::distance(found, expected) > 1e-3) throw std::runtime_error("WRONG RESULT");
  }

  /// Calls `visit(parameter, row-major index, place in the optimizer's state)` for each element that this rank updates.
  template <class Visit>
  void for_each_own(const Visit& visit) const {
    for (const lockstep::shard& own : replica_->shards()) {
      const std::size_t index = own.parameter.index();
      for (std::size_t at = 0; at < values_[index].size(); ++at) {
        const std::size_t within = values_[index].place(at) - own.offset;
        if (within < own.size) visit(index, at, own.state_offset + within);
      }
    }
  }

  /// Fills this rank's gradients, and adds every rank's to `sums`. Returns this rank's samples.
  std::size_t backward(std::vector<numbers>& sums, double& samples) {
    std::size_t own = 0;
    for (int rank = 0; rank < world_.size(); ++rank) {
      const std::size_t count = random_.below(3) + (rank == 0 ? 1 : 0);
      samples += static_cast<double>(count);
      if (world_.rank() == rank) own = count;
      for (std::size_t index = 0; index < sums.size(); ++index) {
        test::random_stream elements(random_.next());
        for (std::size_t at = 0; at < sums[index].size(); ++at) {
          const auto element = static_cast<float>(elements.real());
          sums[index][at] += count == 0 ? 0 : element;
          if (world_.rank() == rank && at < gradients_[index].size()) gradients_[index][at] = element;
        }
      }
    }
    return own;
  }

  /// Gives the mean gradients that one rank would have.
  std::vector<numbers> reduce() {
    std::vector<numbers> means;
    means.reserve(values_.size());
    for (const numbers& weights : expected_.weights) means.emplace_back(weights.size());
    double samples = 0;
    if (random_.chance(3)) replica_->accumulate(lockstep::sum_over(backward(means, samples)));
    const lockstep::weight own = lockstep::sum_over(backward(means, samples));
    if (random_.chance(2)) {
      replica_->synchronize(own);
    } else {
      replica_->begin(own);
      replica_->ready(lockstep::slot(random_.below(values_.size())));
      replica_->finish();
    }
    for (numbers& each : means) {
      for (double& element : each) element /= samples;
    }
    return means;
  }

  void step() {
    const std::vector<numbers> means = reduce();
    for (std::size_t index = 0; index < means.size(); ++index) {
      for (std::size_t at = 0; at < means[index].size(); ++at) {
        double& velocity = expected_.momentum[index][at];
        velocity = velocity / 2 + means[index][at];
        expected_.weights[index][at] -= velocity;
      }
    }
    for_each_own([&](std::size_t index, std::size_t at, std::size_t in_state) {
      momentum_[in_state] = momentum_[in_state] / 2 + gradients_[index][at];
      values_[index][at] -= momentum_[in_state];
    });
    replica_->gather_weights();
    check_state();
  }

  void move(std::size_t index, bool here) {
    const std::size_t which = random_.below(3);
    if (!here) return;
    if (which == 2) return std::vector<float>(momentum_).swap(momentum_);
    matrix& moved = (which == 0 ? values_ : gradients_)[index];
    moved.remake(moved.rows, moved.by_columns);
  }

  void save() {
    random_.chance(2) ? state_.save() : state_.save_async();
    saved_ = expected_;
  }

  void load() {
    const bool fits = saved_ && std::equal(saved_->weights.begin(), saved_->weights.end(), expected_.weights.begin(),
                                           [](const numbers& a, const numbers& b) { return a.size() == b.size(); });
    if (saved_ && !fits) {
      const std::string refusal = test::message_of([&] { state_.load(); });
      if (!test::contains(refusal, "\"w"))
        throw std::runtime_error("WRONG RESULT: a tensor of another size was loaded");
    } else if (state_.load().has_value() != fits) {
      throw std::runtime_error("WRONG RESULT: a save was lost");
    }
    if (fits) expected_ = *saved_;
    check_state();
  }

  /// The manual's way to change the layout or the sharding without losing the optimizer's state.
  void permute_and_rebind(std::size_t index) {
    save();
    for (matrix* each : {&values_[index], &gradients_[index]}) each->remake(each->rows, !each->by_columns);
    options_.shard_optimizer = random_.chance(2);
    replica_->rebind(parameters_, options_);
    momentum_ = std::vector<float>(random_.chance(2) ? 0 : replica_->shard_size());
    load();
  }

  void resize_and_rebind(std::size_t index) {
    const std::size_t rows = 2 + random_.below(6);
    for (matrix* each : {&values_[index], &gradients_[index]}) each->remake(rows, each->by_columns);
    replica_->rebind(parameters_, options_);
    momentum_.assign(replica_->shard_size(), 0);
    expected_.weights[index].resize(values_[index].size());
    for (std::size_t each = 0; each < values_.size(); ++each) expected_.momentum[each].assign(values_[each].size(), 0);
  }

  void pass_through_safetensors(std::size_t index) {
    matrix other = values_[index];
    other.remake(other.rows, random_.chance(2));
    lockstep::save_safetensors(world_, folder_ / "w.safetensors", {{"w", other}});
    for (std::size_t at = 0; at < values_[index].size(); ++at) values_[index][at] = -1;
    lockstep::load_safetensors(world_, folder_ / "w.safetensors", {{"w", values_[index]}});
    check_state();
  }

  /// Changes that the library is not told of, on one rank or on all. The next use must be right or refused.
  void make_mistake(std::size_t index, bool is_mine, std::atomic<bool>& is_mistaken) {
    world_.barrier();
    is_mistaken = true;
    const bool here = random_.chance(2) || is_mine;
    const std::size_t kind = random_.below(5);
    const std::size_t other = (index + 1) % values_.size();
    matrix& gradient = gradients_[index];
    if (kind == 0 && here) gradient.remake(gradient.rows, !gradient.by_columns);
    if (kind == 1 && here) gradient.remake(gradient.rows + 1, gradient.by_columns);
    if (kind == 2) overlap(gradient, gradients_[other], here);
    if (kind <= 2) {
      // With shards, the update goes by places in memory, which only the program can keep in step.
      const std::vector<numbers> means = reduce();
      if (!options_.shard_optimizer) {
        for_each_own([&](std::size_t each, std::size_t at, std::size_t) {
          require_near({gradients_[each][at]}, {means[each][at]});
        });
      }
    } else {
      save();
      if (kind == 3) overlap(values_[index], values_[other], here);
      if (kind == 4 && here) values_[index].remake(values_[index].rows - 1, values_[index].by_columns);
      load();
    }
    world_.barrier();
    throw std::runtime_error("right so far, but the optimizer's state no longer fits");
  }

  /// Puts both in one block of memory, in which they share at least an element.
  void overlap(matrix& first, matrix& second, bool here) {
    const std::size_t offset = random_.below(first.size());
    if (!here) return;
    first.storage = second.storage = std::make_shared<std::vector<float>>(first.size() + second.size());
    first.offset = 0;
    second.offset = offset;
  }

  lockstep::host::communicator world_;
  test::random_stream random_;
  const test::scratch_folder& folder_;
  std::deque<matrix> values_;
  std::deque<matrix> gradients_;
  std::vector<float> momentum_;
  lockstep::parameters parameters_;
  lockstep::data_parallel_options options_;
  std::optional<lockstep::data_parallel<lockstep::host::transport>> replica_;
  lockstep::checkpoint state_;
  expectation expected_;
  std::optional<expectation> saved_;
};

std::uint64_t setting(const char* name, std::uint64_t usual) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : usual;
}

TEST_CASE("restless tensors give right results or named errors") {
  const std::uint64_t first = setting("RESTLESS_SEED", 1);
  const std::uint64_t rounds = setting("RESTLESS_ROUNDS", 60);
  std::uint64_t refused = 0;
  for (std::uint64_t seed = first; seed < first + rounds; ++seed) {
    const test::scratch_folder folder;
    std::atomic<bool> is_mistaken{false};
    const std::string printed = test::printed_by(
        static_cast<int>(1 + seed % 3), [&](lockstep::job& job) { trial(job, seed, folder).run(is_mistaken); });
    const std::size_t failure = printed.find("failed: ");
    const bool is_right = failure == std::string::npos || test::contains(printed, "failed: right so far");
    const bool is_named = !is_right && test::contains(printed.substr(failure), "rank ") &&
                          (test::contains(printed, "'w") || test::contains(printed, "\"w"));
    refused += is_named ? 1 : 0;
    INFO("seed ", seed, ": ", printed);
    CHECK(!test::contains(printed, "WRONG RESULT"));
    CHECK((is_right || (is_named && is_mistaken)));
    // Handles that are assigned to, and state that is cleared after a rebind, are right here but get a warning.
    const int expected =
        test::occurrences(printed, "behind the handle") + test::occurrences(printed, "`rebind` has changed");
    CHECK((is_mistaken || test::occurrences(printed, "warning: ") == expected));
  }
  MESSAGE((rounds - refused), " rounds were right, and ", refused, " ended in a named error");
}

}  // namespace restless
