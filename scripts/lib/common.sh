# shellcheck shell=bash
# What every script needs: strict mode, the checkout's path and messages.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck disable=SC2034 # Read by the files that source this one.
LIB=$ROOT/scripts/lib

# Messages go to standard error, which leaves standard output to the commands that are run.
log_info() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# die_with_log LOG MESSAGE
die_with_log() {
    tail -n 40 "$1" >&2 || true
    die "$2"
}

# Prints the comment at the top of the running script, and exits with the given status.
exit_with_usage() {
    sed -n '2,/^$/s/^# \{0,1\}//p' "$0" >&2
    exit "$1"
}

has_command() { command -v "$1" >/dev/null; }

# find_trueup release|debug: sets TRUEUP to the full path of a binary, which it builds unless TRUEUP
# names one already.
find_trueup() {
    local target=${CARGO_TARGET_DIR:-$ROOT/target}
    if [[ -z ${TRUEUP:-} ]]; then
        has_command cargo || die "install Rust first, or set TRUEUP to a trueup binary"
        log_info "Building trueup"
        case $1 in
        release) set -- release build --release ;;
        # As the tests build it, or every dependency would be compiled again with other features.
        debug) set -- debug test --workspace --test offline --no-run ;;
        esac
        cargo "${@:2}" --locked --manifest-path "$ROOT/Cargo.toml" --target-dir "$target"
        TRUEUP=$target/$1/trueup
    fi
    [[ -x $(type -P "$TRUEUP") ]] || die "cannot run $TRUEUP"
    TRUEUP=$(realpath "$(type -P "$TRUEUP")")
    export TRUEUP
}
