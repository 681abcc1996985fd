-- For wrk: POST the lines of a file round-robin, and print the statistics as JSON.
local requests, index = {}, 0

function init(arguments)
  for line in io.lines(arguments[1]) do
    local path = line:find('^{"events"') and "/events" or nil
    table.insert(requests, wrk.format("POST", path, { ["Content-Type"] = "application/json" }, line))
  end
end

function request()
  index = index % #requests + 1
  return requests[index]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "seconds": %f, "p50": %f, "p90": %f, "refused": %d, "lost": %d}',
    summary.requests, summary.duration / 1e6, latency:percentile(50) / 1e3,
    latency:percentile(90) / 1e3, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout))
end
