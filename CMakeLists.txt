# Only for FetchContent and add_subdirectory: it defines the targets and builds nothing. lockstep builds with Meson.
cmake_minimum_required(VERSION 3.17)
project(lockstep LANGUAGES CXX)

set(LOCKSTEP_INCLUDE_DIR "${PROJECT_SOURCE_DIR}/include")
configure_file(lockstep-config.cmake.in lockstep-config.cmake @ONLY)
include("${PROJECT_BINARY_DIR}/lockstep-config.cmake")
