# shellcheck shell=bash
# A Kubernetes control plane with no nodes: etcd, the API server and the controllers of Jobs.
# Its variable holds the path of a kubeconfig.

register_servers kubernetes TRUEUP_TEST_KUBECONFIG kubernetes

KUBERNETES_VERSION=1.34.3
KUBERNETES_BIN=$CACHE/kubernetes-$KUBERNETES_VERSION/bin

kubernetes_install() {
    install_once "kubernetes-$KUBERNETES_VERSION" conda_install "kubernetes-server=$KUBERNETES_VERSION" \
        "kubernetes-client=$KUBERNETES_VERSION" etcd openssl
}

# One self-signed certificate serves as the authority, the server and the administrator.
kubernetes_prepare() {
    run_as_server "$1" "$KUBERNETES_BIN/openssl" req -x509 -newkey rsa:2048 -noenc -days 2 \
        -subj /O=system:masters/CN=admin -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem
    cat >"$(kubernetes_get_url "$1")" <<CONFIG
apiVersion: v1
kind: Config
current-context: test
contexts:
  - {name: test, context: {cluster: test, user: admin}}
clusters:
  - {name: test, cluster: {server: "https://127.0.0.1:$(get_server_port "$1")", certificate-authority: work/cert.pem}}
users:
  - {name: admin, user: {client-certificate: work/cert.pem, client-key: work/key.pem}}
CONFIG
    chmod 644 "$(kubernetes_get_url "$1")"
}

# Runs in a shell of its own, which ends as soon as any of the three does. etcd listens on socket
# files, whose names must look like HOST:PORT.
run_control_plane() {
    etcd --data-dir etcd --listen-client-urls unix://etcd:1 --advertise-client-urls unix://etcd:1 \
        --listen-peer-urls unix://etcd:2 --initial-advertise-peer-urls unix://etcd:2 \
        --initial-cluster default=unix://etcd:2 &
    kube-apiserver --etcd-servers unix://etcd:1 --bind-address 127.0.0.1 --secure-port "$1" \
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none --authorization-mode RBAC \
        --tls-cert-file cert.pem --tls-private-key-file key.pem --client-ca-file cert.pem \
        --service-account-key-file key.pem --service-account-signing-key-file key.pem \
        --service-account-issuer https://127.0.0.1 &
    until kubectl --kubeconfig "$2" get --raw /readyz; do
        (($(jobs -pr | wc -l) == 2)) || exit
        sleep 1
    done
    kube-controller-manager --kubeconfig "$2" --secure-port 0 --leader-elect=false \
        --controllers cronjob,job,serviceaccount,namespace,garbagecollector &
    wait -n
}

kubernetes_spawn() {
    process_spawn "$1" TERM env "PATH=$KUBERNETES_BIN:$PATH" \
        bash -c "$(declare -f run_control_plane); run_control_plane \"\$@\"" kubernetes \
        "$(get_server_port "$1")" "$(kubernetes_get_url "$1")"
}

kubernetes_run_container() { die "starting $1 needs micromamba, mamba or conda on PATH"; }

# A controller makes this account, so it shows that all three programs work.
kubernetes_is_ready() {
    "$KUBERNETES_BIN/kubectl" --kubeconfig "$(kubernetes_get_url "$1")" --request-timeout 5s \
        get --raw /api/v1/namespaces/default/serviceaccounts/default
}

kubernetes_get_url() { echo "$RUN/$1/kubeconfig"; }
