-- Sends the raw requests in the files that are named, in turn, and prints the outcome as JSON.
-- wrk cannot say which request an answer is to, so each must have the OOD score of one of them.
local requests, scores, threads, sent = {}, {}, {}, 0
wrong = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(paths)
  for index, path in ipairs(paths) do
    local file = assert(io.open(path, "rb"))
    scores[index] = tonumber(file:read("*l"))
    requests[index] = file:read("*a")
    file:close()
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function response(status, _, body)
  if status >= 400 then return end
  local score = tonumber(body:match('"ood_score": ?([^,]+)')) or -1
  for _, expected in ipairs(scores) do
    if math.abs(score - expected) <= 1e-3 * expected then return end
  end
  wrong = wrong + 1
end

function done(summary, latency)
  local errors, wrong = summary.errors, threads[1]:get("wrong")
  print(string.format(
    '{"rate": %f, "p50": %f, "p99": %f, "failed": %d, "wrong": %d}',
    (summary.requests - errors.status - wrong) / summary.duration * 1e6,
    latency:percentile(50) / 1000,
    latency:percentile(99) / 1000,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout,
    wrong
  ))
end
