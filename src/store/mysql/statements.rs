//! Statements as text, because MySQL has no arrays to bind, and can't send prepared statements
//! together. Only numbers and [`Hex`] go into them, so no value can be read as SQL.

use std::fmt::{self, Display, Write as _};

use uuid::Uuid;

use super::session::{NOW, require, require_writable};
use crate::{
    domain::{KeyHash, Time},
    store::{SMALL_RESPONSE_BYTES, Scan, Write, row, sql},
};

/// With one more row of the largest size, a packet stays under [`MIN_PACKET_BYTES`].
const FULL_PACKET_BYTES: usize = 1 << 20;
pub const MIN_PACKET_BYTES: u64 = 4 << 20;

/// A binary literal.
struct Hex<'a>(&'a [u8]);

impl Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = vec![0; 2 * self.0.len()];
        hex::encode_to_slice(self.0, &mut digits).map_err(|_| fmt::Error)?;
        write!(f, "x'{}'", str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

/// Never empty, which would be a syntax error.
fn id_list(ids: impl Iterator<Item = KeyHash>) -> String {
    let list: Vec<_> = ids.map(|id| Hex(&id.0).to_string()).collect();
    if list.is_empty() {
        return "NULL".to_owned();
    }
    list.join(",")
}

/// Returns only once all that `query` saw is on disk. The migration says why.
fn durable_read(query: &str) -> String {
    let writable = require_writable();
    format!(
        "{query}; {writable};
        UPDATE onceward_flushes SET flushes = flushes + 1 WHERE id = 1 AND NOT @@log_bin"
    )
}

pub fn load(keys: &[KeyHash], budget_bytes: usize) -> String {
    let ids = id_list(keys.iter().copied());
    durable_read(&format!(
        "SELECT s.id, s.version, s.due_at, s.state, k.details, k.response
        FROM (
            SELECT id, version, due_at, state, response_bytes <= {SMALL_RESPONSE_BYTES}
                OR SUM(IF(response_bytes > {SMALL_RESPONSE_BYTES}, response_bytes, 0))
                    OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) <= {budget_bytes} AS fits
            FROM onceward_keys FORCE INDEX (PRIMARY) WHERE id IN ({ids})
        ) s LEFT JOIN onceward_keys k FORCE INDEX (PRIMARY) ON k.id = IF(s.fits, s.id, NULL)"
    ))
}

