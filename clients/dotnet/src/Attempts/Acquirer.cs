using System.Diagnostics;
using Onceward.Rpc;

namespace Onceward.Attempts;

/// <summary>Begins keys, for both the helper and the middleware.</summary>
internal sealed class Acquirer(IIdempotencyRpc rpc, Delivery delivery, string ns)
{
    private static readonly string Host = Environment.MachineName;

    /// <summary>Returns either an attempt or a replay, and throws for every other outcome.</summary>
    public async Task<(Attempt? Attempt, Replay? Replay)> BeginAsync(
        IdempotentRequest request, string? jsonPayload, bool canRecover, CancellationToken cancellationToken)
    {
        ArgumentOutOfRangeException.ThrowIfLessThan(request.Wait, TimeSpan.Zero);
        cancellationToken.ThrowIfCancellationRequested();
        var begin = new BeginRequest(new KeyId(request.Operation, request.Key, request.Tenant ?? "", ns), Guid.NewGuid().ToString())
        {
            Fingerprint = request.Fingerprint,
            JsonPayload = jsonPayload,
            Lease = request.Lease,
            Retention = request.Retention,
            TakeOver = canRecover || request.Rerun,
            Labels = LabelsFor(request),
        };

        delivery.Hold();
        try
        {
            ObjectDisposedException.ThrowIf(delivery.IsClosing, typeof(OncewardClient));
            var (answer, sentAt) = await AskOrReleaseAsync(begin, request.Wait, cancellationToken).ConfigureAwait(false);
            return answer switch
            {
                { Acquired: { } acquired } =>
                    (new Attempt(rpc, delivery, begin.Id, acquired, sentAt, canRecover, request.Rerun), null),
                { Replay: { State: KeyState.Completed or KeyState.Failed } replay } => (null, replay),
                { Conflict: not null } => throw new ConflictException(),
                { InProgress: { } busy } => throw new InProgressException(busy.RetryAfter),
                { InDoubt: { } doubt } => throw new InDoubtException(doubt.AttemptNumber, doubt.Checkpoint, doubt.Reason),
                _ => throw new RejectedException("UNKNOWN_OUTCOME", "Begin had an outcome that this client doesn't know. Upgrade the client."),
            };
        }
        finally
        {
            delivery.Unhold();
        }
    }

    private async Task<(BeginResponse, long)> AskOrReleaseAsync(BeginRequest begin, TimeSpan wait, CancellationToken cancellationToken)
    {
        var asking = AskAsync(begin, wait, cancellationToken);
        try
        {
            return await asking.WaitAsync(cancellationToken).ConfigureAwait(false);
        }
        catch (Exception error) when (error is UnavailableException or OperationCanceledException)
        {
            var release = new FailRequest(begin.Id, begin.AttemptId!, FailureKind.Retryable) { Reason = "Begin was given up" };
            _ = delivery.ReleaseInBackgroundAsync(asking, () => rpc.FailAsync(release, CancellationToken.None));
            throw;
        }
    }

    private async Task<(BeginResponse Answer, long SentAt)> AskAsync(BeginRequest begin, TimeSpan wait, CancellationToken cancellationToken)
    {
        var started = Stopwatch.GetTimestamp();
        var sentAt = started;

        // The first Begin doesn't wait, so that it can share a batch.
        var answer = await delivery.ResendAsync(() => Send(null), delivery.RetryTime, cancellationToken).ConfigureAwait(false);
        while (answer.InProgress is not null && WaitLeft() > TimeSpan.Zero)
        {
            // A replica may go away late in a wait, so the wait doesn't count against the retry time.
            answer = await delivery.ResendAsync(() => Send(WaitLeft()), delivery.RetryTime + WaitLeft(), cancellationToken).ConfigureAwait(false);
            if (answer.InProgress is not null && WaitLeft() > TimeSpan.Zero)
            {
                // A busy or draining replica ends waits early.
                await Task.Delay(Delivery.FirstBackoff, cancellationToken).ConfigureAwait(false);
            }
        }

        return (answer, sentAt);

        TimeSpan WaitLeft() => TimeSpan.FromTicks(Math.Clamp((wait - Stopwatch.GetElapsedTime(started)).Ticks, 0, Limits.Wait.Ticks));

        Task<BeginResponse> Send(TimeSpan? serverWait)
        {
            sentAt = Stopwatch.GetTimestamp();
            return rpc.BeginAsync(serverWait is null ? begin : begin with { Wait = serverWait }, cancellationToken);
        }
    }

    private static Dictionary<string, string> LabelsFor(IdempotentRequest request)
    {
        var labels = request.Labels?.ToDictionary() ?? [];
        labels.TryAdd("host", Host);
        if (Activity.Current is { IdFormat: ActivityIdFormat.W3C } trace)
        {
            labels.TryAdd("trace_id", trace.TraceId.ToHexString());
        }

        return labels;
    }
}
