
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

CREATE FUNCTION onceward_load(ids uuid[], small_bytes bigint, budget_bytes bigint) RETURNS TABLE(id uuid, version bigint, due_at bigint, state smallint, details bytea, response bytea)
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET lock_timeout TO '3s'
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

CREATE FUNCTION onceward_write(deadline bigint, new_ids uuid[], new_versions bigint[], new_due_ats bigint[], new_states smallint[], new_details bytea[], new_responses bytea[], namespaces text[], tenants text[], operations text[], keys text[], ids uuid[], versions bigint[], due_ats bigint[], states smallint[], all_details bytea[], responses bytea[], expected_versions bigint[]) RETURNS uuid[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_nestloop TO 'off'
    SET enable_mergejoin TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET lock_timeout TO '3s'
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

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE onceward_keys (
    id uuid NOT NULL,
    version bigint NOT NULL,
    due_at bigint NOT NULL,
    state smallint NOT NULL,
    namespace text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    operation text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    details bytea NOT NULL,
    response bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.05');
ALTER TABLE ONLY onceward_keys ALTER COLUMN response SET STORAGE EXTERNAL;

CREATE TABLE onceward_migrations (
    version bigint NOT NULL,
    description text NOT NULL,
    installed_on timestamp with time zone DEFAULT now() NOT NULL,
    success boolean NOT NULL,
    checksum bytea NOT NULL,
    execution_time bigint NOT NULL
);

INSERT INTO onceward_keys VALUES ('d9b88004-9d6f-a825-a7f6-69c25737a8f5', 1798868445814704, 1798868445914704, 1, 'shop', '', 'charge', 'lapsed', '\x1230000000000000400080000000000000010000000000004000800000000000000200000000000040008000000000000003180320cad5d695fb81990328a08d0630013807420f0a046369747912075ac3bc72696368420d0a056f726465721204313034324880c0ddeec10252067374657000ff609ba5d395fb81990368b0bfd795fb819903', '\x');
INSERT INTO onceward_keys VALUES ('aea91f25-f154-b372-d528-e1f3320c7110', 1798868445843798, 1798868445843798, 2, 'shop', '', 'charge', 'in-doubt', '\x121000000000000040008000000000000001180120e4add895fb819903288087a70e4880c0ddeec1025a127468652062616e6b2074696d6564206f757460e4add895fb81990368d6a2d995fb819903', '\x');
INSERT INTO onceward_keys VALUES ('5c40e61e-4fc1-c974-79ab-5a94b8e7b95a', 1798868445717235, 13569465600000000, 1, 'shop', '', 'charge', 'running', '\x0a104a6e9224dea78ae0215d78022a2c10b8121000000000000040008000000000000001180120f3c5d195fb8199032880c8ceb40d4880c08e87cd1160f3c5d195fb81990368f3c5d195fb819903', '\x');
INSERT INTO onceward_keys VALUES ('1c65edd5-4647-456b-3b6a-4d896194c8b3', 1798868445848087, 13569465600000000, 3, 'shop', '', 'charge', 'released', '\x0a104a6e9224dea78ae0215d78022a2c10b812100000000000004000800000000000000118012085b6d995fb819903288087a70e4880c0ddeec1025a117468652062616e6b2077617320627573796085b6d995fb8199036897c4d995fb819903', '\x');
INSERT INTO onceward_keys VALUES ('013cf5c7-d0a7-3b5f-1983-bdf5d75b063c', 1798868445862435, 13569465600000000, 4, 'shop', 'Ærø 商店', 'réserver', 'clé-🔑 ', '\x0a1056611589157953cbe9503ebd18105386121000000000000040008000000000000001180120c780da95fb819903288087a70e4880c0ddeec10260c780da95fb81990368a3b4da95fb819903', '\x08c90112110a0a5365742d436f6f6b69651203623d3212110a0a5365742d436f6f6b69651203613d311a8002000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f202122232425262728292a2b2c2d2e2f303132333435363738393a3b3c3d3e3f404142434445464748494a4b4c4d4e4f505152535455565758595a5b5c5d5e5f606162636465666768696a6b6c6d6e6f707172737475767778797a7b7c7d7e7f808182838485868788898a8b8c8d8e8f909192939495969798999a9b9c9d9e9fa0a1a2a3a4a5a6a7a8a9aaabacadaeafb0b1b2b3b4b5b6b7b8b9babbbcbdbebfc0c1c2c3c4c5c6c7c8c9cacbcccdcecfd0d1d2d3d4d5d6d7d8d9dadbdcdddedfe0e1e2e3e4e5e6e7e8e9eaebecedeeeff0f1f2f3f4f5f6f7f8f9fafbfcfdfeff');
INSERT INTO onceward_keys VALUES ('693b56f5-9901-7635-3e8d-a7ee6c64436f', 1798868445872121, 13569465600000000, 5, 'shop', '', 'charge', 'failed', '\x0a10f0885352e0bf9c21e64134b109cc4d9a121000000000000040008000000000000001180120e5eada95fb819903288087a70e4880c0ddeec1025a0d63617264206465636c696e656460e5eada95fb81990368f9ffda95fb819903', '\x0892032001');

INSERT INTO onceward_migrations VALUES (1, 'keys', '2027-01-02 05:40:45.530729+00', true, '\x3192aa0daeb88756867fc6b61907177d9cd5f434a310696b8fdb0edcc8352d1f652564689552794239a3596be244b89d', 39225184);

ALTER TABLE ONLY onceward_keys
    ADD CONSTRAINT onceward_keys_pkey PRIMARY KEY (id);

ALTER TABLE ONLY onceward_migrations
    ADD CONSTRAINT onceward_migrations_pkey PRIMARY KEY (version);

CREATE INDEX onceward_keys_expiry ON onceward_keys USING btree (due_at) WHERE (state > 2);

CREATE INDEX onceward_keys_unfinished ON onceward_keys USING btree (due_at) WHERE (state <= 2);

