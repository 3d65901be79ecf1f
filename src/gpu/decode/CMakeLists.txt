target_sources(fulmen_objects PRIVATE decoder.cpp plan.cpp programs.cpp)
