# It links no driver, so it runs on a GPU, on the emulator, or else on the CPU.
add_executable(compat_test
  ascend_test.cpp flashinfer_test.cpp paddle2_test.cpp paddle3_test.cpp support.cpp)
target_link_libraries(compat_test PRIVATE
  conformance_support fulmen_ascend fulmen_flashinfer fulmen_job fulmen_objects
  GTest::gmock GTest::gtest_main)
target_compile_options(compat_test PRIVATE -O0)
target_compile_definitions(compat_test PRIVATE PADDLE_LIBRARIES="$<TARGET_FILE_DIR:flashattn>")
add_dependencies(compat_test fulmen_paddle)
gtest_discover_tests(compat_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
