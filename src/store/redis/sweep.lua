#!lua flags=no-cluster,allow-oom
-- Redis deletes expired rows itself. This takes them out of the indexes, and returns their number.
-- KEYS: the index of all ids, and that of expiries. ARGV: the prefix of a row's key, and a limit.
local all, expiring, limit = KEYS[1], KEYS[2], tonumber(ARGV[2])
local time = redis.call('TIME')
-- A whole second ago, because a script sees rows as they were when it began.
local past = string.format('%d000', time[1] - 1)

local swept, seen = 0, 0
while swept < limit and seen < 10 * limit do
  local entry = redis.call('ZRANGEBYSCORE', expiring, '-inf', past, 'WITHSCORES', 'LIMIT', 0, 1)
  local ids, expires = entry[1], entry[2]
  if not ids then
    break
  end
  redis.call('ZREM', expiring, ids)
  for start = 1, #ids, 32 do
    if swept == limit then
      redis.call('ZADD', expiring, 'NX', expires, string.sub(ids, start))
      break
    end
    -- A row that is still there was written again, and gets another entry when it finishes.
    local id = string.sub(ids, start, start + 31)
    if redis.call('EXISTS', ARGV[1] .. id) == 0 then
      swept = swept + redis.call('ZREM', all, id)
    end
    seen = seen + 1
  end
end
return swept
