-- What onceward_write does, for one row. Setting up its arrays and joins would add a tenth to the
-- time of a call that has no company. Returns whether the row was as expected.
CREATE FUNCTION onceward_write_one(
  deadline bigint, new_id uuid, new_version bigint, new_due_at bigint, new_state smallint,
  new_details bytea, new_response bytea,
  new_namespace text, new_tenant text, new_operation text, new_key text,
  expected_version bigint
) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET lock_timeout = '3s'
AS $$
BEGIN
  IF current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
    PERFORM set_config('synchronous_commit', 'on', true);
  END IF;

  IF expected_version IS NULL THEN
    INSERT INTO onceward_keys
      (id, version, due_at, state, details, response, namespace, tenant, operation, key)
    VALUES (new_id, new_version, new_due_at, new_state, new_details, new_response,
      new_namespace, new_tenant, new_operation, new_key)
    ON CONFLICT (id) DO NOTHING;
  ELSE
    UPDATE onceward_keys
    SET version = new_version, due_at = new_due_at, state = new_state,
      details = new_details, response = new_response
    WHERE id = new_id AND version = expected_version;
  END IF;

  IF date_part('epoch', clock_timestamp()) * 1000000 > deadline THEN
    RAISE 'the write missed its deadline' USING ERRCODE = 'query_canceled';
  END IF;
  RETURN FOUND;
END
$$;
