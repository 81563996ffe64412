DO $$
BEGIN
  IF current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII') THEN
    RAISE 'keys may hold any Unicode text; create the database with ENCODING ''UTF8''';
  END IF;
END
$$;

-- Times are microseconds since 1970. Fixed-width columns come first, to save padding.
CREATE TABLE onceward_keys (
  id        uuid PRIMARY KEY,  -- the hash of the four names
  version   bigint NOT NULL,
  due_at    bigint NOT NULL,   -- in doubt from then if unfinished; else expired from then
  state     smallint NOT NULL, -- 1 running, 2 in doubt, 3 released, 4 completed, 5 failed
  namespace text COLLATE "C" NOT NULL,
  tenant    text COLLATE "C" NOT NULL,
  operation text COLLATE "C" NOT NULL,
  key       text COLLATE "C" NOT NULL,
  details   bytea NOT NULL,
  response  bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.05);

-- Compressing a large response would hold up every call in its batch.
ALTER TABLE onceward_keys ALTER response SET STORAGE EXTERNAL;

-- Each row is in exactly one of these.
CREATE INDEX onceward_keys_unfinished ON onceward_keys (due_at) WHERE state <= 2;
CREATE INDEX onceward_keys_expiry ON onceward_keys (due_at) WHERE state > 2;

-- The hot statements are functions for three reasons. A batch takes one round trip. Their settings
-- hold behind a transaction pooler. And those settings leave the planner one plan, by primary key
-- and in its order, where a plan cached on an empty table would scan the table as it grows.

-- Returns the ids that were not written, because their row was not as expected.
CREATE FUNCTION onceward_write(
  deadline bigint,
  new_ids uuid[], new_versions bigint[], new_due_ats bigint[], new_states smallint[],
  new_details bytea[], new_responses bytea[],
  namespaces text[], tenants text[], operations text[], keys text[],
  ids uuid[], versions bigint[], due_ats bigint[], states smallint[],
  all_details bytea[], responses bytea[],
  expected_versions bigint[]
) RETURNS uuid[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_nestloop = off
SET enable_mergejoin = off SET plan_cache_mode = force_generic_plan SET jit = off
SET lock_timeout = '3s'
AS $$
DECLARE
  inserted uuid[] := '{}';
  updated uuid[] := '{}';
BEGIN
  IF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
    PERFORM set_config('synchronous_commit', 'on', true);
  END IF;

  -- Inserts before updates, each sorted by id: two batches then can't wait for each other.
  IF cardinality(new_ids) > 0 THEN
    WITH written AS (
      INSERT INTO onceward_keys
        (id, version, due_at, state, details, response, namespace, tenant, operation, key)
      SELECT unnest(new_ids), unnest(new_versions), unnest(new_due_ats), unnest(new_states),
        unnest(new_details), unnest(new_responses),
        unnest(namespaces), unnest(tenants), unnest(operations), unnest(keys)
      ON CONFLICT (id) DO NOTHING
      RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO inserted FROM written;
  END IF;

  IF cardinality(ids) > 0 THEN
    WITH written AS (
      UPDATE onceward_keys k
      SET version = w.version, due_at = w.due_at, state = w.state,
        details = w.details, response = w.response
      FROM (
        SELECT unnest(ids) AS id, unnest(versions) AS version, unnest(due_ats) AS due_at,
          unnest(states) AS state, unnest(all_details) AS details, unnest(responses) AS response,
          unnest(expected_versions) AS expected
      ) w
      WHERE k.id = ANY (ids) AND k.id = w.id AND k.version = w.expected
      RETURNING k.id
    )
    SELECT coalesce(array_agg(id), '{}') INTO updated FROM written;
  END IF;

  -- The database checks this, because a statement can arrive long after its sender gave up.
  IF extract(epoch FROM clock_timestamp()) * 1000000 > deadline THEN
    RAISE 'the write missed its deadline' USING ERRCODE = 'query_canceled';
  END IF;

  IF cardinality(inserted) = cardinality(new_ids) AND cardinality(updated) = cardinality(ids) THEN
    RETURN '{}';
  END IF;
  RETURN ARRAY(SELECT unnest(new_ids || ids) EXCEPT SELECT unnest(inserted || updated));
END
$$;

-- Leaves out the details and response of large rows that don't fit in the budget.
CREATE FUNCTION onceward_load(ids uuid[], small_bytes bigint, budget_bytes bigint)
RETURNS TABLE (id uuid, version bigint, due_at bigint, state smallint, details bytea, response bytea)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '3s'
AS $$
BEGIN
  IF pg_is_in_recovery() THEN
    RAISE 'this server is a standby' USING ERRCODE = 'read_only_sql_transaction';
  END IF;
  RETURN QUERY
  SELECT r.id, r.version, r.due_at, r.state,
    CASE WHEN r.fits THEN r.details END, CASE WHEN r.fits THEN r.response END
  FROM (
    SELECT s.*, s.bytes <= small_bytes OR budget_bytes >=
      sum(s.bytes) FILTER (WHERE s.bytes > small_bytes) OVER (ROWS UNBOUNDED PRECEDING) AS fits
    FROM (
      SELECT k.id, k.version, k.due_at, k.state, k.details, k.response,
        octet_length(k.response) AS bytes
      FROM onceward_keys k WHERE k.id = ANY (ids)
    ) s
  ) r;
END
$$;
