using System.Globalization;
using System.Text.Json;
using System.Text.Json.Nodes;
using Microsoft.AspNetCore.Http;

namespace Onceward.AspNetCore;

/// <summary>The middleware's own answers.</summary>
internal static class Problems
{
    public static readonly Problem TenantInvalid = new(
        400, "tenant-invalid", "Caller not identified", "A request with a key needs a tenant of 1 to 255 bytes, without control characters.");

    public static Problem KeyMissing(string header) =>
        new(400, "key-missing", "Idempotency key missing", $"This request needs the {header} header.");

    public static Problem KeyInvalid(string header) =>
        new(400, "key-invalid", "Idempotency key invalid", $"{header} must give one key, of 1 to 255 printable ASCII characters.");

    public static Problem RequestTooLarge(int limit) =>
        new(413, "request-too-large", "Request too large", $"A request with a key may have a body of up to {limit} bytes.");

    public static Problem InProgress(TimeSpan retryAfter) =>
        new(409, "in-progress", "Request in progress", "Another request with this key is being handled. Try again later.", retryAfter);

    public static Problem ResultOmitted(int status) =>
        new(500, "result-omitted", "Response not stored", "The request was handled, but its response was not kept.", OriginalStatus: status);

    public static Problem For(OncewardException error) => error switch
    {
        ConflictException => new(422, "conflict", "Idempotency key reused", error.Message),
        InProgressException busy => InProgress(busy.RetryAfter),
        InDoubtException => new(
            500, "outcome-unknown", "Outcome unknown", "An earlier request with this key may have had its effect. Don't repeat it under a new key."),
        _ => new(503, "unavailable", "Idempotency service unavailable", "The request was not handled. Try again with the same key.", TimeSpan.Zero),
    };
}

internal sealed record Problem(int Status, string Name, string Title, string Detail, TimeSpan? RetryAfter = null, int? OriginalStatus = null)
{
    public Task WriteAsync(HttpContext context)
    {
        var body = new JsonObject { ["type"] = $"urn:onceward:problem:{Name}", ["title"] = Title, ["status"] = Status, ["detail"] = Detail };
        if (OriginalStatus is { } original)
        {
            body["original_status"] = original;
        }

        if (RetryAfter is { } wait)
        {
            context.Response.Headers.RetryAfter = Math.Max(1, Math.Ceiling(wait.TotalSeconds)).ToString(CultureInfo.InvariantCulture);
        }

        context.Response.StatusCode = Status;
        context.Response.ContentType = "application/problem+json";
        return StoredHttp.WriteBodyAsync(context, JsonSerializer.SerializeToUtf8Bytes(body));
    }
}
