# The problems, the reference and the ways to run them, which other tests use too.
add_library(conformance_support STATIC
  array.cpp attention.cpp cache.cpp case.cpp check.cpp features.cpp generator.cpp gpu.cpp
  invariance.cpp moved.cpp number.cpp reading.cpp reference.cpp rows.cpp serving.cpp
  tensors.cpp variants.cpp)
# The reference takes most of the time to run. The rest is optimised less, to build sooner.
set_source_files_properties(case.cpp check.cpp features.cpp generator.cpp invariance.cpp serving.cpp
  PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(array.cpp attention.cpp cache.cpp gpu.cpp moved.cpp number.cpp
  reading.cpp rows.cpp tensors.cpp variants.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_include_directories(conformance_support PUBLIC ..)
target_compile_options(conformance_support PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_include_directories(conformance_support PRIVATE
  $<TARGET_PROPERTY:fulmen_objects,INTERFACE_INCLUDE_DIRECTORIES>)

# It links neither GoogleTest nor a driver, so it can be copied to a machine with a GPU.
add_executable(conformance main.cpp suite.cpp)
target_compile_options(conformance PRIVATE -O1)
target_link_libraries(conformance PRIVATE conformance_support fulmen_objects)

add_test(NAME Conformance.Cpu COMMAND conformance backend=cpu jobs=1)
set_tests_properties(Conformance.Cpu PROPERTIES TIMEOUT 900 COST 50)
