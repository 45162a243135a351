# shellcheck shell=bash
# Runs a server as a process of this machine, without privileges.
#
# `$RUN/NAME/work` belongs to the server. The files that say what to signal lie outside it, so that
# a server cannot choose the target of a `kill` that root runs.

STOP_SECONDS=30

# Replaces this shell with COMMAND, in the server's directory. Neither PostgreSQL nor the index servers
# run as root. The environment is emptied because PGPORT, JAVA_TOOL_OPTIONS and their like would
# reconfigure the server.
exec_as_server() {
    local work=$RUN/$1/work
    shift
    if ((EUID == 0)); then
        has_command setpriv || die "running servers as root needs setpriv (util-linux)"
        set -- setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups "$@"
    fi
    cd "$work" || exit
    exec env -i PATH="$PATH" HOME="$work" TMPDIR="$work" LANG=C.UTF-8 "$@"
}

# run_as_server NAME COMMAND...: one step of a server's set-up.
run_as_server() {
    (exec_as_server "$@") >>"$RUN/$1/log" 2>&1 </dev/null || die_with_server_log "$1" "could not be set up"
}

# Makes the directory that the server may write.
create_server_directory() {
    local work=$RUN/$1/work
    mkdir -m 700 "$work"
    ((EUID == 0)) || return 0
    chown nobody "$work"
    (exec_as_server "$1" test -x "$CACHE" -a -w "$work") ||
        die "as root, servers run as 'nobody', who cannot reach $CACHE or $RUN;" \
            "point TRUEUP_SERVERS and TMPDIR outside private directories"
}

# Prints the start time of a live process, which distinguishes it from a later process with the same id.
# A zombie counts as gone, since in a container nothing may ever reap it.
get_process_start_time() {
    if [[ -d /proc/self ]]; then
        sed 's/.*) //' "/proc/$1/stat" | awk '$1 != "Z" { print $20 }'
    else
        ps -o lstart= -p "$1"
    fi 2>/dev/null || true
}

# process_spawn NAME STOP_SIGNAL COMMAND...
process_spawn() {
    local name=$1 signal=$2 dir=$RUN/$1
    shift 2
    (
        # A process group of its own shields it from Ctrl-C, and lets one signal stop its children too.
        set -m
        exec_as_server "$name" "$@" >>"$dir/log" 2>&1 </dev/null &
        echo "$! $signal $(get_process_start_time $!)" >"$dir/process"
    )
}

process_is_alive() {
    local pid start_time
    [[ -s $RUN/$1/process ]] && read -r pid _ start_time <"$RUN/$1/process" &&
        [[ -n $start_time && $(get_process_start_time "$pid") == "$start_time"* ]]
}

process_stop() {
    local pid signal deadline=$((SECONDS + STOP_SECONDS))
    process_is_alive "$1" || return 0
    read -r pid signal _ <"$RUN/$1/process"
    kill -s "$signal" "$pid" 2>/dev/null || true
    while process_is_alive "$1" && ((SECONDS < deadline)); do sleep 0.1; done
    kill -s KILL -- "-$pid" 2>/dev/null || true
}

# Ends the server as a crash would, and keeps its data.
process_kill() {
    local pid
    process_is_alive "$1" || return 0
    read -r pid _ <"$RUN/$1/process"
    kill -s KILL -- "-$pid"
    while process_is_alive "$1"; do sleep 0.1; done
}

process_start() {
    create_server_directory "$1"
    call_kind prepare "$1"
    call_kind spawn "$1"
}

process_restart() {
    process_stop "$1"
    call_kind spawn "$1"
}

process_print_log() { cat "$RUN/$1/log"; }
