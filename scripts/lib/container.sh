# shellcheck shell=bash
# Runs a server in Docker, on a machine that has no conda client.

has_docker() { has_command docker && docker info >/dev/null 2>&1; }

get_container_id() { cat "$RUN/$1/container"; }

# container_run NAME INNER_PORT DOCKER_RUN_ARG...
container_run() {
    docker run --detach --cidfile "$RUN/$1/container" \
        --publish "127.0.0.1:$(get_server_port "$1"):$2" "${@:3}" >/dev/null
}

container_start() { call_kind run_container "$1"; }

container_is_alive() { [[ $(docker inspect --format '{{.State.Running}}' "$(get_container_id "$1")") == true ]]; }

container_stop() {
    [[ ! -s $RUN/$1/container ]] || docker rm --force --volumes "$(get_container_id "$1")" >/dev/null
}

container_kill() { docker kill "$(get_container_id "$1")" >/dev/null; }

container_restart() { docker restart "$(get_container_id "$1")" >/dev/null; }

container_print_log() { docker logs "$(get_container_id "$1")" 2>&1; }
