// Compiles only if the package brings nlohmann/json along.
#include <nlohmann/json_fwd.hpp>

int main() {}
