// What data_parallel must do on every device. Instantiate it with LOCKSTEP_TRAINING_SUITE(backend), for a
// backend of at least four ranks; see support/host_backend.hpp.
#pragma once

#include "training/suite_loops.hpp"
#include "training/suite_memory.hpp"
#include "training/suite_precision.hpp"
#include "training/suite_properties.hpp"
#include "training/suite_state.hpp"

#define LOCKSTEP_TRAINING_SUITE(backend)                   \
  namespace test::training_suite {                         \
  TEST_CASE_TEMPLATE_INVOKE(token_weights, backend);       \
  TEST_CASE_TEMPLATE_INVOKE(uneven_streams, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(unused_parameters, backend);   \
  TEST_CASE_TEMPLATE_INVOKE(null_gradients, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(accumulation, backend);        \
  TEST_CASE_TEMPLATE_INVOKE(tied_weights, backend);        \
  TEST_CASE_TEMPLATE_INVOKE(rebinding, backend);           \
  TEST_CASE_TEMPLATE_INVOKE(resizing, backend);            \
  TEST_CASE_TEMPLATE_INVOKE(unlike_resizes, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(misuse, backend);              \
  TEST_CASE_TEMPLATE_INVOKE(clipping, backend);            \
  TEST_CASE_TEMPLATE_INVOKE(half_gradients, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(shared_overflow, backend);     \
  TEST_CASE_TEMPLATE_INVOKE(dropped_steps, backend);       \
  TEST_CASE_TEMPLATE_INVOKE(exact_metrics, backend);       \
  TEST_CASE_TEMPLATE_INVOKE(buffers, backend);             \
  TEST_CASE_TEMPLATE_INVOKE(seeds, backend);               \
  TEST_CASE_TEMPLATE_INVOKE(batch_norm, backend);          \
  TEST_CASE_TEMPLATE_INVOKE(differing_models, backend);    \
  TEST_CASE_TEMPLATE_INVOKE(drift, backend);               \
  TEST_CASE_TEMPLATE_INVOKE(one_rank_comparison, backend); \
  TEST_CASE_TEMPLATE_INVOKE(late_overlap, backend);        \
  TEST_CASE_TEMPLATE_INVOKE(late_layout, backend);         \
  TEST_CASE_TEMPLATE_INVOKE(unlike_layouts, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(shared_buffers, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(early_overflow, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(kept_sums, backend);           \
  TEST_CASE_TEMPLATE_INVOKE(reused_batch_norm, backend);   \
  TEST_CASE_TEMPLATE_INVOKE(fair_comparison, backend);     \
  TEST_CASE_TEMPLATE_INVOKE(stop_request, backend);        \
  TEST_CASE_TEMPLATE_INVOKE(random_models, backend);       \
  TEST_CASE_TEMPLATE_INVOKE(reproducible_bits, backend);   \
  }
