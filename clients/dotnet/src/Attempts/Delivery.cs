using System.Diagnostics;
using Microsoft.Extensions.Logging;
using Onceward.Rpc;

namespace Onceward.Attempts;

/// <summary>Resends calls, goes on with writes that their callers can't wait for, and holds up closing for them.</summary>
internal sealed partial class Delivery(TimeSpan retryTime, ILogger logger)
{
    public static readonly TimeSpan FirstBackoff = TimeSpan.FromMilliseconds(50);

    private const int BackgroundWrites = 10_000;
    private static readonly TimeSpan BackgroundTime = TimeSpan.FromMinutes(5);
    private static readonly TimeSpan LastBackoff = TimeSpan.FromSeconds(1);
    private static readonly TimeSpan CloseTime = TimeSpan.FromSeconds(10);

    private readonly TaskCompletionSource _idle = new(TaskCreationOptions.RunContinuationsAsynchronously);
    private volatile bool _closed;
    private int _closing;
    private int _background;

    // The open client counts as one, so this reaches zero only while closing.
    private int _holds = 1;

    public TimeSpan RetryTime => retryTime;

    public bool IsClosing => Volatile.Read(ref _closing) != 0;

    public void Hold() => Interlocked.Increment(ref _holds);

    public void Unhold()
    {
        if (Interlocked.Decrement(ref _holds) == 0)
        {
            _idle.TrySetResult();
        }
    }

    public async Task CloseAsync()
    {
        if (Interlocked.Exchange(ref _closing, 1) == 0)
        {
            Unhold();
        }

        await _idle.Task.WaitAsync(CloseTime).ConfigureAwait(ConfigureAwaitOptions.SuppressThrowing);
        _closed = true;
    }

    /// <summary>Repeats a call that fails in transit. No resend starts later than <paramref name="limit"/>.</summary>
    public async Task<T> ResendAsync<T>(Func<Task<T>> send, TimeSpan limit, CancellationToken cancellationToken = default)
    {
        var started = Stopwatch.GetTimestamp();
        for (var backoff = FirstBackoff; ; backoff = backoff * 2 < LastBackoff ? backoff * 2 : LastBackoff)
        {
            try
            {
                return await send().ConfigureAwait(false);
            }
            catch (UnavailableException)
            {
                var pause = backoff * (0.5 + (Random.Shared.NextDouble() / 2));
                if (_closed || Stopwatch.GetElapsedTime(started) + pause > limit)
                {
                    throw;
                }

                await Task.Delay(pause, cancellationToken).ConfigureAwait(false);
            }
        }
    }

    /// <summary>Stores how an attempt ended. Returns false if the service has not confirmed it.</summary>
    public async Task<bool> RecordAsync<T>(KeyId id, Func<Task<T>> send)
    {
        try
        {
            await ResendAsync(send, retryTime).ConfigureAwait(false);
            return true;
        }
        catch (RejectedException error) when (error.LosesLease)
        {
            throw new LeaseLostException(error);
        }
        catch (RejectedException error)
        {
            // The work has run, so its caller gets its outcome rather than this error.
            LogUnrecorded(logger, id.Operation, error);
        }
        catch (UnavailableException error)
        {
            _ = RecordInBackgroundAsync(id, send, error);
        }

        return false;
    }

    /// <summary>Frees a key that an unanswered Begin may have acquired. At worst the key falls into doubt.</summary>
    public async Task ReleaseInBackgroundAsync(Task begin, Func<Task<FailResponse>> release)
    {
        // An outage brings one of these for every request, and they must leave room for results.
        if (!TryEnterBackground(BackgroundWrites / 2))
        {
            return;
        }

        // A release that overtook its Begin would change nothing.
        await begin.ConfigureAwait(ConfigureAwaitOptions.SuppressThrowing);
        Task released = ResendAsync(release, BackgroundTime);
        await released.ConfigureAwait(ConfigureAwaitOptions.SuppressThrowing);
        LeaveBackground();
    }

    private async Task RecordInBackgroundAsync<T>(KeyId id, Func<Task<T>> send, UnavailableException cause)
    {
        if (!TryEnterBackground(BackgroundWrites))
        {
            LogUnrecorded(logger, id.Operation, cause);
            return;
        }

        try
        {
            await ResendAsync(send, BackgroundTime).ConfigureAwait(false);
        }
        catch (OncewardException error)
        {
            LogUnrecorded(logger, id.Operation, error);
        }
        finally
        {
            LeaveBackground();
        }
    }

    private bool TryEnterBackground(int room)
    {
        Hold();
        if (Interlocked.Increment(ref _background) <= room)
        {
            return true;
        }

        LeaveBackground();
        return false;
    }

    private void LeaveBackground()
    {
        Interlocked.Decrement(ref _background);
        Unhold();
    }

    [LoggerMessage(Level = LogLevel.Error, Message = "The outcome of an attempt at {Operation} was not stored. Its key may be in doubt.")]
    private static partial void LogUnrecorded(ILogger logger, string operation, Exception error);
}
