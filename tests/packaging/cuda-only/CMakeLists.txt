# A project with no C++ compiler of its own.
cmake_minimum_required(VERSION 3.18)
project(cuda_only LANGUAGES CUDA)

if(LOCKSTEP_SOURCE)
  add_subdirectory("${LOCKSTEP_SOURCE}" lockstep)
else()
  find_package(lockstep 0.1 REQUIRED COMPONENTS cuda compiled)
endif()

set_source_files_properties(with_cuda.cpp with_headers.cpp with_compiled.cpp PROPERTIES LANGUAGE CUDA)
add_executable(with_cuda with_cuda.cpp with_headers.cpp)
target_link_libraries(with_cuda PRIVATE lockstep::cuda)
add_executable(with_compiled EXCLUDE_FROM_ALL with_cuda.cpp with_compiled.cpp)
target_link_libraries(with_compiled PRIVATE lockstep::cuda lockstep::compiled)
