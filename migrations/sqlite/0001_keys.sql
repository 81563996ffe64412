-- Times are microseconds since 1970. Rows are appended in rowid order, so only the small index on
-- `id` takes random writes.
CREATE TABLE onceward_keys (
  id        BLOB NOT NULL UNIQUE, -- the hash of the four names
  version   INTEGER NOT NULL,
  due_at    INTEGER NOT NULL,     -- in doubt from then if unfinished; else expired from then
  state     INTEGER NOT NULL,     -- 1 running, 2 in doubt, 3 released, 4 completed, 5 failed
  namespace TEXT NOT NULL,
  tenant    TEXT NOT NULL,
  operation TEXT NOT NULL,
  key       TEXT NOT NULL,
  details   BLOB NOT NULL,
  response  BLOB NOT NULL
) STRICT;

-- Each row is in exactly one of these.
CREATE INDEX onceward_keys_unfinished ON onceward_keys (due_at) WHERE state <= 2;
CREATE INDEX onceward_keys_expiry ON onceward_keys (due_at) WHERE state > 2;
