# A cross build holds only the CPU's tests, and needs a GoogleTest of its own architecture.
if(CMAKE_CROSSCOMPILING)
  set(FULMEN_GTEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source, for a cross build")
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory("${FULMEN_GTEST_SOURCE}" googletest EXCLUDE_FROM_ALL)
  target_compile_options(gtest PRIVATE -O0)
  add_subdirectory(cpu)
  return()
endif()

find_package(GTest REQUIRED)
include(GoogleTest)
add_subdirectory(cpu)

add_compile_options(-Wall -Wextra)
add_subdirectory(stand_in)
add_subdirectory(compat)

function(fulmen_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  # Optimising the tests' own code would only slow the build.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

fulmen_add_test(api_test
  SOURCES api/abi_test.cpp api/arguments_test.cpp api/features_test.cpp api/pattern_test.cpp
          api/problem_test.cpp api/serving_test.cpp
  LIBRARIES fulmen)
# For the known answer of the generator, which is a header.
target_include_directories(api_test PRIVATE "${PROJECT_SOURCE_DIR}/kernels")

add_test(NAME Install.AProgramLinksTheInstalledLibrary
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/api/install_test.sh"
          "${CMAKE_COMMAND}" "${PROJECT_BINARY_DIR}" "${PROJECT_SOURCE_DIR}")

fulmen_add_test(compiler_test
  SOURCES gpu/cache_test.cpp gpu/cuda_api_test.cpp gpu/kernels_test.cpp
  LIBRARIES fulmen_objects)
find_path(FULMEN_CUDA_HEADERS cuda.h
  PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include
  DOC "The folder of cuda.h and nvrtc.h, which only a test reads")
if(FULMEN_CUDA_HEADERS)
  target_include_directories(compiler_test SYSTEM PRIVATE ${FULMEN_CUDA_HEADERS})
endif()

fulmen_add_test(runtime_test SOURCES gpu/runtime_test.cpp LIBRARIES fulmen_objects stand_in_driver)

fulmen_add_test(coverage_test SOURCES gpu/coverage_test.cpp
  LIBRARIES conformance_support fulmen_objects stand_in_driver)

fulmen_add_test(launches_test SOURCES gpu/launches_test.cpp LIBRARIES fulmen stand_in_driver)
target_compile_definitions(launches_test PRIVATE
  KERNEL_CACHE_FOLDER="${CMAKE_CURRENT_BINARY_DIR}/kernel-cache")

fulmen_add_test(loading_test SOURCES gpu/loading_test.cpp LIBRARIES fulmen_objects)
target_compile_definitions(loading_test PRIVATE
  STAND_IN_FOLDER="${CMAKE_CURRENT_BINARY_DIR}/stand_in")
target_link_options(loading_test PRIVATE LINKER:--wrap=dlopen)
add_dependencies(loading_test stand_in_driver stand_in_nvrtc_12 stand_in_nvrtc_13)

add_executable(robustness_test
  robustness/malformed_test.cpp robustness/support.cpp robustness/threads_test.cpp)
target_include_directories(robustness_test PRIVATE . ..)
target_compile_options(robustness_test PRIVATE -O0)
target_link_libraries(robustness_test PRIVATE fulmen stand_in_driver GTest::gmock GTest::gtest_main)
add_dependencies(robustness_test stand_in_nvrtc_13)
gtest_discover_tests(robustness_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES TIMEOUT 600 LABELS robustness)
target_compile_definitions(robustness_test PRIVATE
  STAND_IN_FOLDER="${CMAKE_CURRENT_BINARY_DIR}/stand_in")

add_executable(write_programs gpu/write_programs.cpp)
target_link_libraries(write_programs PRIVATE fulmen_objects)

# The install test builds the example. This gives clang-tidy its flags.
add_executable(paged_decode EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/cpp/paged_decode.cpp")
target_link_libraries(paged_decode PRIVATE fulmen)
