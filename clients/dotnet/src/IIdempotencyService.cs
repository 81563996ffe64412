using Onceward.Rpc;

namespace Onceward;

/// <summary>Runs work at most once for each key.</summary>
public interface IIdempotencyService
{
    /// <summary>The service's own calls, for what the helper doesn't cover.</summary>
    IIdempotencyRpc Rpc { get; }

    /// <summary>Runs the work and stores its result, or returns the result stored before.</summary>
    /// <param name="request">The key, and what the request asks for.</param>
    /// <param name="work">
    /// Throws <see cref="PermanentException"/> to refuse for good, or <see cref="RetryableException"/> if it had
    /// no effect. Any other exception leaves the key in doubt.
    /// </param>
    /// <param name="recover">
    /// Looks for the effect of an attempt in doubt. Finding nothing runs the work, which is safe only if the
    /// effect is itself guarded, as by a unique constraint.
    /// </param>
    /// <param name="cancellationToken">Stops the waiting and signals the work. It never stops a save.</param>
    Task<RunResult<T>> RunAsync<T>(
        IdempotentRequest request,
        Func<IAttempt, Task<T>> work,
        Func<IAttempt, Task<Recovery<T>>>? recover = null,
        CancellationToken cancellationToken = default);
}

/// <summary>One request to guard.</summary>
/// <param name="Operation">The kind of command, such as <c>orders.create</c>.</param>
/// <param name="Key">The caller's idempotency key.</param>
/// <param name="Payload">Compared as JSON with that of the key's first request.</param>
public sealed record IdempotentRequest(string Operation, string Key, object? Payload = null)
{
    /// <summary>The end user or business, so that two of them can pick the same key.</summary>
    public string Tenant { get; init; } = "";

    /// <summary>Stands for the request, beside or in place of the payload.</summary>
    public string? Fingerprint { get; init; }

    /// <summary>How long this process may stay silent before the key is in doubt. 30 s if unset.</summary>
    public TimeSpan? Lease { get; init; }

    /// <summary>How long the result is kept. 24 h if unset.</summary>
    public TimeSpan? Retention { get; init; }

    /// <summary>How long to wait for another attempt that holds the key.</summary>
    public TimeSpan Wait { get; init; } = TimeSpan.FromSeconds(10);

    /// <summary>The work is safe to repeat, so a key in doubt runs it again.</summary>
    public bool Rerun { get; init; }

    /// <summary>Picks the work's exceptions that mean it had no effect.</summary>
    public Func<Exception, bool>? IsRetryable { get; init; }

    /// <summary>Hints for whoever must settle the key, such as an order id.</summary>
    public IReadOnlyDictionary<string, string>? Labels { get; init; }
}

/// <summary>What the work returned, now or earlier.</summary>
/// <param name="Value">The result, as a replay reads it.</param>
/// <param name="Replayed">An earlier call stored it.</param>
/// <param name="Recorded">False if the work is done but the service has not confirmed the save.</param>
public readonly record struct RunResult<T>(T Value, bool Replayed, bool Recorded);

/// <summary>What <c>recover</c> found. A value converts to it, and null means nothing.</summary>
public readonly record struct Recovery<T>(bool Found, T Value)
{
    // Zero is what FirstOrDefault gives for nothing. A wrong guess would skip the work for good, or repeat it.
    public static implicit operator Recovery<T>(T? value) =>
        value is not null && EqualityComparer<T>.Default.Equals(value, default)
            ? throw new InvalidOperationException($"recover returned {value}, which may mean nothing found. Return new Recovery<T>(found, value).")
            : new(value is not null, value!);
}

/// <summary>The right to work on a key.</summary>
public interface IAttempt
{
    /// <summary>Counts from 1.</summary>
    uint Number { get; }

    /// <summary>Grows with every attempt on the key.</summary>
    long FencingToken { get; }

    /// <summary>The last one saved, by this attempt or an earlier one.</summary>
    ReadOnlyMemory<byte> Checkpoint { get; }

    /// <summary>Cancelled when the caller cancels or the lease is lost.</summary>
    CancellationToken CancellationToken { get; }

    /// <summary>Saves up to 4 KiB for later attempts, and returns once that is durable.</summary>
    Task SaveCheckpointAsync(ReadOnlyMemory<byte> data);

    /// <summary>An idempotency key for a downstream call, the same on every attempt.</summary>
    string ChildKey(string name);
}
