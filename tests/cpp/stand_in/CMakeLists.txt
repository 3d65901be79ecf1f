# A test that links this gets it in place of the machine's driver: the loader matches by soname.
add_library(stand_in_driver SHARED driver.cpp idle_device.cpp)
target_include_directories(stand_in_driver PUBLIC
  .. "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/kernels")
set_target_properties(stand_in_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY driver)

# nvrtc12/lib and nvrtc13/lib. The builtins need only exist, so any source will do.
foreach(major 12 13)
  foreach(name nvrtc nvrtc-builtins)
    add_library(stand_in_${name}_${major} SHARED nvrtc.cpp)
    target_compile_definitions(stand_in_${name}_${major} PRIVATE STAND_IN_MAJOR=${major})
    target_link_libraries(stand_in_${name}_${major} PRIVATE ${CMAKE_DL_LIBS})
    set_target_properties(stand_in_${name}_${major} PROPERTIES
      OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY nvrtc${major}/lib)
  endforeach()
  set_target_properties(stand_in_nvrtc_${major} PROPERTIES SOVERSION ${major})
  set_target_properties(stand_in_nvrtc-builtins_${major} PROPERTIES SOVERSION ${major}.0)
  add_dependencies(stand_in_nvrtc_${major} stand_in_nvrtc-builtins_${major})
endforeach()
