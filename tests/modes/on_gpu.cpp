// Full sharding and pipelines, on the stand-ins.
#include "cuda/support.hpp"
#include "modes/pipeline_suite.hpp"
#include "modes/sharding_suite.hpp"

TEST_SUITE_BEGIN("modes");
LOCKSTEP_SHARDING_SUITE(test::cuda_backend)
LOCKSTEP_PIPELINE_SUITE(test::cuda_backend)
TEST_SUITE_END();
