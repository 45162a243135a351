# shellcheck shell=bash
# PgBouncer in front of the `postgresql` server, in transaction mode, with one server connection.

register_servers pgbouncer TRUEUP_TEST_PGBOUNCER pgbouncer

# conda-forge has no PgBouncer. This unpacks the distribution's package and its missing libraries, which
# needs no root and changes nothing outside the cache.
pgbouncer_unpack() {
    local package options=(-o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1/apt" -o Debug::NoLocking=1)
    mkdir -p "$1/lists/partial" "$1/apt/archives/partial" &&
        apt-get "${options[@]}" update &&
        apt-get "${options[@]}" install --yes --download-only --reinstall --no-install-recommends pgbouncer ||
        return
    for package in "$1"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$1" || return; done
    rm -rf "$1/lists" "$1/apt"
}

pgbouncer_install() {
    postgresql_install
    if has_command apt-get; then
        install_once pgbouncer pgbouncer_unpack
    else
        has_command pgbouncer || die "starting $1 needs pgbouncer on PATH"
    fi
}

pgbouncer_prepare() {
    is_managed_server postgresql || die "name postgresql before $1, and leave TRUEUP_TEST_POSTGRES unset"
    server_await postgresql
    echo '"postgres" ""' >"$RUN/$1/work/users.txt"
    printf '%s\n' "[databases]" "* = host=127.0.0.1 port=$(get_server_port postgresql)" "[pgbouncer]" \
        "listen_addr = 127.0.0.1" "listen_port = $(get_server_port "$1")" "unix_socket_dir =" \
        "auth_type = trust" "auth_file = users.txt" "pool_mode = transaction" "default_pool_size = 1" \
        >"$RUN/$1/work/pgbouncer.ini"
    chmod 644 "$RUN/$1"/work/{users.txt,pgbouncer.ini}
}

# With no client left, TERM ends it at once.
pgbouncer_spawn() {
    local home=$CACHE/pgbouncer libraries
    libraries=$(printf '%s:' "$home"/{,usr/}lib/*-linux-gnu*)
    process_spawn "$1" TERM env "PATH=$home/usr/sbin:$PATH" "LD_LIBRARY_PATH=${libraries%:}" pgbouncer pgbouncer.ini
}

pgbouncer_is_ready() { postgresql_is_ready "$1"; }
pgbouncer_get_url() { postgresql_get_url "$1"; }
pgbouncer_run_container() { die "starting $1 needs micromamba, mamba or conda"; }
