# shellcheck shell=bash
# PostgreSQL, with superuser `postgres` and no password. Logical decoding is on, for the benchmark against PGSync.

register_servers postgresql TRUEUP_TEST_POSTGRES postgresql

POSTGRESQL_VERSION=18
POSTGRESQL_BIN=$CACHE/postgresql-$POSTGRESQL_VERSION/bin
# A replica refuses to start with fewer connections than its primary, so both use this.
POSTGRESQL_CONNECTIONS=max_connections=300

postgresql_install() {
    install_once "postgresql-$POSTGRESQL_VERSION" conda_install "postgresql=$POSTGRESQL_VERSION"
}

# C is the one locale that every machine has. ICU supplies the others, such as "en-US-x-icu".
postgresql_prepare() {
    run_as_server "$1" "$POSTGRESQL_BIN/initdb" --pgdata data --username postgres --auth trust \
        --encoding UTF8 --locale C --no-sync
}

# INT is the fast shutdown; TERM would wait for every client to leave.
postgresql_spawn() {
    process_spawn "$1" INT "$POSTGRESQL_BIN/postgres" -D data -p "$(get_server_port "$1")" \
        -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c "$POSTGRESQL_CONNECTIONS" -c wal_level=logical
}

# The image appends the method to pg_hba.conf as it is, which lets a second line admit the replica.
postgresql_run_container() {
    container_run "$1" 5432 --env POSTGRES_HOST_AUTH_METHOD=$'trust\nhost replication all all trust' \
        "postgres:$POSTGRESQL_VERSION" -c "$POSTGRESQL_CONNECTIONS" -c wal_level=logical
}

postgresql_is_ready() {
    if [[ $(get_server_runner "$1") == container ]]; then
        docker exec "$(get_container_id "$1")" pg_isready --host 127.0.0.1
    else
        "$POSTGRESQL_BIN/pg_isready" --dbname "$(postgresql_get_url "$1")?sslmode=disable"
    fi
}

postgresql_get_url() { echo "postgres://postgres@127.0.0.1:$(get_server_port "$1")/postgres"; }

# Runs psql on TRUEUP_TEST_POSTGRES, wherever that server came from.
postgresql_psql() {
    set -- --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1 "$@"
    if is_managed_server postgresql && [[ $(get_server_runner postgresql) == container ]]; then
        docker exec --interactive "$(get_container_id postgresql)" psql --username postgres "$@"
    elif ! is_managed_server postgresql && has_command psql; then
        psql --dbname "$TRUEUP_TEST_POSTGRES" "$@"
    else
        postgresql_install && "$POSTGRESQL_BIN/psql" --dbname "$TRUEUP_TEST_POSTGRES" "$@"
    fi
}
