#!lua flags=no-cluster,allow-oom
-- Returns each row's value: empty if there is none, and its version alone if it doesn't fit.
-- KEYS: the rows. ARGV: the size of a small response, and the budget for larger ones.
-- It isn't flagged `no-writes`, so that a replica refuses it.
local small, budget = tonumber(ARGV[1]), tonumber(ARGV[2])
local values = {}
for place, key in ipairs(KEYS) do
  local value = redis.call('GETRANGE', key, '0', '11')
  if value ~= '' then
    local version, response_bytes = struct.unpack('>c8I4', value)
    if response_bytes > small then
      budget = budget - response_bytes
    end
    value = (response_bytes <= small or budget >= 0) and redis.call('GET', key) or version
  end
  values[place] = value
end
return values
