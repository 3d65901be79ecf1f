target_sources(fulmen_objects PRIVATE plan.cpp)
