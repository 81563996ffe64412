# shellcheck shell=bash disable=SC2034
# MySQL, MariaDB, Redis and Valkey for the benchmarks. lib.sh says what each function does.
source .ci/engines.sh

mysql_start() {
  stop_engines
  start_mysql --innodb-buffer-pool-size=2G --innodb-redo-log-capacity=2G
  mysql_url=$ONCEWARD_TEST_MYSQL_URL
}

mariadb_start() {
  stop_engines
  start_mariadb --innodb-buffer-pool-size=2G --innodb-log-file-size=2G
  mysql_url=$ONCEWARD_TEST_MARIADB_URL
}

# port_of URL
port_of() {
  [[ $1 =~ :([0-9]+) ]] && echo "${BASH_REMATCH[1]}"
}

mysql_sql() {
  mariadb --no-defaults -N -h 127.0.0.1 -P "$(port_of "$mysql_url")" -u root -e "$1"
}

mysql_empty() {
  stop_servers
  need_apt mariadb-client-core sysbench
  database_url=${mysql_url/\/mysql\?//bench?}
  mysql_sql 'DROP DATABASE IF EXISTS bench; CREATE DATABASE bench'
  "$ONCEWARD_BIN" migrate --database-url "$database_url" >/dev/null
  mysql_sql 'CREATE TABLE bench.own_keys LIKE bench.onceward_keys'
}

mysql_direct() {
  sysbench benches/baseline.lua --db-driver=mysql --mysql-host=127.0.0.1 --mysql-port="$(port_of "$mysql_url")" \
    --mysql-user=root --mysql-db=bench --threads="$1" --time="$RUN_SECONDS" run |
    awk '/total time:/ { seconds = $3 + 0 } /total number of events:/ { print $5 / seconds }'
}

mysql_bytes() {
  mysql_sql 'ANALYZE TABLE bench.onceward_keys' >/dev/null
  mysql_sql "SELECT (data_length + index_length) / (SELECT COUNT(*) FROM bench.onceward_keys)
    FROM information_schema.tables WHERE table_schema = 'bench' AND table_name = 'onceward_keys'"
}

mariadb_empty() { mysql_empty; }
mariadb_direct() { mysql_direct "$1"; }
mariadb_bytes() { mysql_bytes; }

redis_start() {
  stop_engines
  start_redis --loglevel warning
}

valkey_start() {
  stop_engines
  need_apt redis-tools
  start_valkey --loglevel warning
}

redis_command() {
  redis-cli -u "$ONCEWARD_TEST_REDIS_URL" "$@"
}

redis_empty() {
  stop_servers
  database_url=$ONCEWARD_TEST_REDIS_URL
  redis_command flushall >/dev/null
}

# A cycle is two plain SETs, and each client has its own connection. This tool runs to a count.
redis_direct() {
  redis-benchmark -h 127.0.0.1 -p "$(port_of "$database_url")" -c "$1" -n "$((RUN_SECONDS * 40000))" \
    -t set -d 256 -r 2000000000 --csv | awk -F'"' '/^"SET/ { print $4 / 2 }'
}

redis_bytes() {
  redis_command info memory | awk -F: -v keys="$(redis_command zcard onceward:all)" '/^used_memory:/ { print $2 / keys }'
}

valkey_empty() { redis_empty; }
valkey_direct() { redis_direct "$1"; }
valkey_bytes() { redis_bytes; }
