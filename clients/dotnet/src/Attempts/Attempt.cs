using System.Diagnostics;
using System.Text;
using System.Text.Unicode;
using Onceward.Rpc;

namespace Onceward.Attempts;

/// <summary>An acquired key: renews its lease until disposed, and reports how the work ended.</summary>
internal sealed class Attempt : IAttempt, IDisposable
{
    private static readonly TimeSpan ShortestRenewal = TimeSpan.FromMilliseconds(10);

    private readonly IIdempotencyRpc _rpc;
    private readonly Delivery _delivery;
    private readonly KeyId _id;
    private readonly Acquired _acquired;
    private readonly bool _rerun;
    private readonly TimeSpan _renewEvery;
    private readonly Timer _renewals;

    // Never disposed: it owns nothing, and a late renewal may still cancel it.
    private readonly CancellationTokenSource _signal = new();
    private volatile SavedCheckpoint _checkpoint;
    private long _checkpointSequence;
    private bool _working;
    private volatile bool _ended;
    private volatile bool _lost;

    public Attempt(IIdempotencyRpc rpc, Delivery delivery, KeyId id, Acquired acquired, long sentAt, bool canRecover, bool rerun)
    {
        (_rpc, _delivery, _id, _acquired, _rerun) = (rpc, delivery, id, acquired, rerun);
        MustRecover = acquired.Recovering && canRecover;
        _checkpoint = new(0, acquired.Checkpoint);
        _renewEvery = acquired.Lease / 3 > ShortestRenewal ? acquired.Lease / 3 : ShortestRenewal;
        var due = _renewEvery - Stopwatch.GetElapsedTime(sentAt);
        _renewals = new Timer(static self => _ = ((Attempt)self!).RenewAsync(), this, due > TimeSpan.Zero ? due : TimeSpan.Zero, _renewEvery);
        delivery.Hold();
    }

    public uint Number => _acquired.AttemptNumber;

    public long FencingToken => _acquired.FencingToken;

    public ReadOnlyMemory<byte> Checkpoint => _checkpoint.Data;

    public CancellationToken CancellationToken => _signal.Token;

    /// <summary>The key was in doubt, and the caller's <c>recover</c> must look before any work starts.</summary>
    public bool MustRecover { get; }

    /// <summary>Passes the caller's cancellation on to the work.</summary>
    public CancellationTokenRegistration SignalOn(CancellationToken caller) =>
        caller.UnsafeRegister(static signal => _ = ((CancellationTokenSource)signal!).CancelAsync(), _signal);

    public string ChildKey(string name)
    {
        using var digest = new Digest();
        return digest.Add(_id.Namespace!).Add(_id.Tenant).Add(_id.Operation).Add(_id.Key).Add(name).ToHex()[..32];
    }

    public async Task SaveCheckpointAsync(ReadOnlyMemory<byte> data)
    {
        var saved = new SavedCheckpoint(Interlocked.Increment(ref _checkpointSequence), data.ToArray());
        await ExtendAsync(new(_id, _acquired.AttemptId) { Checkpoint = saved.Data, CheckpointSequence = saved.Sequence }, _delivery.RetryTime)
            .ConfigureAwait(false);
        lock (_signal)
        {
            _checkpoint = saved.Sequence > _checkpoint.Sequence ? saved : _checkpoint;
        }
    }

    /// <summary>Notes that nothing was recovered. Throws if the lease went while <c>recover</c> was looking.</summary>
    public void StartWork()
    {
        if (_lost)
        {
            throw new LeaseLostException();
        }

        _working = true;
    }

    public Task<bool> CompleteAsync(StoredResponse response)
    {
        _ended = true;
        var request = new CompleteRequest(_id, _acquired.AttemptId, response);
        return _delivery.RecordAsync(_id, () => _rpc.CompleteAsync(request));
    }

    /// <summary>Stores a final answer that is not a success.</summary>
    public Task RefuseAsync(StoredResponse response, string reason) => FailAsync(FailureKind.Permanent, reason, response);

    /// <summary>Ends without a final answer. Whatever goes wrong in <c>recover</c> leaves the doubt.</summary>
    public Task AbandonAsync(string reason, bool retryable) =>
        FailAsync(_working && retryable ? FailureKind.Retryable : FailureKind.InDoubt, reason, null);

    /// <summary>Ends after an exception, and throws <see cref="LeaseLostException"/> around it if the key has gone.</summary>
    public async Task AbandonAsync(Exception error, bool retryable)
    {
        try
        {
            // Only the type: a message may hold personal data.
            await AbandonAsync(error.GetType().ToString(), retryable || _rerun).ConfigureAwait(false);
        }
        catch (LeaseLostException)
        {
            _lost = true;
        }

        if (_lost)
        {
            throw new LeaseLostException(error);
        }
    }

    public void Dispose()
    {
        _ended = true;
        _renewals.Dispose();
        _delivery.Unhold();
    }

    private Task<bool> FailAsync(FailureKind kind, string reason, StoredResponse? response)
    {
        _ended = true;
        Span<byte> cut = stackalloc byte[Limits.ReasonBytes];
        _ = Utf8.FromUtf16(reason, cut, out _, out var length);
        var request = new FailRequest(_id, _acquired.AttemptId, kind)
        {
            Reason = Encoding.UTF8.GetString(cut[..length]),
            Response = response,
            DoubtCleared = kind == FailureKind.Retryable && (MustRecover || _rerun),
        };
        return _delivery.RecordAsync(_id, () => _rpc.FailAsync(request));
    }

    // Renewals don't wait for each other, so one that hangs can't let the lease lapse.
    private async Task RenewAsync()
    {
        if (!_lost)
        {
            await ExtendAsync(new(_id, _acquired.AttemptId), _renewEvery).ConfigureAwait(ConfigureAwaitOptions.SuppressThrowing);
        }
    }

    private async Task ExtendAsync(ExtendRequest request, TimeSpan retryTime)
    {
        try
        {
            await _delivery.ResendAsync(() => _rpc.ExtendAsync(request), retryTime).ConfigureAwait(false);
        }
        catch (RejectedException error) when (error.LosesLease)
        {
            // After the end, the refusal may only mean that this attempt's own outcome arrived first.
            if (!_ended)
            {
                _lost = true;
                _ = _signal.CancelAsync();
            }

            throw new LeaseLostException(error);
        }
    }

    private sealed record SavedCheckpoint(long Sequence, ReadOnlyMemory<byte> Data);
}
