add_executable(cpu_tests
  bf16_test.cpp edge_test.cpp feature_test.cpp runtime_test.cpp serving_test.cpp)
target_include_directories(cpu_tests PRIVATE ..)
target_compile_options(cpu_tests PRIVATE -O0)
target_link_libraries(cpu_tests PRIVATE conformance_support fulmen_objects GTest::gtest_main)
add_test(NAME cpu_tests COMMAND cpu_tests)
set_tests_properties(cpu_tests PROPERTIES TIMEOUT 600)
