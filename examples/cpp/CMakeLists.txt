# cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=<where Fulmen is installed>
cmake_minimum_required(VERSION 3.22)
project(fulmen_example LANGUAGES CXX)

find_package(fulmen 0.1 REQUIRED)

add_executable(paged_decode paged_decode.cpp)
target_compile_features(paged_decode PRIVATE cxx_std_17)
target_link_libraries(paged_decode PRIVATE fulmen::fulmen)
