#!lua flags=no-cluster
-- Writes each row that is as expected, and returns the places of the others, from 0.
-- KEYS: the three indexes, then the rows.
-- ARGV: the deadline, then for each row its expected version, its value and when it expires.
-- An empty version expects no row, and an empty expiry marks the row as unfinished.
local all, unfinished, expiring = KEYS[1], KEYS[2], KEYS[3]
local call = redis.call

local time = call('TIME')
if time[1] * 1000000 + time[2] > tonumber(ARGV[1]) then
  return redis.error_reply('LATE the write missed its deadline')
end
-- Nothing undoes a script that fails half-way, as `unpack` would on a longer list.
if #KEYS > 3000 then
  return redis.error_reply('ERR too many rows in one write')
end

local missed, created, started, finished, by_expiry = {}, {}, {}, {}, {}

local function add(list, id)
  local length = #list
  list[length + 1], list[length + 2] = '0', id
end

for place = 0, #KEYS - 4 do
  local key = KEYS[place + 4]
  local expected, value, expires = ARGV[3 * place + 2], ARGV[3 * place + 3], ARGV[3 * place + 4]
  local written
  if expected == '' and expires == '' then
    written = call('SET', key, value, 'NX')
  elseif call('GETRANGE', key, '0', '7') == expected then
    written = expires == '' and call('SET', key, value) or call('SET', key, value, 'PXAT', expires)
  end

  if written then
    local id = string.sub(key, -32)
    if expected == '' then
      add(created, id)
    end
    if expires == '' then
      add(started, id)
    else
      finished[#finished + 1] = id
      by_expiry[expires] = by_expiry[expires] or {}
      table.insert(by_expiry[expires], id)
    end
  else
    missed[#missed + 1] = place
  end
end

if #created > 0 then
  call('ZADD', all, unpack(created))
end
if #started > 0 then
  call('ZADD', unfinished, unpack(started))
end
if #finished > 0 then
  call('ZREM', unfinished, unpack(finished))
end
for expires, ids in pairs(by_expiry) do
  call('ZADD', expiring, expires, table.concat(ids))
end
return missed
