using System.Net;
using System.Text;
using System.Text.Unicode;
using Microsoft.AspNetCore.Http;
using Microsoft.AspNetCore.Http.Extensions;
using Microsoft.AspNetCore.Http.Features;
using Microsoft.Net.Http.Headers;
using Onceward.Rpc;

namespace Onceward.AspNetCore;

/// <summary>What makes two HTTP requests the same. Every language's middleware derives it alike.</summary>
internal static class RequestFingerprint
{
    public static (string? Fingerprint, string? JsonPayload) Of(HttpRequest request, ReadOnlySpan<byte> body)
    {
        // Request.Path is only partly decoded, and middleware may have rewritten it.
        var raw = request.HttpContext.Features.Get<IHttpRequestFeature>()?.RawTarget;
        var target = (raw is ['/', ..] ? raw : request.GetEncodedPathAndQuery()).Split('?', 2);
        var path = Encoding.UTF8.GetBytes(target[0].Replace("+", "%2B", StringComparison.Ordinal));

        using var digest = new Digest();
        digest.Add(request.Method.ToUpperInvariant())
            .Add(WebUtility.UrlDecodeToBytes(path, 0, path.Length))
            .Add(target is [_, var query] ? query : "");

        var mediaType = (request.ContentType ?? "").Split(';', 2)[0].Trim().ToLowerInvariant();
        if ((mediaType == "application/json" || mediaType.EndsWith("+json", StringComparison.Ordinal))
            && body.Length is > 0 and <= Limits.PayloadBytes && Utf8.IsValid(body))
        {
            return (digest.ToHex(), Encoding.UTF8.GetString(body));
        }

        if (mediaType.StartsWith("multipart/", StringComparison.Ordinal)
            && MediaTypeHeaderValue.TryParse(request.ContentType, out var parsed)
            && HeaderUtilities.RemoveQuotes(parsed.Boundary) is { Length: > 0 } boundary)
        {
            var separator = Encoding.Latin1.GetBytes($"--{boundary}");
            while (body.IndexOf(separator) is >= 0 and var end)
            {
                digest.Add(body[..end]);
                body = body[(end + separator.Length)..];
            }
        }

        return (digest.Add(body).ToHex(), null);
    }
}
