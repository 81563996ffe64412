-- Where the database has Citus, the keys are spread over its workers by their hash.
DO $$
BEGIN
  IF EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN
    -- Citus needs the ids to pick the shards, so it can't use a plan made without them.
    ALTER FUNCTION onceward_write SET plan_cache_mode = force_custom_plan;
    ALTER FUNCTION onceward_load SET plan_cache_mode = force_custom_plan;
    PERFORM create_distributed_table('onceward_keys', 'id', colocate_with => 'none');
  END IF;
END
$$;
