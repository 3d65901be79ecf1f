cmake_minimum_required(VERSION 3.22)
project(fulmen VERSION 0.1.0 LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

option(FULMEN_PYTHON "Build the Python extension" OFF)
option(FULMEN_TESTS "Build the C++ tests" OFF)
option(FULMEN_CONFORMANCE "Build the conformance suite alone, which needs no GoogleTest" OFF)

include(cmake/embed.cmake)

# Everything, with its internals reachable: libfulmen, the tests and the Python extension link it.
add_library(fulmen_objects OBJECT
  src/api/api.cpp
  src/api/pattern.cpp
  src/gpu/append.cpp
  src/gpu/cache.cpp
  src/gpu/compiler.cpp
  src/gpu/counters.cpp
  src/gpu/device.cpp
  src/gpu/driver.cpp
  src/gpu/features.cpp
  src/gpu/forward_pass.cpp
  src/gpu/helper_programs.cpp
  src/gpu/launch.cpp
  src/gpu/masks.cpp
  src/gpu/nvrtc.cpp
  src/gpu/operand.cpp
  src/gpu/optional_results.cpp
  src/gpu/pass.cpp
  src/gpu/plan.cpp
  src/gpu/rewriting.cpp
  src/gpu/score_sum.cpp
  src/gpu/sha256.cpp
  src/gpu/sum.cpp
  src/plan/plan.cpp
  src/problem/arguments.cpp
  src/problem/features.cpp
  src/problem/layout.cpp
  src/problem/problem.cpp
  src/problem/reading.cpp
  src/problem/serving.cpp
  src/problem/views.cpp)
target_include_directories(fulmen_objects PUBLIC include src kernels)
target_compile_definitions(fulmen_objects PRIVATE FULMEN_VERSION="${PROJECT_VERSION}")
target_compile_options(fulmen_objects PRIVATE -Wall -Wextra)
find_package(Threads REQUIRED)
target_link_libraries(fulmen_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
fulmen_embed(fulmen_objects "${PROJECT_SOURCE_DIR}/kernels")
add_subdirectory(src/cpu)
add_subdirectory(src/gpu/decode)
add_subdirectory(src/gpu/hopper)
add_subdirectory(src/gpu/portable)

add_library(fulmen SHARED)
add_library(fulmen::fulmen ALIAS fulmen)
target_link_libraries(fulmen PRIVATE fulmen_objects)
target_include_directories(fulmen INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
# Hidden visibility alone would still export the standard library's template instances. The library
# is never unloaded, because the CUDA driver holds callbacks into it.
target_link_options(fulmen PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
  "LINKER:-z,nodelete")
set_target_properties(fulmen PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS "${PROJECT_SOURCE_DIR}/cmake/exports.map")

add_subdirectory(src/compat)
add_subdirectory(shims/paddle)

# A wheel holds only the extension and the libraries for Paddle.
if(SKBUILD)
  set_target_properties(fulmen PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  include(cmake/install.cmake)
endif()

if(FULMEN_PYTHON)
  add_subdirectory(python)
endif()

if(FULMEN_TESTS OR FULMEN_CONFORMANCE)
  enable_testing()
  add_subdirectory(tests/conformance)
endif()

if(FULMEN_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/emulator)
endif()
