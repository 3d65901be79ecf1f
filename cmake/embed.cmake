# Embeds every file under a folder in a target, as src/gpu/sources.hpp declares. Included, this file
# defines the function; run as a script, it writes the source.

if(NOT CMAKE_SCRIPT_MODE_FILE)
  function(fulmen_embed target folder)
    file(GLOB_RECURSE files CONFIGURE_DEPENDS "${folder}/*")
    # Rewritten only when the set of files changes, so that removing one also embeds anew.
    set(listing "${CMAKE_CURRENT_BINARY_DIR}/embedded_sources.txt")
    file(CONFIGURE OUTPUT "${listing}" CONTENT "@files@" @ONLY)
    set(output "${CMAKE_CURRENT_BINARY_DIR}/embedded_sources.cpp")
    add_custom_command(
      OUTPUT "${output}"
      COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${folder}" "-DOUTPUT=${output}"
              -P "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
      DEPENDS ${files} "${listing}" "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
      COMMENT "Embedding the kernel sources"
      VERBATIM)
    target_sources(${target} PRIVATE "${output}")
  endfunction()
  return()
endif()

file(GLOB_RECURSE paths RELATIVE "${FOLDER}" "${FOLDER}/*")
list(FILTER paths EXCLUDE REGEX "(^|/)\\.") # Editors' swap files.
set(entries "")
foreach(path IN LISTS paths)
  file(READ "${FOLDER}/${path}" text)
  string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"},\n")
endforeach()
string(SHA256 digest "${entries}")
file(WRITE "${OUTPUT}" "// Written by cmake/embed.cmake.
#include \"gpu/sources.hpp\"

namespace fulmen::gpu {

static constexpr SourceFile kFiles[] = {
${entries}};

std::span<const SourceFile> embedded_sources() { return kFiles; }

std::string_view embedded_sources_digest() { return \"${digest}\"; }

}  // namespace fulmen::gpu
")
