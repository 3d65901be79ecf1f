target_sources(fulmen_objects PRIVATE backward.cpp forward.cpp programs.cpp)
