# shellcheck shell=bash
# Starts real servers on loopback, exports their URLs, and stops them when the script ends.
#
# To add a kind of server, write `kind-KIND.sh`. It calls `register_servers KIND VARIABLE NAME...` and
# defines these functions, each of which is given the server's name:
#
#   KIND_install        puts the programs in the cache, with `install_once`
#   KIND_prepare        fills the server's directory, with `run_as_server`; not run again by a restart
#   KIND_spawn          starts the server, with `process_spawn`
#   KIND_run_container  does all three in Docker instead, with `container_run`
#   KIND_is_ready       succeeds once the server takes requests
#   KIND_get_url        prints the value for VARIABLE

# shellcheck source-path=SCRIPTDIR
source "$LIB/cache.sh"
source "$LIB/process.sh"
source "$LIB/container.sh"

START_SECONDS=240

# The run directory, with a directory for each server that this script started.
RUN=
# One "NAME KIND VARIABLE" a line.
REGISTRY=
# Commands to run at exit, while the servers are still up.
EXIT_HOOKS=

register_servers() {
    local name
    for name in "${@:3}"; do REGISTRY+="$name $1 $2"$'\n'; done
}

for kind_file in "$LIB"/kind-*.sh; do
    # shellcheck source=/dev/null
    source "$kind_file"
done

list_server_names() { awk 'NF { print $1 }' <<<"$REGISTRY"; }
get_server_kind() { awk -v name="$1" '$1 == name { print $2 }' <<<"$REGISTRY"; }
get_server_variable() { awk -v name="$1" '$1 == name { print $3 }' <<<"$REGISTRY"; }
get_server_port() { cat "$RUN/$1/port"; }

server_check_name() {
    [[ -n $(get_server_kind "$1") ]] || die "no server is called '$1'; choose from: $(list_server_names | xargs)"
}

# Whether this run started the server, rather than finding it in the environment.
is_managed_server() { [[ -n $RUN && -e $RUN/$1/runner ]]; }

# `process` or `container`.
get_server_runner() { cat "$RUN/$1/runner"; }

call_kind() { "$(get_server_kind "$2")_$1" "$2"; }
call_runner() { "$(get_server_runner "$2")_$1" "$2"; }

die_with_server_log() { die_with_log <(call_runner print_log "$1") "$1 $2; the end of its log is above"; }

list_used_ports() {
    local hex
    if [[ -r /proc/net/tcp ]]; then
        awk 'FNR > 1 { sub(/.*:/, "", $2); print $2 }' /proc/net/tcp* |
            while read -r hex; do echo $((16#$hex)); done
    else
        netstat -an | awk '/^tcp/ { sub(/.*[.:]/, "", $4); print $4 }'
    fi
    # Given to servers that may not be listening yet.
    cat "$RUN"/*/port 2>/dev/null || true
}

# Below the ephemeral range, so that no outgoing connection takes the port during a restart.
find_free_port() {
    local used port
    used=$(list_used_ports)
    while port=$((20000 + RANDOM % 12000)) && grep -qx "$port" <<<"$used"; do :; done
    echo "$port"
}

# choose_runner NAME
choose_runner() {
    if has_conda; then
        echo process
    elif has_docker; then
        echo container
    else
        die "cannot start $1: install micromamba (or mamba, or conda), or start Docker," \
            "or set $(get_server_variable "$1") to the URL of a disposable server"
    fi
}

create_run_directory() {
    [[ -z $RUN ]] || return 0
    RUN=$(mktemp -d "${TMPDIR:-/tmp}/trueup-run.XXXXXX")
    trap clean_up EXIT
    # Root's servers run as another user, who must pass through.
    ((EUID != 0)) || chmod 711 "$RUN"
    export TRUEUP_SERVERS_RUN=$RUN
}

server_launch() {
    local name=$1 runner port
    is_managed_server "$name" && return
    runner=$(choose_runner "$name")
    [[ $runner != process ]] || call_kind install "$name"
    create_run_directory
    port=$(find_free_port)
    mkdir -m 711 "$RUN/$name"
    echo "$port" >"$RUN/$name/port"
    echo "$runner" >"$RUN/$name/runner"
    log_info "Starting $name on port $port"
    call_runner start "$name"
}

server_await() {
    local deadline=$((SECONDS + START_SECONDS))
    until call_kind is_ready "$1" >/dev/null 2>&1; do
        call_runner is_alive "$1" || die_with_server_log "$1" "exited while starting"
        ((SECONDS < deadline)) || die_with_server_log "$1" "was not ready after $START_SECONDS s"
        sleep 0.3
    done
}

# servers_start NAME...
# Skips a server whose variable is set already. Servers that share a variable are listed in it in
# the order given, with spaces between.
servers_start() {
    local name variable pending=
    for name; do
        server_check_name "$name"
        variable=$(get_server_variable "$name")
        if [[ -n ${!variable:-} ]]; then
            log_info "Using $variable from the environment in place of $name"
        elif [[ "$pending " != *" $name "* ]]; then
            pending+=" $name"
        fi
    done
    # Launch all before waiting for any, so that they start in parallel.
    for name in $pending; do server_launch "$name"; done
    for name in $pending; do
        server_await "$name"
        variable=$(get_server_variable "$name")
        export "$variable=${!variable:+${!variable} }$(call_kind get_url "$name")"
    done
}

# Stops a server, deletes its data and clears its variable.
server_stop() {
    is_managed_server "$1" || return 0
    call_runner stop "$1"
    rm -rf "${RUN:?}/$1"
    unset "$(get_server_variable "$1")"
}

# Keeps the port and the data.
server_restart() {
    call_runner restart "$1"
    server_await "$1"
}

# on_exit FUNCTION
on_exit() {
    EXIT_HOOKS="$1 $EXIT_HOOKS"
    trap clean_up EXIT
}

# Bash also runs the EXIT trap when INT, TERM or HUP ends it.
clean_up() {
    local hook name
    # Neither a second Ctrl-C nor a failing step may leave a server behind.
    trap '' INT TERM HUP PIPE
    set +e
    for hook in $EXIT_HOOKS; do ("$hook"); done
    [[ -n $RUN ]] || return
    for name in $(list_server_names); do server_stop "$name"; done
    rm -rf "$RUN"
}
