#!lua flags=no-cluster,allow-oom
-- Returns an index's next ids, each with its row's value less the response; empty if it expired.
-- KEYS: the index. ARGV: the prefix of a row's key, where to start, and how many to take.
local rows = {}
for place, id in ipairs(redis.call('ZRANGEBYLEX', KEYS[1], ARGV[2], '+', 'LIMIT', 0, ARGV[3])) do
  local key = ARGV[1] .. id
  local value = redis.call('GETRANGE', key, '8', '11')
  if value ~= '' then
    value = redis.call('GETRANGE', key, 0, -1 - struct.unpack('>I4', value))
  end
  rows[place] = { id, value }
end
return rows