/// Begins a write, and gives the id and version of each row that exists. The short timeout frees
/// the locks of a replica that goes silent before it commits.
pub fn lock(writes: &[Write<'_>]) -> String {
    let ids = id_list(writes.iter().map(|write| write.key.hash));
    format!(
        "SET SESSION wait_timeout = 4; BEGIN;
        SELECT id, version FROM onceward_keys FORCE INDEX (PRIMARY) WHERE id IN ({ids}) FOR UPDATE"
    )
}

/// The packets that write these rows and commit. Updated rows are locked, so the upsert revives
/// none. New rows can't be locked, so their insert fails if another came first.
pub fn commit(writes: &[&Write<'_>], deadline: Time) -> Vec<String> {
    const INSERT: &str = "INSERT INTO onceward_keys (id, version, due_at, state, response_bytes,
        namespace, tenant, operation, `key`, details, response) VALUES ";
    const OR_UPDATE: &str = " ON DUPLICATE KEY UPDATE version = VALUES(version),
        due_at = VALUES(due_at), state = VALUES(state), response_bytes = VALUES(response_bytes),
        details = VALUES(details), response = VALUES(response)";
    let (mut packets, mut packet) = (Vec::new(), String::new());
    for (is_new, ending) in [(true, ""), (false, OR_UPDATE)] {
        let rows = (writes.iter()).filter(|write| write.expected_version.is_none() == is_new);
        let mut rows = rows.peekable();
        while let Some(first) = rows.next() {
            packet.push_str(INSERT);
            push_row(&mut packet, first);
            while let Some(next) = rows.next_if(|_| packet.len() < FULL_PACKET_BYTES) {
                packet.push(',');
                push_row(&mut packet, next);
            }
            packet.push_str(ending);
            if packet.len() < FULL_PACKET_BYTES {
                packet.push(';');
            } else {
                packets.push(std::mem::take(&mut packet));
            }
        }
    }
    // In the commit's own packet, which can arrive long after its sender gave up.
    let in_time = format!("{NOW} <= {}", deadline.0);
    packet.push_str(&require(&in_time, "the write missed its deadline"));
    packet.push_str("; COMMIT; SET SESSION wait_timeout = 2147483");
    packets.push(packet);
    packets
}

fn push_row(packet: &mut String, Write { key, record, .. }: &Write<'_>) {
    let written = write!(
        packet,
        "({},{},{},{},{},{},{},{},{},{},{})",
        Hex(&key.hash.0),
        record.version,
        record.due_at.0,
        row::state_code(record.state),
        record.response.len(),
        Hex(key.namespace.as_bytes()),
        Hex(key.tenant.as_bytes()),
        Hex(key.operation.as_bytes()),
        Hex(key.key.as_bytes()),
        Hex(&row::encode_details(record)),
        Hex(&record.response),
    );
    written.expect("a string takes any text");
}

/// The last id of the stride that starts at `first`, unless the table ends first.
pub fn stride_end(first: Uuid) -> String {
    format!(
        "SELECT id FROM onceward_keys FORCE INDEX (PRIMARY) WHERE id >= {}
        ORDER BY id LIMIT 1 OFFSET {}",
        Hex(first.as_bytes()),
        sql::SCAN_STRIDE,
    )
}

pub fn scan(scan: &Scan, plan: &sql::ScanPlan, last: Uuid) -> String {
    let (index, states) = match plan.state {
        _ if !plan.by_stride => ("by_state", "state <= 2".to_owned()),
        Some(state) => ("PRIMARY", format!("state = {state}")),
        None => ("PRIMARY", "TRUE".to_owned()),
    };
    let names = [
        ("namespace", Some(&scan.namespace)),
        ("tenant", scan.tenant.as_ref()),
        ("operation", scan.operation.as_ref()),
    ];
    let names = names.into_iter().filter_map(|(column, name)| {
        name.map(|name| format!(" AND {column} = {}", Hex(name.as_bytes())))
    });
    let (names, limit) = (names.collect::<String>(), scan.limit);
    let (first, last) = (Hex(plan.first_id.as_bytes()), Hex(last.as_bytes()));
    durable_read(&format!(
        "SELECT id, version, due_at, state, details, CONVERT(tenant USING utf8mb4),
            CONVERT(operation USING utf8mb4), CONVERT(`key` USING utf8mb4)
        FROM onceward_keys FORCE INDEX ({index})
        WHERE id BETWEEN {first} AND {last} AND {states}{names} ORDER BY id LIMIT {limit}"
    ))
}

pub fn count_unfinished(Time(now): Time) -> String {
    format!(
        "SELECT CONVERT(namespace USING utf8mb4), COUNT(*), COUNT(IF(due_at <= {now}, 1, NULL)),
            MIN(due_at)
        FROM onceward_keys FORCE INDEX (by_state) WHERE state <= 2
        GROUP BY namespace ORDER BY namespace"
    )
}

pub fn expired(Time(before): Time, limit: usize) -> String {
    format!(
        "SELECT id FROM onceward_keys FORCE INDEX (by_state)
        WHERE state IN (3, 4, 5) AND due_at < {before} LIMIT {limit}"
    )
}

/// The second test spares a key that was acquired again meanwhile. Rows are locked in id order, as
/// writes lock them.
pub fn delete(ids: impl Iterator<Item = KeyHash>, Time(before): Time) -> String {
    let ids = id_list(ids);
    format!(
        "DELETE k FROM onceward_keys k FORCE INDEX (PRIMARY)
        WHERE id IN ({ids}) AND state > 2 AND due_at < {before}"
    )
}
