# shellcheck shell=bash
# The demo's catalog as a Couchbase bucket that the connector has indexed. `scripts/demo` says what
# each function is for.

# shellcheck source-path=SCRIPTDIR
source "$LIB/standin.sh"

# shellcheck disable=SC2034 # Read by scripts/demo.
SOURCE_SERVER='' INDEXER=$'versioning = "internal"\nversion = "meta.cas"'
# shellcheck disable=SC2034 # Read by scripts/demo.
SOURCE_NOTE="The Couchbase here is trueup's own stand-in, not Couchbase Server; the index is real"

STARTED=$(date +%s)

# print_products FORM FIRST LAST [AGE_SECONDS [PRICE_RISE [KEY_PREFIX]]]
# FORM is `source`, `deleted` or `bulk`. A CAS is a time in nanoseconds, which awk holds only as text.
print_products() {
    awk -v form="$1" -v first="$2" -v last="$3" -v now="$STARTED" -v age="${4:-}" -v rise="${5:-0}" \
        -v prefix="${6:-product::}" 'BEGIN {
        split("oak steel linen glass cork", materials)
        split("lamp shelf stool tray desk vase", items)
        for (n = first; n <= last; n++) {
            key = sprintf("\"%s%05d\"", prefix, n)
            cas = sprintf("%.0f%09d", now - (age == "" ? 86400 + 60 * n : age), n)
            doc = sprintf("{\"name\":\"%s %s no. %d\",\"price\":%d.99,\"stock\":%d,\"seller_id\":\"s%d\"}",
                materials[1 + n % 5], items[1 + n % 6], n, 4 + n * 37 % 400 + rise, n * 13 % 120, n % 250)
            if (form == "source") print "{\"key\":" key ",\"cas\":" cas ",\"value\":" doc "}"
            if (form == "deleted") print "{\"key\":" key ",\"deleted\":true}"
            if (form == "bulk")
                print "{\"index\":{\"_id\":" key "}}\n{\"doc\":" doc ",\"meta\":{\"id\":" key ",\"cas\":" cas "}}"
        }
    }'
}

store_documents() {
    curl --silent --show-error --fail --noproxy 127.0.0.1 --data-binary @- "$STANDIN_URL/standin/documents" >/dev/null
}

source_load() {
    local ready
    find_standin
    log_info "$SOURCE_NOTE"
    # It ends when its standard input closes, and so with this script.
    coproc STANDIN { exec "$TRUEUP_STANDIN" --bucket shop; }
    read -r ready <&"${STANDIN[0]}" || die "the stand-in did not start"
    get_field() { cut -d '"' -f 2 <<<"${ready#*\""$1"\":}"; }
    STANDIN_URL=$(get_field http_url) COUCHBASE_URL=$(get_field connection_string)
    COUCHBASE_USERNAME=$(get_field username) COUCHBASE_PASSWORD=$(get_field password)
    export COUCHBASE_URL COUCHBASE_USERNAME COUCHBASE_PASSWORD
    print_products source 1 20000 | store_documents
    # Neither is drift: a counter is not a document, and the job excludes transaction records.
    store_documents <<<'{"key": "visits", "value": 41}
              {"key": "_txn:atr-7-#1", "value": {}}'
}

source_print_bulk() { print_products bulk 1 20000; }

source_inject_drift() {
    log_info "Injecting drift: 12 missing, 8 orphaned, 15 stale, 5 mismatched"
    {
        # Missing: new products that the connector did not receive.
        print_products source 1001 1012 10800 0 product::new-
        # Orphaned: deletes that it lost.
        print_products deleted 5001 5008
        # Stale: price changes that it lost.
        print_products source 10001 10015 7200 5
        # Mismatched: the CAS agrees, so only the content shows it.
        print_products source 15001 15005 '' 100
    } | store_documents
}

source_print_job() {
    cat <<'JOB'
[source]
kind = "couchbase"
url = "${COUCHBASE_URL}"
username = "${COUCHBASE_USERNAME}"
password = "${COUCHBASE_PASSWORD}"
bucket = "shop"
exclude_key_regex = "_txn:.*"

[document]
envelope = "couchbase-connector"
JOB
}
