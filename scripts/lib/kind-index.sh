# shellcheck shell=bash
# OpenSearch and Elasticsearch: one node, without security. A name is FAMILY-VERSION.

register_servers index TRUEUP_TEST_INDEX \
    opensearch-3.5.0 opensearch-2.19.1 \
    elasticsearch-9.5.3 elasticsearch-9.2.0 elasticsearch-8.19.4 elasticsearch-7.17.28

INDEX_HEAP=${TRUEUP_INDEX_HEAP:-1g}
INDEX_JAVA_OPTS="-Xms$INDEX_HEAP -Xmx$INDEX_HEAP"

# OpenSearch 2.19 fails on the newest JDK, and Elasticsearch 9 on any older than this. The machine's
# own JDK is not used, since it may lie where `nobody` cannot read it.
INDEX_JDK=openjdk=21

# conda-forge's package leaves out the empty plugins directory, without which the server stops.
opensearch_install() {
    conda_install "$1" "opensearch=$2" "${@:3}" && mkdir -p "$1/libexec/opensearch/plugins"
}

# Without --update-snapshots, Maven remembers a failed download and does not try again that day.
run_maven() {
    local authorities=/etc/ssl/certs/java/cacerts options=${MAVEN_OPTS:-}
    set -- --batch-mode --update-snapshots "$@"
    if has_command mvn; then
        mvn "$@"
    else
        # conda-forge's JDK has its own list of authorities, which lacks a company proxy's.
        [[ ! -r $authorities ]] || options="-Djavax.net.ssl.trustStore=$authorities $options"
        install_once maven conda_install maven "$INDEX_JDK" &&
            JAVA_HOME=$CACHE/maven/lib/jvm MAVEN_OPTS=$options "$CACHE/maven/bin/mvn" "$@"
    fi
}

# conda-forge has no Elasticsearch, but Elastic publishes a minimal server for plugin authors.
# `jar` avoids a dependency on unzip, but drops the file modes.
elasticsearch_install() (
    mkdir "$1" && cd "$1" &&
        run_maven dependency:copy -DoutputDirectory=. \
            -Dartifact="org.elasticsearch.distribution.integ-test-zip:elasticsearch:$2:zip" &&
        "$CACHE/openjdk-21/lib/jvm/bin/jar" xf "elasticsearch-$2.zip" &&
        rm "elasticsearch-$2.zip" && mv "elasticsearch-$2"/* . && chmod +x bin/*
)

index_install() {
    has_command curl || die "starting $1 needs curl"
    case $1 in
    opensearch-2.*) install_once "$1" opensearch_install "${1#*-}" "$INDEX_JDK" ;;
    opensearch-*) install_once "$1" opensearch_install "${1#*-}" ;;
    elasticsearch-*)
        install_once openjdk-21 conda_install "$INDEX_JDK"
        install_once "$1" elasticsearch_install "${1#*-}"
        ;;
    esac
}

get_index_home() {
    case $1 in
    opensearch-*) echo "$CACHE/$1/libexec/opensearch" ;;
    elasticsearch-*) echo "$CACHE/$1" ;;
    esac
}

# Unique, so that another run's server on the same port is never mistaken for this one.
get_cluster_name() { echo "${RUN##*/}-${1%-node-*}"; }

# One KEY=VALUE a line. With thresholds on, a nearly full disk would make every index read-only.
list_index_settings() {
    echo "cluster.name=$(get_cluster_name "$1")"
    [[ $1 == *-node-* ]] || printf '%s\n' discovery.type=single-node transport.port=0
    echo cluster.routing.allocation.disk.threshold_enabled=false
    [[ $1 == opensearch-* || $1 == *-secured ]] || echo xpack.security.enabled=false
}

# index_prepare NAME [RELEASE]
# The stock JVM options write logs and dumps inside the install, which servers share.
index_prepare() {
    run_as_server "$1" cp -R "$(get_index_home "${2:-$1}")/config" config
    run_as_server "$1" mkdir data logs tmp
    run_as_server "$1" sed -i.stock -E '/Xlog|HeapDump|ErrorFile/d' config/jvm.options
}

# index_spawn NAME [RELEASE [KEY=VALUE...]]
index_spawn() {
    local family=${1%%-*} work=$RUN/$1/work prefix=OPENSEARCH jdk=$CACHE/${2:-$1} setting options=()
    [[ $family == opensearch ]] || prefix=ES jdk=$CACHE/openjdk-21
    for setting in $(list_index_settings "$1") network.host=127.0.0.1 "http.port=$(get_server_port "$1")" \
        "path.data=$work/data" "path.logs=$work/logs" "${@:3}"; do
        options+=("-E$setting")
    done
    process_spawn "$1" TERM env "${prefix}_JAVA_HOME=$jdk/lib/jvm" "${prefix}_JAVA_OPTS=$INDEX_JAVA_OPTS" \
        "${prefix}_PATH_CONF=$work/config" "${prefix}_TMPDIR=$work/tmp" \
        "$(get_index_home "${2:-$1}")/bin/$family" "${options[@]}"
}

index_run_container() {
    local setting options=()
    for setting in $(list_index_settings "$1"); do options+=(--env "$setting"); done
    case $1 in
    opensearch-*)
        options+=(--env "OPENSEARCH_JAVA_OPTS=$INDEX_JAVA_OPTS" --env DISABLE_SECURITY_PLUGIN=true
            --env DISABLE_INSTALL_DEMO_CONFIG=true "opensearchproject/opensearch:${1#*-}")
        ;;
    elasticsearch-*) options+=(--env "ES_JAVA_OPTS=$INDEX_JAVA_OPTS" "elasticsearch:${1#*-}") ;;
    esac
    container_run "$1" 9200 "${options[@]}"
}

# The minimal Elasticsearch has no `GET /`. Yellow means that a restart has its shards back.
index_is_ready() {
    [[ $(curl --silent --fail --noproxy '*' --max-time 5 \
        "$(call_kind get_url "$1")/_cluster/health?wait_for_status=yellow&timeout=1s") == *"$(get_cluster_name "$1")"* ]]
}

index_get_url() { echo "http://127.0.0.1:$(get_server_port "$1")"; }
