# shellcheck shell=bash
# A second PostgreSQL cluster, to subscribe to the first and to be restored from files.
#
# If the file `$RUN/NAME/backup` exists at a restart, the data directory is copied while the server is
# stopped. If `$RUN/NAME/restore` exists, that copy replaces it.

register_servers standalone TRUEUP_TEST_POSTGRES_STANDALONE postgresql-standalone

standalone_prepare() {
    postgresql_prepare "$1"
    # An automatic analyze would take a transaction id, and a test of a restore needs the same ids twice.
    printf '%s\n' "max_prepared_transactions = 2" "autovacuum = off" >>"$RUN/$1/work/data/postgresql.conf"
}

standalone_spawn() {
    [[ ! -e $RUN/$1/backup ]] || run_as_server "$1" sh -c 'rm -rf backup && cp -Rp data backup'
    [[ ! -e $RUN/$1/restore ]] || run_as_server "$1" sh -c 'rm -rf data && cp -Rp backup data'
    rm -f "$RUN/$1/backup" "$RUN/$1/restore"
    postgresql_spawn "$1"
}

standalone_install() { postgresql_install; }
standalone_is_ready() { postgresql_is_ready "$1"; }
standalone_get_url() { postgresql_get_url "$1"; }
standalone_run_container() { die "starting $1 needs micromamba, mamba or conda"; }
