# cmake -S examples/c -B build-example -DCMAKE_PREFIX_PATH=<where Fulmen is installed>
cmake_minimum_required(VERSION 3.22)
project(fulmen_example LANGUAGES C)

find_package(fulmen 0.1 REQUIRED)

add_executable(attention attention.c)
target_compile_features(attention PRIVATE c_std_99)
target_link_libraries(attention PRIVATE fulmen::fulmen m)
