using System.Diagnostics;
using System.Text.Json;
using Microsoft.Extensions.Logging;
using Microsoft.Extensions.Logging.Abstractions;
using Onceward.Attempts;
using Onceward.Rpc;

namespace Onceward;

/// <summary>The client. Share one across the process, and dispose of it so that pending writes finish.</summary>
public sealed class OncewardClient : IIdempotencyService, IAsyncDisposable, IDisposable
{
    private readonly Transport _transport;
    private readonly Delivery _delivery;
    private readonly JsonSerializerOptions _json;
    private readonly IResultCodec _codec;

    public OncewardClient(OncewardOptions? options = null, ILogger<OncewardClient>? logger = null)
    {
        options ??= new();
        ArgumentOutOfRangeException.ThrowIfLessThan(options.RetryTime, TimeSpan.Zero);
        var ns = string.IsNullOrEmpty(options.Namespace) ? "default" : options.Namespace;
        _json = options.Json;
        _codec = options.Codec ?? new JsonCodec(_json);
        _transport = new Transport(options);
        Rpc = new RpcClient(_transport, ns);
        _delivery = new Delivery(options.RetryTime, logger ?? NullLogger<OncewardClient>.Instance);
        Acquirer = new Acquirer(Rpc, _delivery, ns);
    }

    public IIdempotencyRpc Rpc { get; }

    internal Acquirer Acquirer { get; }

    /// <summary>A random key. Make it once, before the first try, and send it with every retry.</summary>
    public static string NewKey() => Guid.NewGuid().ToString();

    public async Task<RunResult<T>> RunAsync<T>(
        IdempotentRequest request,
        Func<IAttempt, Task<T>> work,
        Func<IAttempt, Task<Recovery<T>>>? recover = null,
        CancellationToken cancellationToken = default)
    {
        ArgumentNullException.ThrowIfNull(work);
        var payload = request.Payload is null ? null : JsonSerializer.Serialize(request.Payload, _json);
        var (acquired, replay) = await Acquirer
            .BeginAsync(request, payload, canRecover: recover is not null, cancellationToken).ConfigureAwait(false);
        if (replay is not null)
        {
            return new(StoredResults.Read<T>(replay, _codec), Replayed: true, Recorded: true);
        }

        using var attempt = acquired!;
        using var signalling = attempt.SignalOn(cancellationToken);
        Recovery<T> recovery = default;
        T value;
        var startedAt = Stopwatch.GetTimestamp();
        try
        {
            if (attempt.MustRecover)
            {
                recovery = await recover!(attempt).ConfigureAwait(false);
            }

            if (!recovery.Found)
            {
                attempt.StartWork();
            }

            value = recovery.Found ? recovery.Value : await work(attempt).ConfigureAwait(false);
        }
        catch (PermanentException refusal)
        {
            await attempt.RefuseAsync(StoredResults.Write(refusal), refusal.Message).ConfigureAwait(false);
            throw;
        }
        catch (Exception error)
        {
            // One from a call inside the work speaks for that call's key alone.
            var retryable = (error is RetryableException raised && !raised.PassOut(startedAt)) || request.IsRetryable?.Invoke(error) == true;
            await attempt.AbandonAsync(error, retryable).ConfigureAwait(false);
            throw;
        }

        var response = StoredResults.Write(ref value, _codec);
        return new(value, Replayed: false, Recorded: await attempt.CompleteAsync(response).ConfigureAwait(false));
    }

    /// <summary>Waits up to 10 s for running work and pending writes, then disconnects.</summary>
    public async ValueTask DisposeAsync()
    {
        await _delivery.CloseAsync().ConfigureAwait(false);
        _transport.Dispose();
    }

    /// <inheritdoc cref="DisposeAsync"/>
    public void Dispose() => DisposeAsync().AsTask().GetAwaiter().GetResult();
}
