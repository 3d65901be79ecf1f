# This code only translates arguments, so it is optimised less, to build sooner.
set(FULMEN_COMPAT_OPTIONS -Wall -Wextra -Wno-missing-field-initializers $<$<NOT:$<CONFIG:Debug>>:-O1>)
set(FULMEN_COMPAT_OPTIONS "${FULMEN_COMPAT_OPTIONS}" PARENT_SCOPE)
add_compile_options(${FULMEN_COMPAT_OPTIONS})

add_library(fulmen_job OBJECT job.cpp)
target_link_libraries(fulmen_job PRIVATE fulmen_objects)

add_library(fulmen_ascend OBJECT ascend/api.cpp ascend/request.cpp ascend/translate.cpp)
target_link_libraries(fulmen_ascend PRIVATE fulmen_objects)

add_library(fulmen_flashinfer OBJECT flashinfer.cpp)
target_link_libraries(fulmen_flashinfer PRIVATE fulmen_objects)

target_link_libraries(fulmen PRIVATE fulmen_ascend fulmen_flashinfer fulmen_job)
