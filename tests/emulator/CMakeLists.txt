find_program(FULMEN_EMULATOR_COMPILER g++ DOC "The GCC that compiles kernels for the emulator")
if(CMAKE_CROSSCOMPILING OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64"
   OR NOT FULMEN_EMULATOR_COMPILER)
  message(STATUS "The kernel emulator is left out: it needs x86-64 and g++")
  return()
endif()

find_package(GTest REQUIRED)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
include_directories(. ../cpp)

add_library(emulator_driver SHARED
  runtime/compiler.cpp
  runtime/copy.cpp
  runtime/device.cpp
  runtime/fiber.cpp
  runtime/grid.cpp
  runtime/matrix.cpp
  runtime/memory.cpp
  runtime/sync.cpp
  ../cpp/stand_in/driver.cpp
  "${PROJECT_SOURCE_DIR}/src/gpu/cache.cpp"
  "${PROJECT_SOURCE_DIR}/src/gpu/sha256.cpp")
target_include_directories(emulator_driver PRIVATE
  $<TARGET_PROPERTY:fulmen_objects,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(emulator_driver PRIVATE -O2 -march=x86-64-v3 -fno-semantic-interposition)
target_link_libraries(emulator_driver PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(runtime/compiler.cpp PROPERTIES COMPILE_DEFINITIONS
  "EMULATOR_COMPILER=\"${FULMEN_EMULATOR_COMPILER}\";\
EMULATOR_HEADERS=\"${CMAKE_CURRENT_SOURCE_DIR}/device\"")
set_target_properties(emulator_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY lib)

add_library(emulator_nvrtc SHARED runtime/nvrtc.cpp)
set_target_properties(emulator_nvrtc PROPERTIES
  OUTPUT_NAME nvrtc SOVERSION 13 LIBRARY_OUTPUT_DIRECTORY lib)

configure_file(emulate.in emulate @ONLY
  FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ
                   WORLD_EXECUTE)

# These link no driver, so they run on whichever one they find.
add_executable(attend tests/attend.cpp)
target_link_libraries(attend PRIVATE conformance_support fulmen_objects)
target_compile_options(attend PRIVATE -O0)
add_dependencies(attend emulator_driver emulator_nvrtc)

add_executable(gpu_test
  ../cpp/gpu/decode_test.cpp
  ../cpp/gpu/hopper_backward_test.cpp
  ../cpp/gpu/optional_results_test.cpp
  ../cpp/gpu/relay_test.cpp
  ../cpp/gpu/serving_test.cpp
  ../cpp/gpu/tile_map_test.cpp
  tests/checks_test.cpp
  tests/planted_test.cpp
  tests/portable_test.cpp
  tests/probe.cpp
  tests/wrapper_copies_test.cpp
  tests/wrapper_products_test.cpp
  tests/wrappers_test.cpp)
target_link_libraries(gpu_test PRIVATE conformance_support fulmen_objects GTest::gmock GTest::gtest_main)
target_compile_options(gpu_test PRIVATE -O0)
add_dependencies(gpu_test emulator_driver emulator_nvrtc)

foreach(suite Wrappers Checks Planted Portable TileMaps OptionalResults Relays HopperBackward Serving Decode)
  add_test(NAME Emulator.${suite}
    COMMAND "${CMAKE_CURRENT_BINARY_DIR}/emulate" $<TARGET_FILE:gpu_test> "--gtest_filter=${suite}*")
  set_tests_properties(Emulator.${suite} PROPERTIES TIMEOUT 600)
endforeach()
set_tests_properties(Emulator.HopperBackward PROPERTIES ENVIRONMENT FULMEN_EMULATOR_DEVICES=90:232448:4)
set_tests_properties(Emulator.Decode PROPERTIES ENVIRONMENT FULMEN_EMULATOR_DEVICES=90:232448:20)

# The emulator runs one launch at a time, so each sample takes one thread and CTest runs several.
function(fulmen_add_emulated_sample name)
  add_test(NAME Conformance.${name}
    COMMAND "${CMAKE_CURRENT_BINARY_DIR}/emulate" $<TARGET_FILE:conformance> jobs=1 ${ARGN})
  set_tests_properties(Conformance.${name} PROPERTIES TIMEOUT 900 COST 100)
endfunction()
add_dependencies(conformance emulator_driver emulator_nvrtc)

# Hopper's first four variants hold each role of its backward pass, and the deterministic mode.
fulmen_add_emulated_sample(Hopper backend=hopper variants=0,1,2,3 problems=120)
# The next three hold every feature between them, and the one after runs on FP8 tensor cores.
fulmen_add_emulated_sample(HopperFeatures backend=hopper variants=4,5,6,7 problems=48)
# Head dims above 256: packed with ranges, and dense with a map, a bias and dropout.
fulmen_add_emulated_sample(HopperWide backend=hopper variants=9,10 problems=16)
# The portable kernels choose their tiles by shared memory. Between them, these hold each type and
# class of head dims, and variants 8 to 10 every feature.
fulmen_add_emulated_sample(Portable163KB backend=portable device=1 variants=0,1,3,5,8,10 problems=78)
fulmen_add_emulated_sample(Portable99KB backend=portable device=2 variants=2,3,6,7,9 problems=70)
# Caches: the decode kernels in 16 and 8 bits and for latent attention, and beside Hopper's prefill.
fulmen_add_emulated_sample(Decode backend=decode variants=0,1,2 problems=45)
fulmen_add_emulated_sample(Decode99KB backend=decode device=2 variants=7 problems=10)
fulmen_add_emulated_sample(Mixed backend=mixed variants=0 problems=15)
fulmen_add_emulated_sample(PortableCache backend=portable device=1 variants=53 problems=12)
# Keys that are rotated or scaled as they are read: in the decode kernels, and into copies.
fulmen_add_emulated_sample(DecodeReading backend=decode variants=24,26 problems=20)
fulmen_add_emulated_sample(Rewriting backend=mixed variants=5 problems=8)
fulmen_add_emulated_sample(HopperLengths backend=hopper variants=121 problems=12)
fulmen_add_emulated_sample(WeightsOverACache backend=portable device=1 variants=54 problems=6)

# The two of Paddle share their kernels. The other tests of compat_test run on the CPU.
add_test(NAME Emulator.Paddle
  COMMAND "${CMAKE_CURRENT_BINARY_DIR}/emulate" $<TARGET_FILE:compat_test>
          "--gtest_filter=Paddle?.PackedCausal*")
set_tests_properties(Emulator.Paddle PROPERTIES TIMEOUT 600)
add_test(NAME Emulator.FlashInfer
  COMMAND "${CMAKE_CURRENT_BINARY_DIR}/emulate" $<TARGET_FILE:compat_test> "--gtest_filter=Fmha.*")
set_tests_properties(Emulator.FlashInfer PROPERTIES TIMEOUT 600)
