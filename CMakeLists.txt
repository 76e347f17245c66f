# Defines the targets for FetchContent and add_subdirectory. On its own, it installs what meson.build installs.
# The tests, examples and benchmarks build only with Meson.
cmake_minimum_required(VERSION 3.17)
file(STRINGS meson.build version REGEX "^  version: ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(lockstep VERSION ${version} LANGUAGES NONE)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" top_level)
if(top_level AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The type of build" FORCE)
endif()
# A parent whose only language is CUDA could not link a C++ library.
if(NOT CMAKE_CUDA_COMPILER_LOADED)
  enable_language(CXX)
endif()

set(LOCKSTEP_INCLUDE_DIR "${PROJECT_SOURCE_DIR}/include")
configure_file(lockstep-config.cmake.in targets.cmake @ONLY)
include("${PROJECT_BINARY_DIR}/targets.cmake")

if(NOT top_level)
  return()
endif()

include(GNUInstallDirs)

# Libraries and programs.

set(binaries lockstep-compiled)
foreach(part checkpoint mpi ucx)
  if(TARGET lockstep-${part}-compiled)
    list(APPEND binaries lockstep-${part}-compiled)
  endif()
endforeach()

add_executable(lockstep-run examples/launcher/main.cpp)
# It only waits, so optimising it would gain nothing.
target_compile_options(lockstep-run PRIVATE -O0)
target_link_libraries(lockstep-run PRIVATE lockstep::lockstep)
list(APPEND binaries lockstep-run)

set_target_properties(${binaries} PROPERTIES EXCLUDE_FROM_ALL OFF)
# As with Meson, installing builds what is not built yet.
foreach(binary IN LISTS binaries)
  install(CODE "if(NOT EXISTS \"$<TARGET_FILE:${binary}>\")
    execute_process(COMMAND \"${CMAKE_COMMAND}\" --build \"${PROJECT_BINARY_DIR}\" --config $<CONFIG>)
  endif()")
endforeach()
install(TARGETS ${binaries})
install(DIRECTORY include/lockstep TYPE INCLUDE)
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/licenses/lockstep")

# The CMake package.

file(RELATIVE_PATH include_dir "${CMAKE_INSTALL_FULL_DATADIR}/cmake/lockstep" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
set(LOCKSTEP_INCLUDE_DIR "\${CMAKE_CURRENT_LIST_DIR}/${include_dir}")
foreach(file lockstep-config.cmake lockstep-config-version.cmake)
  configure_file(${file}.in package/${file} @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/package/${file}" DESTINATION "${CMAKE_INSTALL_DATADIR}/cmake/lockstep")
endforeach()

# pkg-config.

file(RELATIVE_PATH pc_dir_to_prefix "${CMAKE_INSTALL_FULL_DATADIR}/pkgconfig" "${CMAKE_INSTALL_PREFIX}")
string(REGEX REPLACE "/$" "" pc_dir_to_prefix "${pc_dir_to_prefix}")
file(RELATIVE_PATH pc_includedir "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
file(RELATIVE_PATH pc_libdir "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_LIBDIR}")

function(install_pc name description)
  cmake_parse_arguments(PARSE_ARGV 2 pc "" "" "REQUIRES;INCLUDES;CFLAGS;LIBS")
  list(REMOVE_DUPLICATES pc_INCLUDES)
  list(TRANSFORM pc_INCLUDES PREPEND -I)
  string(JOIN ", " requires ${pc_REQUIRES})
  string(JOIN " " cflags ${pc_INCLUDES} ${pc_CFLAGS})
  string(JOIN " " libs ${pc_LIBS})
  configure_file(lockstep.pc.in package/${name}.pc @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/package/${name}.pc" DESTINATION "${CMAKE_INSTALL_DATADIR}/pkgconfig")
endfunction()

install_pc(lockstep "Data-parallel training for C++" INCLUDES "\${includedir}" CFLAGS -pthread LIBS -pthread -ldl)
install_pc(lockstep-compiled "lockstep, with its runtime compiled once"
           REQUIRES lockstep CFLAGS -DLOCKSTEP_SEPARATE_COMPILATION LIBS "-L\${libdir}" -llockstep)
if(TARGET lockstep::checkpoint)
  install_pc(lockstep-checkpoint "The checkpoints and weight files of lockstep" REQUIRES lockstep nlohmann_json)
  install_pc(lockstep-checkpoint-compiled "lockstep-checkpoint, compiled once"
             REQUIRES lockstep-compiled LIBS "-L\${libdir}" -llockstep-checkpoint)
endif()
if(TARGET lockstep::mpi)
  install_pc(lockstep-mpi "The MPI transport of lockstep" REQUIRES lockstep INCLUDES ${MPI_CXX_INCLUDE_DIRS}
             CFLAGS -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX LIBS ${MPI_CXX_LINK_FLAGS} ${MPI_CXX_LIBRARIES})
  install_pc(lockstep-mpi-compiled "lockstep-mpi, compiled once"
             REQUIRES lockstep-compiled lockstep-mpi LIBS "-L\${libdir}" -llockstep-mpi)
endif()
if(TARGET lockstep::ucx)
  install_pc(lockstep-ucx "The UCX transport of lockstep" REQUIRES lockstep ucx)
  install_pc(lockstep-ucx-compiled "lockstep-ucx, compiled once"
             REQUIRES lockstep-compiled lockstep-ucx LIBS "-L\${libdir}" -llockstep-ucx)
endif()
if(TARGET lockstep::cuda)
  get_filename_component(nccl_dir "${NCCL_LIBRARY}" DIRECTORY)
  install_pc(lockstep-cuda "The CUDA device and the NCCL transport of lockstep" REQUIRES lockstep
             INCLUDES ${CUDAToolkit_INCLUDE_DIRS} "${NCCL_INCLUDE_DIR}"
             LIBS "-L${CUDAToolkit_LIBRARY_DIR}" "-L${nccl_dir}" -lcudart -lnccl)
endif()
