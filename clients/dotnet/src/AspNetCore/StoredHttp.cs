using System.Collections.Frozen;
using System.Text;
using Microsoft.AspNetCore.Http;
using Microsoft.Extensions.Primitives;
using Onceward.Rpc;

namespace Onceward.AspNetCore;

/// <summary>How HTTP responses are stored and replayed. Every language's middleware reads this format.</summary>
internal static class StoredHttp
{
    private static readonly FrozenSet<string> NeverStored = new[]
    {
        "set-cookie", "date", "content-length", "idempotency-outcome", "idempotent-replayed", "connection", "keep-alive",
        "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade",
    }.ToFrozenSet(StringComparer.OrdinalIgnoreCase);

    public static StoredResponse From(HttpResponse response, Dictionary<string, StringValues> outerHeaders, ReadOnlyMemory<byte>? body)
    {
        var hopByHop = response.Headers.GetCommaSeparatedValues("Connection");
        var headers = new List<Header>();
        foreach (var (name, values) in response.Headers)
        {
            if (!NeverStored.Contains(name) && !hopByHop.Contains(name, StringComparer.OrdinalIgnoreCase)
                && values != outerHeaders.GetValueOrDefault(name))
            {
                headers.AddRange(values.OfType<string>().Select(value => new Header(name.ToLowerInvariant(), value)));
            }
        }

        var headerBytes = headers.Sum(header => Encoding.UTF8.GetByteCount(header.Name) + Encoding.UTF8.GetByteCount(header.Value));
        return body is { } bytes && bytes.Length + headerBytes <= Limits.ResponseBytes && headers.Count <= Limits.ResponseHeaders
            ? new() { StatusCode = response.StatusCode, Headers = headers, Body = bytes }
            : new() { StatusCode = response.StatusCode, BodyOmitted = true };
    }

    public static Task ReplayAsync(HttpContext context, Replay replay)
    {
        var (response, stored) = (context.Response, replay.Response);
        var status = stored.StatusCode is >= 200 and <= 599 ? stored.StatusCode : replay.State == KeyState.Completed ? 200 : 400;
        response.Headers["Idempotent-Replayed"] = "true";
        if (stored.BodyOmitted)
        {
            return Problems.ResultOmitted(status).WriteAsync(context);
        }

        response.StatusCode = status;
        // An operator may have stored any header.
        foreach (var lines in stored.Headers.Where(header => !NeverStored.Contains(header.Name))
            .GroupBy(header => header.Name, header => header.Value, StringComparer.OrdinalIgnoreCase))
        {
            response.Headers[lines.Key] = lines.ToArray();
        }

        return WriteBodyAsync(context, stored.Body);
    }

    public static bool HasBody(HttpContext context) =>
        context.Response.StatusCode is not (204 or 205 or 304) && !HttpMethods.IsHead(context.Request.Method);

    public static async Task WriteBodyAsync(HttpContext context, ReadOnlyMemory<byte> body)
    {
        if (!body.IsEmpty && HasBody(context))
        {
            context.Response.ContentLength = body.Length;
            await context.Response.Body.WriteAsync(body);
        }
    }
}
