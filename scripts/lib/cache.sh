# shellcheck shell=bash
# Installs programs once, into a cache that outlives a run.

# Not under $HOME: root's servers run as `nobody`, who cannot read /root.
CACHE=${TRUEUP_SERVERS:-/var/tmp/trueup-servers-$UID}
CACHE=${CACHE%/}
[[ $CACHE == /* ]] || CACHE=$PWD/$CACHE

# The default path is predictable and in a shared directory, and the scripts execute its contents.
create_cache_directory() {
    (umask 022 && mkdir -p "$CACHE") || die "cannot create $CACHE; set TRUEUP_SERVERS to another directory"
    if [[ -L $CACHE || ! -O $CACHE || -n $(find "$CACHE" -prune \( -perm -020 -o -perm -002 \)) ]]; then
        die "$CACHE must be a directory, not a link, that you own and nobody else can write;" \
            "set TRUEUP_SERVERS to one"
    fi
}

# install_once NAME INSTALLER [ARG...]
# Runs `INSTALLER $CACHE/NAME ARG...` unless it has succeeded before. Environments cannot be moved
# once built, so a marker file replaces an atomic rename. `set -e` is off inside an installer:
# chain its steps with &&.
install_once() {
    local name=$1 installer=$2 dir=$CACHE/$1
    shift 2
    create_cache_directory
    (
        umask 022
        exec 9>"$dir.lock"
        if has_command flock; then flock 9; fi
        [[ -e $dir/.installed ]] && exit
        log_info "Installing $name into $CACHE"
        rm -rf "$dir"
        "$installer" "$dir" "$@" >"$dir.log" 2>&1 </dev/null ||
            die_with_log "$dir.log" "could not install $name; the whole log is $dir.log"
        touch "$dir/.installed"
    )
}

find_conda_client() { type -P micromamba || type -P mamba || type -P conda; }

has_conda() { find_conda_client >/dev/null; }

# conda_install DIR SPEC...
conda_install() {
    has_conda || die "installing ${*:2} needs micromamba, mamba or conda on PATH"
    "$(find_conda_client)" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

venv_install() { python3 -m venv "$1" && "$1/bin/pip" install "${@:2}"; }

# use_python NAME [PACKAGE...]
# Puts first on PATH a Python environment with these packages and those of the benchmarks. A change
# of the packages or of Python makes a new one.
use_python() {
    local requirements=$ROOT/benches/requirements.txt name
    name=$1-$(cksum <<<"$* $(python3 --version) $(<"$requirements")" | cut -d ' ' -f 1)
    install_once "$name" venv_install --requirement "$requirements" "${@:2}"
    export VIRTUAL_ENV=$CACHE/$name PATH=$CACHE/$name/bin:$PATH
}
