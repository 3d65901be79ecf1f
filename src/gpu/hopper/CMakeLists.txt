target_sources(fulmen_objects PRIVATE backward.cpp forward.cpp operand.cpp pass.cpp plan.cpp programs.cpp)
