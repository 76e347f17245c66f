cmake_minimum_required(VERSION 3.17)
project(consumer LANGUAGES CXX)

if(LOCKSTEP_URL)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY "${LOCKSTEP_URL}" GIT_TAG "${LOCKSTEP_REVISION}")
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep 0.1 REQUIRED)
endif()

foreach(part lockstep checkpoint mpi ucx cuda)
  if(TARGET lockstep::${part})
    add_executable(with_${part} with_${part}.cpp with_headers.cpp)
    target_link_libraries(with_${part} PRIVATE lockstep::${part})
  endif()
endforeach()

# Separate compilation. These are built only on request.
add_executable(consumer EXCLUDE_FROM_ALL main.cpp with_compiled.cpp)
target_link_libraries(consumer PRIVATE lockstep::compiled)
foreach(part checkpoint mpi ucx)
  if(TARGET lockstep::${part}-compiled)
    add_executable(${part} EXCLUDE_FROM_ALL ${part}.cpp with_compiled.cpp)
    target_link_libraries(${part} PRIVATE lockstep::${part}-compiled)
  endif()
endforeach()

# A project can export a library that links lockstep.
add_library(exported INTERFACE)
target_link_libraries(exported INTERFACE lockstep::compiled)
install(TARGETS exported EXPORT consumer)
install(EXPORT consumer DESTINATION cmake)
