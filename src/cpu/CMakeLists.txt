option(FULMEN_CPU_WIDE_PLAIN
       "Give the plain kernels AVX-512's tile shapes and a model of AMX, to test on any processor" OFF)
mark_as_advanced(FULMEN_CPU_WIDE_PLAIN)

find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(fulmen_objects PUBLIC OpenMP::OpenMP_CXX)

target_sources(fulmen_objects PRIVATE
  append.cpp backward.cpp backward_task.cpp booleans.cpp cell_map.cpp dispatch.cpp forward.cpp
  forward_task.cpp pages.cpp plan.cpp rotation.cpp score_sums.cpp summands.cpp threads.cpp tiles.cpp
  window.cpp work_list.cpp)

# Contraction would fuse a score's scaling with the subtraction of the maximum, which must see the
# rounded score.
function(fulmen_add_instruction_set name)
  target_sources(fulmen_objects PRIVATE simd/${name}.cpp)
  set_property(SOURCE simd/${name}.cpp TARGET_DIRECTORY fulmen_objects
               PROPERTY COMPILE_OPTIONS -ffp-contract=off -fno-fast-math ${ARGN})
endfunction()

if(FULMEN_CPU_WIDE_PLAIN)
  fulmen_add_instruction_set(plain -DFULMEN_CPU_WIDE_PLAIN -Wno-psabi)
else()
  fulmen_add_instruction_set(plain)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  fulmen_add_instruction_set(avx2 ${avx2})
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  fulmen_add_instruction_set(avx512 ${avx512})
  fulmen_add_instruction_set(avx512bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  # GCC 12's early scheduling loads all of a step's factors at once, and spills sums to hold them.
  fulmen_add_instruction_set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
