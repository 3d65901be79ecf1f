#!/bin/bash
# Installs a build, moves the installed tree, and uses it as a C or C++ program would.
# Usage: install_test.sh CMAKE BUILD_FOLDER SOURCE_FOLDER
set -euo pipefail
cmake=$1 build=$2 source=$3

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
  echo "$1" >&2
  exit 1
}

"$cmake" --install "$build" --prefix "$scratch/installed"
mv installed moved
library=$(find "$scratch/moved" -name libfulmen.so.0)
[[ -n $library ]] || fail "libfulmen.so.0 was not installed"

declared=$(cat moved/include/fulmen/*.h | tr '\n;' ' \n' |
  sed -n 's/.*FULMEN_API [^(]* \(fulmen_[a-z_]*\)(.*/\1/p' | sort)
exported=$(nm -D --defined-only "$library" | awk '{print $3}' | sort)
diff <(echo "$declared") <(echo "$exported") || fail "the exports differ from the headers"
if readelf -d "$library" | grep NEEDED | grep -E 'cuda|nvrtc|torch|python'; then
  fail "libfulmen links a library that it must not need"
fi

"$cmake" -S "$source/examples/c" -B example -DCMAKE_PREFIX_PATH="$scratch/moved"
"$cmake" --build example
example/attention
"$cmake" -S "$source/examples/cpp" -B decode -DCMAKE_PREFIX_PATH="$scratch/moved"
"$cmake" --build decode
decode/paged_decode

export PKG_CONFIG_PATH=${library%/*}/pkgconfig
read -ra flags <<<"$(pkg-config --cflags --libs fulmen)"
strict=(-Wall -Wextra -Wpedantic -Werror)
cc -std=c99 "${strict[@]}" "$source/examples/c/attention.c" "${flags[@]}" -lm -o attention
LD_LIBRARY_PATH=${library%/*} ./attention
echo '#include <fulmen/fulmen.hpp>' |
  c++ -std=c++17 "${strict[@]}" -Wconversion -Wshadow -fsyntax-only "${flags[@]}" -x c++ -
