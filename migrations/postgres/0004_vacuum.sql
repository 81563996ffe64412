-- Each key leaves two dead rows. At its usual pace autovacuum falls behind a busy service for good.
-- Giving the table's empty end back would lock out every call, for space that is soon needed again.
ALTER TABLE onceward_keys SET (
  autovacuum_vacuum_cost_delay = 0, vacuum_truncate = off,
  toast.autovacuum_vacuum_cost_delay = 0, toast.vacuum_truncate = off
);
