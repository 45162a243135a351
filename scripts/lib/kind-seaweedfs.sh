# shellcheck shell=bash
# SeaweedFS as an S3 server, with the bucket `reports`, the key `trueup` and the secret `trueup-secret`.

register_servers seaweedfs TRUEUP_TEST_S3 seaweedfs

SEAWEEDFS_VERSION=4.18
SEAWEEDFS_CONFIG='{"identities": [{"name": "tests", "actions": ["Admin", "Read", "Write", "List"],
    "credentials": [{"accessKey": "trueup", "secretKey": "trueup-secret"}]}]}'

seaweedfs_install() { install_once "seaweedfs-$SEAWEEDFS_VERSION" conda_install "seaweedfs=$SEAWEEDFS_VERSION"; }

# It is four servers in one process, and each has two ports.
seaweedfs_prepare() {
    local flag port
    echo "$SEAWEEDFS_CONFIG" >"$RUN/$1/work/s3.json"
    chmod 644 "$RUN/$1/work/s3.json"
    : >"$RUN/$1/flags"
    for flag in {master,volume,filer}.port{,.grpc} s3.port.grpc; do
        while port=$(find_free_port) && grep -q "=$port\$" "$RUN/$1/flags"; do :; done
        echo "-$flag=$port" >>"$RUN/$1/flags"
    done
}

seaweedfs_spawn() {
    local ports
    read -ra ports <<<"$(xargs <"$RUN/$1/flags")"
    process_spawn "$1" KILL "$CACHE/seaweedfs-$SEAWEEDFS_VERSION/bin/weed" server -dir=. -ip=127.0.0.1 \
        -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=128 -volume.max=32 -s3 \
        -s3.config=s3.json -s3.port="$(get_server_port "$1")" -s3.port.iceberg=0 "${ports[@]}"
}

seaweedfs_run_container() { die "seaweedfs needs micromamba, mamba or conda"; }

seaweedfs_put() {
    curl --silent --fail --noproxy 127.0.0.1 --max-time 20 --aws-sigv4 aws:amz:us-east-1:s3 \
        --user trueup:trueup-secret --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
        --request PUT "${@:3}" "$(seaweedfs_get_url "$1")/$2"
}

# It answers before it has a volume to write to.
seaweedfs_is_ready() {
    seaweedfs_put "$1" reports || true
    seaweedfs_put "$1" reports/ready --data-binary yes
}

seaweedfs_get_url() { echo "http://127.0.0.1:$(get_server_port "$1")"; }
