-- One cycle of an application that keeps its own key table: two durable, prepared statements.
\set key random(1, 9223372036854775806)
INSERT INTO own_keys (id, due_at, state, namespace, tenant, operation, key, details)
VALUES (md5(:key::text)::uuid, now() + interval '30 s', 1, 'default', '', 'bench', md5(:key::text), repeat('d', 90)::bytea)
ON CONFLICT DO NOTHING;
UPDATE own_keys SET state = 4, due_at = now() + interval '1 h', response = repeat('r', 256)::bytea
WHERE id = md5(:key::text)::uuid AND state = 1;
