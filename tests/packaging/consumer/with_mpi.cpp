// Compiles and links only if the package brings MPI along.
#include <mpi.h>

int main() {
  int initialized = 0;
  return MPI_Initialized(&initialized);
}
