# shellcheck shell=bash
# Source this before running cargo by hand; `make` does so itself.
# Build output and downloads live outside the clone, so every clone shares them.

export VARVE_CACHE=${VARVE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/varve}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$VARVE_CACHE/target}

# A prebuilt RocksDB of the version that the crate binds saves a 20-minute C++ build.
export VARVE_ROCKSDB_VERSION=11.8.1
export VARVE_ROCKSDB_PREFIX=$VARVE_CACHE/rocksdb-$VARVE_ROCKSDB_VERSION
if [[ -z ${ROCKSDB_LIB_DIR:-} && -e $VARVE_ROCKSDB_PREFIX/lib/librocksdb.so ]]; then
    export ROCKSDB_LIB_DIR=$VARVE_ROCKSDB_PREFIX/lib
    export RUSTFLAGS="${RUSTFLAGS:+$RUSTFLAGS }-C link-arg=-Wl,-rpath,$ROCKSDB_LIB_DIR"
fi
