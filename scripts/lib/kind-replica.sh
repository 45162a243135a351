# shellcheck shell=bash
# Streaming replicas of the `postgresql` server.

register_servers replica TRUEUP_TEST_POSTGRES_REPLICA postgresql-replica
register_servers replica TRUEUP_TEST_POSTGRES_SECOND_REPLICA postgresql-second-replica

replica_await_primary() {
    if ! is_managed_server postgresql; then
        [[ -n ${TRUEUP_TEST_POSTGRES:-} ]] || die "name postgresql before postgresql-replica"
        die "TRUEUP_TEST_POSTGRES names your own server, so set TRUEUP_TEST_POSTGRES_REPLICA to a" \
            "streaming replica of it; or unset it, to have both started for you"
    fi
    server_await postgresql
}

# The slot makes the primary keep the log that a paused or lagging replica has yet to fetch.
replica_prepare() {
    replica_await_primary
    run_as_server "$1" "$POSTGRESQL_BIN/pg_basebackup" --dbname "$(postgresql_get_url postgresql)" \
        --pgdata data --write-recovery-conf --create-slot --slot "${1//-/_}" --checkpoint fast --no-sync
}

replica_run_container() {
    local primary
    replica_await_primary
    primary=$(docker inspect --format '{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}' \
        "$(get_container_id postgresql)")
    container_run "$1" 5432 --user postgres "postgres:$POSTGRESQL_VERSION" sh -c "
        [ -d /tmp/data ] || pg_basebackup -h $primary -D /tmp/data -R -C -S ${1//-/_} -c fast
        exec postgres -D /tmp/data -c $POSTGRESQL_CONNECTIONS"
}

replica_install() { postgresql_install; }
replica_spawn() { postgresql_spawn "$1"; }
replica_is_ready() { postgresql_is_ready "$1"; }
replica_get_url() { postgresql_get_url "$1"; }
