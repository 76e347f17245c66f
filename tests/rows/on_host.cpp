#include "rows/growing_suite.hpp"
#include "rows/rows_suite.hpp"
#include "support/host_backend.hpp"

namespace rows_test {

ROWS_SUITE(test::shared_memory);
GROWING_SUITE(test::shared_memory);
TEST_CASE_TEMPLATE_INVOKE(unequal_resizes, test::shared_memory);

}  // namespace rows_test
