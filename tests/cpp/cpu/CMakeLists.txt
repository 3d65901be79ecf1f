find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(cpu_tests
  array.cpp attention.cpp reference.cpp edge_test.cpp random_test.cpp runtime_test.cpp)
target_compile_options(cpu_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(cpu_tests PRIVATE fulmen::fulmen GTest::gtest_main OpenMP::OpenMP_CXX)
add_test(NAME cpu_tests COMMAND cpu_tests)
set_tests_properties(cpu_tests PROPERTIES TIMEOUT 600)
