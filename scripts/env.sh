# shellcheck shell=bash
# Source this before running cargo by hand; `make` does so itself.
# Build output and downloads live outside the clone, so every clone shares them.

export VARVE_CACHE=${VARVE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/varve}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$VARVE_CACHE/target}

# scripts/setup puts a toolchain in the cache only if the machine's own is missing or too old.
if [[ -x $VARVE_CACHE/rust/bin/cargo ]]; then
    export PATH=$VARVE_CACHE/rust/bin:$PATH
elif ! command -v cargo >/dev/null && [[ -x ${CARGO_HOME:-$HOME/.cargo}/bin/cargo ]]; then
    export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
fi

# Likewise what only tests need, and etcd for `varve dev up --control-planes`.
for varve_tool in etcd minio prometheus vault vdo; do
    [[ ! -d $VARVE_CACHE/$varve_tool/bin ]] || export PATH=$PATH:$VARVE_CACHE/$varve_tool/bin
done
unset varve_tool

# And what the Kubernetes labs run. These come first, since their versions have to fit together.
export VARVE_KUBERNETES=$VARVE_CACHE/kubernetes-1.34 VARVE_CONTAINERS=$VARVE_CACHE/containers
[[ :$PATH: == *:$VARVE_KUBERNETES/bin:* ]] ||
    export PATH=$VARVE_KUBERNETES/bin:$VARVE_CONTAINERS/usr/bin:$VARVE_CONTAINERS/usr/sbin:$PATH

# A prebuilt RocksDB of the version that the crate binds saves a 20-minute C++ build. Failing that, scripts/setup builds
# the crate's own copy once and keeps the library, where cargo would build it again for clippy and for each profile.
export VARVE_ROCKSDB_VERSION=11.8.1
export VARVE_ROCKSDB_PREFIX=$VARVE_CACHE/rocksdb-$VARVE_ROCKSDB_VERSION
export VARVE_ROCKSDB_BUILT=$VARVE_ROCKSDB_PREFIX-built
if [[ -z ${ROCKSDB_LIB_DIR:-} && -e $VARVE_ROCKSDB_PREFIX/lib/librocksdb.so ]]; then
    export ROCKSDB_LIB_DIR=$VARVE_ROCKSDB_PREFIX/lib
    export RUSTFLAGS="${RUSTFLAGS:+$RUSTFLAGS }-C link-arg=-Wl,-rpath,$ROCKSDB_LIB_DIR"
elif [[ -z ${ROCKSDB_LIB_DIR:-} && -e $VARVE_ROCKSDB_BUILT/librocksdb.a ]]; then
    export ROCKSDB_LIB_DIR=$VARVE_ROCKSDB_BUILT ROCKSDB_STATIC=1
fi
