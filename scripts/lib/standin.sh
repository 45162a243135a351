# shellcheck shell=bash
# Finds the Couchbase stand-in's binary.

# find_standin: sets TRUEUP_STANDIN to the full path of a release binary, which it builds unless
# TRUEUP_STANDIN names one already.
find_standin() {
    local target=${CARGO_TARGET_DIR:-$ROOT/target}
    if [[ -z ${TRUEUP_STANDIN:-} ]]; then
        has_command cargo || die "install Rust first, or set TRUEUP_STANDIN to a couchbase-standin binary"
        log_info "Building the Couchbase stand-in"
        cargo build --release --package couchbase-standin --locked --manifest-path "$ROOT/Cargo.toml" --target-dir "$target"
        TRUEUP_STANDIN=$target/release/couchbase-standin
    fi
    [[ -x $TRUEUP_STANDIN ]] || die "cannot run $TRUEUP_STANDIN"
    TRUEUP_STANDIN=$(realpath "$TRUEUP_STANDIN")
    export TRUEUP_STANDIN
}
