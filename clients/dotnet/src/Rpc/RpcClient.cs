using System.Text;
using System.Text.Json;

namespace Onceward.Rpc;

internal sealed class RpcClient(Transport transport, string defaultNamespace) : IIdempotencyRpc
{
    private static readonly UTF8Encoding StrictUtf8 = new(false, throwOnInvalidBytes: true);
    private readonly Batcher _batcher = new(transport);

    public Task<BeginResponse> BeginAsync(BeginRequest request, CancellationToken cancellationToken = default) =>
        request.Wait is { Ticks: not 0 } wait
            ? transport.SendAsync<BeginResponse>(Encode(request), wait, cancellationToken)
            : _batcher.CallAsync(Encode(request), result => result.Begin, cancellationToken);

    public Task<CompleteResponse> CompleteAsync(CompleteRequest request, CancellationToken cancellationToken = default) =>
        _batcher.CallAsync(Encode(request), result => result.Complete, cancellationToken);

    public Task<FailResponse> FailAsync(FailRequest request, CancellationToken cancellationToken = default) =>
        _batcher.CallAsync(Encode(request), result => result.Fail, cancellationToken);

    public Task<ExtendResponse> ExtendAsync(ExtendRequest request, CancellationToken cancellationToken = default) =>
        _batcher.CallAsync(Encode(request), result => result.Extend, cancellationToken);

    public Task<LookupResponse> LookupAsync(LookupRequest request, CancellationToken cancellationToken = default) =>
        _batcher.CallAsync(Encode(request), result => result.Lookup, cancellationToken);

    public Task<IReadOnlyList<BatchResult>> BatchAsync(IEnumerable<KeyRequest> requests, CancellationToken cancellationToken = default) =>
        transport.SendBatchAsync(requests.Select(Encode).ToList(), cancellationToken);

    private EncodedCall Encode(KeyRequest request)
    {
        var id = request.Id;
        RequireUnicode(id.Tenant, "tenant");
        RequireUnicode(id.Operation, "operation");
        RequireUnicode(id.Key, "key");
        if (id.Namespace is null)
        {
            request = request with { Id = id with { Namespace = defaultNamespace } };
        }

        var method = request switch
        {
            BeginRequest => "Begin",
            CompleteRequest => "Complete",
            FailRequest => "Fail",
            ExtendRequest => "Extend",
            LookupRequest => "Lookup",
            _ => throw new ArgumentException($"The service has no call for {request.GetType()}.", nameof(request)),
        };
        return new(method, JsonSerializer.SerializeToUtf8Bytes(request, request.GetType(), ProtoJson.Options));
    }

    // The serialiser would replace a lone surrogate, and so give two keys one record.
    private static void RequireUnicode(string? text, string field)
    {
        try
        {
            _ = StrictUtf8.GetByteCount(text.AsSpan());
        }
        catch (EncoderFallbackException)
        {
            throw new RejectedException("INVALID_FIELD", $"id.{field} has a lone surrogate: it must be valid Unicode.");
        }
    }
}
