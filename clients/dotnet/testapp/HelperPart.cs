using System.Diagnostics;
using System.Text;
using System.Text.Json.Nodes;

namespace Onceward.TestApp;

/// <summary>The endpoints that drive the helper.</summary>
internal sealed class HelperPart(IIdempotencyService once)
{
    public async Task<object> RunAsync(JsonObject call)
    {
        var (key, payload) = ((string)call["key"]!, call["payload"]?.AsObject());
        var request = new IdempotentRequest((string)call["operation"]!, key, payload)
        {
            Tenant = (string?)call["tenant"] ?? "",
            Lease = Milliseconds(call["lease_ms"]),
            Retention = Milliseconds(call["retention_ms"]),
            Rerun = (bool?)call["rerun"] == true,
            IsRetryable = IsListed,
        };
        using var caller = new CancellationTokenSource();
        try
        {
            return Describe(await once.RunAsync(
                request with { Wait = Milliseconds(call["wait_ms"]) ?? request.Wait },
                async attempt => (await Step("work", attempt)).Value,
                (bool?)call["recover"] == true ? attempt => Step("recover", attempt) : null,
                caller.Token));
        }
        catch (Exception error)
        {
            return Describe(error);
        }

        Task<Recovery<JsonNode?>> Step(string phase, IAttempt attempt)
        {
            payload?.Clear();
            return StepAsync(key, phase, attempt, caller);
        }
    }

    public async Task<object> RunManyAsync(JsonObject call)
    {
        using var caller = new CancellationTokenSource();
        var outcomes = await once.RunManyAsync(
            call["keys"]!.AsArray().GetValues<string>(),
            key => new((string)call["operation"]!, key) { IsRetryable = IsListed },
            async (key, attempt) => (await StepAsync(key, "work", attempt, caller)).Value,
            (int)call["concurrency"]!,
            cancellationToken: caller.Token);
        return new { results = outcomes.Select(outcome => outcome.Result is { } result ? Describe(result) : Describe(outcome.Error!)) };
    }

    public async Task<object> BenchAsync(JsonObject call)
    {
        var (clock, limit) = (Stopwatch.StartNew(), TimeSpan.FromSeconds((double)call["seconds"]!));
        var result = Task.FromResult(new string('x', 254));
        var callers = await Task.WhenAll(Enumerable.Range(0, (int)call["callers"]!).Select(async _ =>
        {
            var times = new List<double>();
            do
            {
                var started = clock.Elapsed;
                var cycle = await once.RunAsync(new("bench", OncewardClient.NewKey(), new { amount = 100 }), _ => result);
                times.Add(cycle.Recorded ? (clock.Elapsed - started).TotalMilliseconds : throw new InvalidOperationException("Not recorded."));
            }
            while (clock.Elapsed < limit);
            return times;
        }));
        var seconds = clock.Elapsed.TotalSeconds;
        var all = callers.SelectMany(times => times).Order().ToArray();
        return new { cycles = all.Length, seconds, p50_ms = all[all.Length / 2], p99_ms = all[(int)(all.Length * 0.99)] };
    }

    private async Task<Recovery<JsonNode?>> StepAsync(string key, string phase, IAttempt attempt, CancellationTokenSource caller)
    {
        while (true)
        {
            var step = new JsonObject
            {
                ["key"] = key,
                ["phase"] = phase,
                ["attempt_number"] = attempt.Number,
                ["fencing_token"] = attempt.FencingToken,
                ["checkpoint"] = Encoding.UTF8.GetString(attempt.Checkpoint.Span),
                ["child_key"] = attempt.ChildKey("sms"),
            };
            var answer = await Suite.AskAsync("/step", new StringContent(step.ToJsonString(), Encoding.UTF8, "application/json"));
            switch ((string?)answer["do"])
            {
                case "return":
                    return new(true, answer["value"]);
                case "nothing":
                    return new(false, null);
                case "unserialisable":
                    return new(true, JsonValue.Create(double.NaN));
                case "permanent":
                    throw new PermanentException((string)answer["message"]!, answer["details"]);
                case "retryable":
                    throw new RetryableException("The suite asked for this.");
                case "nested":
                    await once.RunAsync<int>(new("nested", key), _ => throw new RetryableException("The suite asked for this."));
                    break;
                case "listed":
                    throw new TimeoutException("The suite asked for this.");
                case "checkpoint":
                    await attempt.SaveCheckpointAsync(Encoding.UTF8.GetBytes((string)answer["data"]!));
                    break;
                case "cancel":
                    await caller.CancelAsync();
                    goto case "await_lost";
                case "await_lost":
                    await Task.Delay(Timeout.Infinite, attempt.CancellationToken);
                    break;
                default:
                    throw new InvalidOperationException("The suite asked for this.");
            }
        }
    }

    private static bool IsListed(Exception error) => error is TimeoutException;

    private static TimeSpan? Milliseconds(JsonNode? count) => count is null ? null : TimeSpan.FromMilliseconds((double)count);

    private static object Describe(RunResult<JsonNode?> result) => new
    {
        value = result.Value is JsonValue value && value.TryGetValue(out double number) && double.IsNaN(number) ? null : result.Value,
        replayed = result.Replayed,
        recorded = result.Recorded,
    };

    private static object Describe(Exception error) =>
        new { error = (error as OncewardException)?.Code ?? "other", message = error.Message, details = (error as PermanentException)?.Details };
}
