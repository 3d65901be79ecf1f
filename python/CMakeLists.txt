# The extension module fulmen._core. Outside pip, the build leaves it in python/fulmen.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(fulmen_python STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
                    binding/ascend.cpp binding/call.cpp binding/description.cpp binding/fields.cpp
                    binding/fmha.cpp binding/host_workspace.cpp binding/module.cpp
                    binding/plan_cache.cpp binding/tensor.cpp
                    binding/xla_call.cpp binding/xla_handlers.cpp binding/xla_threads.cpp)
target_link_libraries(fulmen_python PRIVATE fulmen_flashinfer fulmen_job fulmen_objects)
set_target_properties(fulmen_python PROPERTIES OUTPUT_NAME _core)

# A process may hold another release's libfulmen.so too, so the C ABI must not be exported here.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/binding/exports.map")
target_link_options(fulmen_python PRIVATE "LINKER:--version-script=${exports}")

if(SKBUILD)
  # The first libgomp.so.1 that a process loads serves all its libraries. Let that be PyTorch's own,
  # whichever is imported first.
  set_target_properties(fulmen_python PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")
  install(TARGETS fulmen_python LIBRARY DESTINATION fulmen COMPONENT python)
else()
  set_target_properties(fulmen_python PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/fulmen")
endif()
