# One node of Couchbase Server, for the tests that otherwise use the stand-in. This file has never
# been run: docs/couchbase.md lists what has been tested.
#
#   docker compose --file tests/couchbase-server/compose.yaml up --wait
#   TRUEUP_TEST_COUCHBASE=couchbase://127.0.0.1 scripts/test -- couchbase connector
#   docker compose --file tests/couchbase-server/compose.yaml down --volumes
name: trueup-couchbase

services:
  couchbase:
    image: couchbase:community-7.6.2
    # Host and container ports must be equal, because the cluster advertises its ports to clients.
    ports:
      - 127.0.0.1:8091:8091
      - 127.0.0.1:8093:8093
      - 127.0.0.1:11210:11210
    configs:
      - source: setup
        target: /setup.sh
    # The health check runs the remaining setup steps, so `up --wait` returns when the tests can start.
    healthcheck:
      test: [CMD, bash, /setup.sh]
      interval: 5s
      timeout: 60s
      retries: 40

configs:
  setup:
    content: |
      set -e
      credentials="--cluster 127.0.0.1 --username trueup --password password"
      couchbase-cli server-list $$credentials ||
        couchbase-cli cluster-init --cluster 127.0.0.1 --cluster-username trueup --cluster-password password \
          --services data,index,query --cluster-ramsize 512 --cluster-index-ramsize 512 \
          --index-storage-setting default
      couchbase-cli bucket-list $$credentials | grep -qx shop ||
        couchbase-cli bucket-create $$credentials --bucket shop --bucket-type couchbase --bucket-ramsize 256 \
          --bucket-replica 0 --wait
      curl --silent --fail --user trueup:password http://127.0.0.1:8093/query/service \
        --data-urlencode 'statement=SELECT RAW COUNT(*) FROM shop'
