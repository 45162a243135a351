# shellcheck shell=bash
# Redis, keeping nothing on disk.
#
#   redis           no password; also on the Unix socket that `CONFIG GET unixsocket` names
#   redis-secured   TLS with client certificates, and the password `password`
#   redis-node-N    the same, as the two nodes of a Cluster

register_servers redis TRUEUP_TEST_REDIS redis
register_servers secured_redis TRUEUP_TEST_REDIS_SECURED redis-secured
register_servers redis_node TRUEUP_TEST_REDIS_CLUSTER redis-node-1 redis-node-2

REDIS_VERSION=8
REDIS_BIN=$CACHE/redis-$REDIS_VERSION/bin

# redis_start NAME ARG...
redis_start() { process_spawn "$1" TERM "$REDIS_BIN/redis-server" --bind 127.0.0.1 --save '' "${@:2}"; }

redis_install() { install_once "redis-$REDIS_VERSION" conda_install "redis-server=$REDIS_VERSION"; }
redis_prepare() { :; }
redis_spawn() { redis_start "$1" --port "$(get_server_port "$1")" --unixsocket "$RUN/$1/work/socket"; }
redis_run_container() { container_run "$1" 6379 "redis:$REDIS_VERSION" --save ''; }
redis_get_url() { echo "redis://127.0.0.1:$(get_server_port "$1")"; }

redis_is_ready() {
    if [[ $(get_server_runner "$1") == container ]]; then
        docker exec "$(get_container_id "$1")" redis-cli -e ping
    else
        "$REDIS_BIN/redis-cli" -e -u "$(redis_get_url "$1")" ping
    fi
}

# secured_redis_cli NAME COMMAND...
secured_redis_cli() {
    REDISCLI_AUTH=password "$REDIS_BIN/redis-cli" -e --tls -p "$(get_server_port "$1")" \
        --cacert "$RUN/certificates/ca.pem" --cert "$RUN/certificates/client.pem" \
        --key "$RUN/certificates/client.key" "${@:2}"
}

secured_redis_spawn() {
    redis_start "$1" --port 0 --tls-port "$(get_server_port "$1")" --requirepass password \
        --tls-cert-file server.pem --tls-key-file server.key --tls-ca-cert-file ca.pem "${@:2}"
}

secured_redis_install() { redis_install; }
secured_redis_prepare() { install_certificates "$1" .; }
secured_redis_run_container() { die "starting $1 needs micromamba, mamba or conda"; }
secured_redis_is_ready() { secured_redis_cli "$1" ping; }
secured_redis_get_url() { echo "rediss://127.0.0.1:$(get_server_port "$1")"; }

# The nodes talk to each other on a second port.
redis_node_prepare() {
    secured_redis_prepare "$1"
    find_free_port >"$RUN/$1/bus"
}

redis_node_spawn() {
    secured_redis_spawn "$1" --cluster-enabled yes --tls-cluster yes --cluster-announce-ip 127.0.0.1 \
        --cluster-port "$(<"$RUN/$1/bus")"
}

# Each attempt performs the setup steps that are still missing.
redis_node_is_ready() {
    if ! is_managed_server redis-node-1 || ! is_managed_server redis-node-2; then
        die "name both redis-node-1 and redis-node-2"
    fi
    secured_redis_cli redis-node-1 cluster addslotsrange 0 8191 || true
    secured_redis_cli redis-node-2 cluster addslotsrange 8192 16383 || true
    secured_redis_cli redis-node-2 cluster meet 127.0.0.1 "$(get_server_port redis-node-1)" "$(<"$RUN/redis-node-1/bus")" &&
        [[ $(secured_redis_cli "$1" cluster info) == *cluster_state:ok* ]]
}

redis_node_install() { redis_install; }
redis_node_run_container() { secured_redis_run_container "$1"; }
redis_node_get_url() { secured_redis_get_url "$1"; }
