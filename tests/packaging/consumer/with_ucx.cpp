// Compiles and links only if the package brings UCX along.
#include <ucp/api/ucp.h>

int main() { return ucp_get_version_string() != nullptr && ucs_status_string(UCS_OK) != nullptr ? 0 : 1; }
