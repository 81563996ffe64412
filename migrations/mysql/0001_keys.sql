-- MySQL can't roll back a change of schema, so every statement here must be safe to run again.

-- Times are microseconds since 1970. Names are binary, because text ignores trailing spaces.
CREATE TABLE IF NOT EXISTS onceward_keys (
  id             BINARY(16) NOT NULL PRIMARY KEY, -- the hash of the four names
  version        BIGINT NOT NULL,
  due_at         BIGINT NOT NULL,  -- in doubt from then if unfinished; else expired from then
  state          TINYINT NOT NULL, -- 1 running, 2 in doubt, 3 released, 4 completed, 5 failed
  response_bytes INT NOT NULL,     -- LENGTH(response) would read all of it
  namespace      VARBINARY(63) NOT NULL,
  tenant         VARBINARY(255) NOT NULL,
  operation      VARBINARY(255) NOT NULL,
  `key`          VARBINARY(255) NOT NULL,
  details        MEDIUMBLOB NOT NULL,
  response       MEDIUMBLOB NOT NULL,
  INDEX by_state (state, due_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- Without a binary log, InnoDB shows a commit to readers before it is on disk. A reader then
-- changes this row, because that commit takes all earlier ones to disk with it.
CREATE TABLE IF NOT EXISTS onceward_flushes (
  id      TINYINT NOT NULL PRIMARY KEY,
  flushes BIGINT NOT NULL
) ENGINE = InnoDB;

INSERT IGNORE INTO onceward_flushes VALUES (1, 0);
