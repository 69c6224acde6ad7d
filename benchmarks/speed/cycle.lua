-- Sends the raw requests in the files that are named, in turn, and prints the outcome as JSON.
local requests, sent = {}, 0

function init(paths)
  for index, path in ipairs(paths) do
    local file = assert(io.open(path, "rb"))
    requests[index] = file:read("*a")
    file:close()
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"rate": %f, "p50": %f, "p99": %f, "failed": %d}',
    (summary.requests - errors.status) / summary.duration * 1e6,
    latency:percentile(50) / 1000,
    latency:percentile(99) / 1000,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout
  ))
end
