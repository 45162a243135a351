# shellcheck shell=bash
# Elasticsearch and PostgreSQL with TLS and logins, in place of the plain ones.
#
# `$RUN/certificates` holds NAME.pem and NAME.key for the authority `ca`, for `server` (127.0.0.1
# only) and `client`, and for `stranger`, which another authority signed.

register_servers secured_index TRUEUP_TEST_INDEX elasticsearch-secured
register_servers secured_postgresql TRUEUP_TEST_POSTGRES postgresql-secured

SECURED_VERSION=9.2.0
SECURED_INDEX=elasticsearch-$SECURED_VERSION-secured

# create_certificate NAME OPENSSL_REQ_ARG...
create_certificate() {
    openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj "/CN=$1" -keyout "$1.key" -out "$1.pem" "${@:2}"
}

create_certificates() (
    local leaf=(-addext basicConstraints=CA:FALSE)
    mkdir -m 755 "$RUN/certificates" && cd "$RUN/certificates" &&
        create_certificate ca && create_certificate other-ca &&
        create_certificate server -CA ca.pem -CAkey ca.key "${leaf[@]}" -addext subjectAltName=IP:127.0.0.1 &&
        create_certificate client -CA ca.pem -CAkey ca.key "${leaf[@]}" &&
        create_certificate stranger -CA other-ca.pem -CAkey other-ca.key "${leaf[@]}" &&
        chmod 644 ca.pem server.*
)

# install_certificates NAME DIRECTORY
install_certificates() {
    has_command openssl || die "starting $1 needs OpenSSL 3"
    [[ -d $RUN/certificates ]] || create_certificates >>"$RUN/$1/log" 2>&1 || die_with_server_log "$1" "has no certificates"
    run_as_server "$1" install -m 600 "$RUN"/certificates/{ca.pem,server.pem,server.key} "$2"
}

# A copy of the plain install, with Analysis.java as a plugin.
secured_index_copy() {
    local jdk=$CACHE/openjdk-21/lib/jvm/bin plugin=$1/plugins/analysis
    cp -R "$CACHE/elasticsearch-$SECURED_VERSION" "$1" && rm "$1/.installed" && mkdir -p "$plugin" &&
        "$jdk/javac" -proc:none -cp "$1/lib/*" -d "$1/classes" "$LIB/Analysis.java" &&
        "$jdk/jar" cf "$plugin/analysis.jar" -C "$1/classes" . &&
        printf '%s\n' {name,description}=analysis version=1 classname=trueup.Analysis java.version=21 \
            "elasticsearch.version=$SECURED_VERSION" >"$plugin/plugin-descriptor.properties"
}

secured_index_install() {
    index_install "elasticsearch-$SECURED_VERSION"
    install_once "$SECURED_INDEX" secured_index_copy
}

secured_index_prepare() {
    index_prepare "$1" "$SECURED_INDEX"
    install_certificates "$1" config
    run_as_server "$1" env "ES_JAVA_HOME=$CACHE/openjdk-21/lib/jvm" "ES_PATH_CONF=$RUN/$1/work/config" \
        "$(get_index_home "$SECURED_INDEX")/bin/elasticsearch-users" useradd admin -p password -r superuser
}

# Logins by certificate and field-level security need the trial licence. The low limit on a
# request's size gives the tests a real 413.
secured_index_spawn() {
    index_spawn "$1" "$SECURED_INDEX" \
        xpack.security.{enabled=true,http.ssl.enabled=true,http.ssl.client_authentication=optional} \
        xpack.security.http.ssl.{key=server.key,certificate=server.pem,certificate_authorities=ca.pem} \
        xpack.security.authc.realms.{file.file.order=0,native.native.order=1,pki.pki.order=2} \
        xpack.license.self_generated.type=trial http.max_content_length=1mb
}

secured_index_is_ready() { CURL_CA_BUNDLE=$RUN/certificates/ca.pem index_is_ready "$1"; }
secured_index_get_url() { echo "https://admin:password@127.0.0.1:$(get_server_port "$1")"; }
secured_index_run_container() { die "starting $1 needs micromamba, mamba or conda"; }

secured_postgresql_install() { postgresql_install; }

# The superuser needs no TLS. `client` logs in by certificate, and any other role by password.
secured_postgresql_prepare() {
    postgresql_prepare "$1"
    install_certificates "$1" data
    printf '%s\n' "ssl = on" "ssl_cert_file = 'server.pem'" "ssl_ca_file = 'ca.pem'" \
        >>"$RUN/$1/work/data/postgresql.conf"
    printf '%s\n' "host all postgres all trust" "hostssl all client all cert" "hostssl all all all scram-sha-256" \
        >"$RUN/$1/work/data/pg_hba.conf"
}

secured_postgresql_spawn() { postgresql_spawn "$1"; }
secured_postgresql_is_ready() { postgresql_is_ready "$1"; }
secured_postgresql_get_url() { postgresql_get_url "$1"; }
secured_postgresql_run_container() { secured_index_run_container "$1"; }
