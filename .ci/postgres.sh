# shellcheck shell=bash
# A throwaway PostgreSQL on loopback, with durable commits. Source this after lib.sh.

# free_port: prints a port that nothing listens on, below the range that the kernel hands out.
free_port() {
  local port
  while port=$((10000 + RANDOM % 20000)) && (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do :; done
  echo "$port"
}

# PostgreSQL refuses to run as root.
as_postgres() {
  if ((EUID == 0)); then (cd / && runuser -u postgres -- "$@"); else "$@"; fi
}

# start_postgres [SETTING=VALUE...]: exports ONCEWARD_TEST_POSTGRES_URL and ONCEWARD_TEST_POSTGRES_BIN.
start_postgres() {
  need_apt postgresql
  local port programs=(/usr/lib/postgresql/*/bin)
  port=$(free_port)
  export ONCEWARD_TEST_POSTGRES_BIN=${programs[-1]}
  export ONCEWARD_TEST_POSTGRES_URL=postgres://postgres@127.0.0.1:$port/postgres
  postgres_data=$(as_postgres mktemp -d -p /tmp)
  as_postgres "$ONCEWARD_TEST_POSTGRES_BIN/initdb" -D "$postgres_data" -U postgres -A trust -E UTF8 --no-sync >/dev/null
  printf '%s\n' "port=$port" "listen_addresses='127.0.0.1'" "unix_socket_directories=''" max_connections=400 "$@" \
    >>"$postgres_data/postgresql.conf"
  as_postgres "$ONCEWARD_TEST_POSTGRES_BIN/pg_ctl" -D "$postgres_data" -l "$postgres_data/log" -w -s start
}

stop_postgres() {
  if [[ -n ${postgres_data:-} ]]; then
    as_postgres "$ONCEWARD_TEST_POSTGRES_BIN/pg_ctl" -D "$postgres_data" -m immediate -w -s stop
    rm -rf "$postgres_data"
    postgres_data=
  fi
}
