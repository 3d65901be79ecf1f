# Installs libfulmen and its headers, with a CMake package and a pkg-config file. Both find the
# library from their own location, so an installed tree may be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS fulmen EXPORT fulmen INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/fulmen TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/fulmen")
install(EXPORT fulmen NAMESPACE fulmen:: FILE fulmenConfig.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(fulmenConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/fulmenConfigVersion.cmake" DESTINATION "${package_folder}")

file(RELATIVE_PATH include_from_lib
  "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/fulmen.pc.in fulmen.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/fulmen.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
