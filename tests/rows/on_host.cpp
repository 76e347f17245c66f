#include "rows/rows_suite.hpp"
#include "support/host_backend.hpp"

namespace rows_test {

ROWS_SUITE(test::shared_memory);

}  // namespace rows_test
