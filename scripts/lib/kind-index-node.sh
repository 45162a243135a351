# shellcheck shell=bash
# A cluster of three OpenSearch or Elasticsearch nodes with small heaps. Name all three:
#
#   scripts/servers run opensearch-node-{1,2,3} -- COMMAND
#
# TRUEUP_TEST_INDEX gets node 1, which the tests keep running, and TRUEUP_TEST_INDEX_NODES the other
# two. Node N is named `node-N` and has the attribute `zone=zone-N`. Node 3 refuses an index name in
# the body of a multi-get or bulk request.

register_servers index_node TRUEUP_TEST_INDEX {opensearch,elasticsearch}-node-1
register_servers index_node TRUEUP_TEST_INDEX_NODES {opensearch,elasticsearch}-node-{2,3}

INDEX_NODE_HEAP=${TRUEUP_INDEX_HEAP:-768m}

index_node_get_release() {
    case $1 in
    opensearch-*) echo opensearch-3.5.0 ;;
    elasticsearch-*) echo elasticsearch-9.5.3 ;;
    esac
}

index_node_install() { index_install "$(index_node_get_release "$1")"; }

# Each node needs the transport ports of all three, so the first one to start reserves them.
index_node_prepare() {
    local number directory port
    index_prepare "$1" "$(index_node_get_release "$1")"
    for number in 1 2 3; do
        directory=$RUN/${1%%-*}-transport-$number
        [[ ! -d $directory ]] || continue
        port=$(find_free_port)
        mkdir "$directory"
        echo "$port" >"$directory/port"
    done
}

index_node_spawn() {
    local family=${1%%-*} number=${1##*-} bootstrap=cluster.initial_master_nodes seed_hosts allows_explicit_index=true
    local INDEX_JAVA_OPTS=${INDEX_JAVA_OPTS/"-Xms$INDEX_HEAP -Xmx$INDEX_HEAP"/-Xms$INDEX_NODE_HEAP -Xmx$INDEX_NODE_HEAP}
    [[ $family != opensearch ]] || bootstrap=cluster.initial_cluster_manager_nodes
    [[ $number != 3 ]] || allows_explicit_index=false
    seed_hosts=$(sed 's/^/127.0.0.1:/' "$RUN/$family"-transport-*/port | paste -s -d , -)
    index_spawn "$1" "$(index_node_get_release "$1")" "node.name=node-$number" "node.attr.zone=zone-$number" \
        "transport.port=$(get_server_port "$family-transport-$number")" "discovery.seed_hosts=$seed_hosts" \
        "$bootstrap=node-1,node-2,node-3" "rest.action.multi.allow_explicit_index=$allows_explicit_index"
}

index_node_is_ready() { index_is_ready "$1"; }
index_node_get_url() { index_get_url "$1"; }
index_node_run_container() { die "starting $1 needs micromamba, mamba or conda"; }
