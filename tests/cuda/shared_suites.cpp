// The suites that every transport passes.
#include "comm/transport_suite.hpp"
#include "cuda/support.hpp"
#include "training/training_suite.hpp"

TEST_SUITE_BEGIN("shared");
LOCKSTEP_TRANSPORT_SUITE(test::cuda_backend)
LOCKSTEP_TRAINING_SUITE(test::cuda_backend)
TEST_SUITE_END();
