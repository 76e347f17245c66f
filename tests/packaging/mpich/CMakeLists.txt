# A project that finds MPI for C alone.
cmake_minimum_required(VERSION 3.17)
project(parent LANGUAGES C CXX)

find_package(MPI REQUIRED COMPONENTS C)
add_subdirectory(subprojects/lockstep)
add_executable(with_mpi with_mpi.cpp)
target_link_libraries(with_mpi PRIVATE lockstep::mpi MPI::MPI_C)
